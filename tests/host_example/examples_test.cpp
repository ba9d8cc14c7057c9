#include <doctest/doctest.h>

#include <cmath>
#include <iterator>
#include <numeric>
#include <sstream>

#include "moe_layer.hpp"
#include "support/paths.hpp"
#include "support/process.hpp"

using namespace moe_router;

TEST_CASE("the C example opens the host and prints the routes") {
  const auto example = test::build_dir() / "examples/dlopen_engine";
  const test::Finished run = test::run({example, test::build_dir() / "lib/libmoe_router.so"});
  CHECK(run.exit_code == 0);
  CHECK(run.out ==  // 1 / (1 + exp(-1)) is 0.731
        "token 0: expert 1 (0.731), expert 2 (0.269)\n"
        "token 1: expert 0 (0.500), expert 3 (0.500)\n");
  CHECK(test::run({example, "/absent/libmoe_router.so"}).exit_code == 1);
}

TEST_CASE("the serving loop sends each of its 256 tokens to two experts") {
  const test::Finished run = test::run({test::build_dir() / "examples/serving_loop"});
  REQUIRE_MESSAGE(run.exit_code == 0, run.err);
  std::istringstream load(run.out.substr(run.out.rfind(':') + 1));
  CHECK(std::accumulate(std::istream_iterator<int>(load), {}, 0) == 512);
}

TEST_CASE("the example's layer gives the weighted sum of the picked experts") {
  const Router router(Config().parse(
      "routing: {num_experts: 3, top_k: 2, scoring_func: softmax, renormalize: true}"));
  // Each expert gives silu(x[0]) * x[1] and its negative, times 1, 10 or 100.
  // The logits are (1, 2, -3) and (-2, 0.5, 1.5).
  const example::LayerWeights weights{2,
                                      1,
                                      {1, 0, 0, 1, -1, -1},
                                      {1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1},
                                      {1, -1, 10, -10, 100, -100}};
  example::MoeLayer layer(router, weights, 4);
  const std::vector<float> hidden{1, 2, -2, 0.5F};
  std::vector<float> out(4, NAN);
  layer.forward(hidden, out);

  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  const double best = sigmoid(1);
  CHECK(out[0] == doctest::Approx(sigmoid(1) * 2 * (best * 10 + (1 - best))));
  CHECK(out[1] == -out[0]);
  CHECK(out[2] == doctest::Approx(-2 * sigmoid(-2) * 0.5 * (best * 100 + (1 - best) * 10)));
  CHECK(out[3] == -out[2]);
  CHECK(layer.load() == std::vector<int32_t>{1, 2, 1});
}
