// A serving loop around one MoE layer with random weights: build/examples/serving_loop
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "moe_layer.hpp"

namespace {

constexpr const char* kConfig = R"(
uses: [gate_in_place, expert_load, experts]
routing: {num_experts: 8, top_k: 2, scoring_func: softmax, renormalize: true}
)";
constexpr int64_t kHidden = 64;
constexpr int64_t kIntermediate = 32;
constexpr int64_t kMaxTokens = 256;

std::vector<float> draw(std::mt19937& random, int64_t count, float deviation) {
  std::normal_distribution<float> normal(0.0F, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

void serve() {
  const moe_router::Router router(moe_router::Config().parse(kConfig));
  std::printf("routing with %s\n", router.backend_info().isa);

  std::mt19937 random(1);
  const int64_t experts = router.routing().num_experts;
  const int64_t entries = experts * kIntermediate * kHidden;
  const example::LayerWeights weights{kHidden, kIntermediate, draw(random, experts * kHidden, 0.1F),
                                      draw(random, 2 * entries, 0.1F), draw(random, entries, 0.1F)};
  example::MoeLayer layer(router, weights, kMaxTokens);

  // A prompt, some decoding steps, an idle step, and another prompt.
  for (const int tokens : {200, 1, 1, 4, 0, 50}) {
    const std::vector<float> hidden = draw(random, tokens * kHidden, 1.0F);
    std::vector<float> out(hidden.size());
    layer.forward(hidden, out);
    const double norm = std::sqrt(std::inner_product(out.begin(), out.end(), out.begin(), 0.0));
    std::printf("%3d tokens, output norm %.2f\n", tokens, norm);
  }

  std::printf("expert load:");
  for (const int32_t count : layer.load()) std::printf(" %d", count);
  std::printf("\n");
}

}  // namespace

int main() {
  try {
    serve();
    return 0;
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "serving_loop: %s\n", failure.what());
    return 1;
  }
}
