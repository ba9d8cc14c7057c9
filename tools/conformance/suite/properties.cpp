#include "suite/properties.hpp"

#include <fmt/format.h>

#include <atomic>
#include <deque>
#include <future>

#include "cases/typical.hpp"
#include "judge/difference.hpp"
#include "moe_router/kit/sizes.hpp"
#include "reference/experts.hpp"
#include "reference/route.hpp"

namespace moe_router::conformance {
namespace {

constexpr int kSharingThreads = 4;
constexpr int kSharingRounds = 12;
constexpr int64_t kLongBatch = 66000;

// `count` rows that repeat the tensor's, from `first` on.
Tensor rows_of(const Tensor& tensor, int64_t first, int64_t count) {
  Tensor part = Tensor::matrix(tensor.dtype, count, tensor.columns);
  part.rank = tensor.rank;
  for (int64_t row = 0; row < count; ++row) {
    part.set_row(row, tensor.row_bytes((first + row) % tensor.rows));
  }
  return part;
}

// The same for each tensor whose rows are `dim`.
template <class Args>
Tensors<Args> rows_of(const Tensors<Args>& tensors, kit::Dim dim, int64_t first, int64_t count) {
  Tensors<Args> parts;
  for (const auto& row : kRows<Args>) {
    const Tensor& tensor = tensors[row];
    parts[row] = tensor && row.rows == dim ? rows_of(tensor, first, count) : tensor;
  }
  return parts;
}

template <class Args>
CaseOf<Args> rows_of(CaseOf<Args> test, kit::Dim dim, int64_t first, int64_t count) {
  test.in = rows_of(test.in, dim, first, count);
  test.out = rows_of(test.out, dim, first, count);
  return test;
}

template <class Args>
void run_at_once(const std::deque<CallOf<Args>>& calls) {
  std::atomic<size_t> ready = 0;
  std::vector<std::future<void>> threads;
  threads.reserve(calls.size());
  for (const CallOf<Args>& call : calls) {
    threads.push_back(std::async(std::launch::async, [&] {
      for (++ready; ready < calls.size();) std::this_thread::yield();
      call.run();
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
}

template <class Args>
std::string sharing_fault(uint64_t seed, const CaseOptions& options, const Target& target,
                          const Announce& announce) {
  std::deque<CallOf<Args>> calls;
  std::vector<Tensors<Args>> alone;
  for (int thread = 0; thread < kSharingThreads; ++thread) {
    const CallOf<Args>& call = calls.emplace_back(draw_filled_case<Args>(seed, options), target);
    seed = call.test().seed + 1;
    announce(call.test().describe());
    call.run();
    if (const Verdict verdict = call.judge(); verdict.level == Level::kWrong)
      return verdict.difference;
    alone.push_back(call.outputs());
  }
  announce(fmt::format("  {} threads at once, with cases such as\n{}", kSharingThreads,
                       calls.front().test().describe()));
  for (int round = 0; round < kSharingRounds; ++round) {
    for (CallOf<Args>& call : calls) call.reload(call.test());
    run_at_once(calls);
    for (size_t i = 0; i < calls.size(); ++i) {
      if (calls[i].outputs() == alone[i]) continue;
      const Verdict verdict = calls[i].judge();
      if (verdict.level != Level::kWrong) continue;
      return fmt::format("{} is right alone, but wrong when threads share the backend: {}",
                         kit::Operation<Args>::kName, verdict.difference);
    }
  }
  return {};
}

// Repeats a small case, so that the reference has to compute only that.
template <class Args>
std::string long_batch_fault(uint64_t seed, const CaseOptions& options, const Target& target,
                             const Announce& announce) {
  const auto* output = main_output<Args>();
  if (output == nullptr)
    return {};  // a plan's rows depend on each other; its cases are long enough
  CaseOf<Args> small = draw_filled_case<Args>(seed, options);
  if constexpr (std::is_same_v<Args, moer_permute_args>) small.in["num_padded"] = {};
  const int64_t period = small.size_of(output->rows);
  const int64_t rows = kit::round_up(kLongBatch, period);
  const CallOf<Args> call(rows_of(small, output->rows, 0, rows), target);
  announce(call.test().describe());
  call.run();
  if (std::string damage = call.damage(); !damage.empty()) return damage;
  const Tensors<Args> got = call.outputs();
  small = rows_of(small, output->rows, 0, period);  // dense, as each part is
  Tensors<Args> right;
  for (int64_t first = 0; first < rows; first += period) {
    Tensors<Args> part = rows_of(got, output->rows, first, period);
    if (part == right) continue;
    if (const Verdict verdict = compare(small, part); verdict.level == Level::kWrong) {
      return fmt::format("in a batch of {} rows, and counting from row {}: {}", rows, first,
                         verdict.difference);
    }
    right = std::move(part);
  }
  return {};
}

template <class Check>
std::string first_fault(moer_uses allowed, const Check& check) {
  std::string fault;
  kit::any_operation([&]<class Args>(const Args& blank) {
    if (allows<Args>(allowed)) fault = check(blank);
    return !fault.empty();
  });
  return fault;
}

}  // namespace

// Routes the last row that is not padding as a batch of its own.
std::string batch_dependence(const Call& whole, const Target& target, uint64_t flags) {
  const Case& test = whole.test();
  // An exact gate has been held to more than this.
  if ((flags & MOER_INFO_BATCH_INVARIANT_GATE) == 0 || test.exact_gate || !test.out["logits_out"])
    return {};
  const Tensor logits = whole.outputs()["logits_out"];
  int64_t row = test.tokens() - 1;
  while (row >= 0 && is_padding(test, row)) --row;
  if (row < 0) return {};
  Case alone{.routing = test.routing, .gate_form = test.gate_form};
  const Tensor& hidden = test.in["hidden_states"];
  alone.in["gate_weight"] = test.in["gate_weight"];
  alone.in["gate_bias"] = test.in["gate_bias"];
  add_typical_inputs(alone, {1, hidden.dtype, hidden.columns});
  alone.in["hidden_states"].set_row(0, hidden.row_bytes(row));
  add_output(alone, "weights");
  add_output(alone, "ids");
  add_output(alone, "logits_out");

  const Call call(alone, target);
  call.run();
  const Tensor got = call.outputs()["logits_out"];
  for (int64_t expert = 0; expert < logits.columns; ++expert) {
    if (got.bits(0, expert) == logits.bits(row, expert)) continue;
    return fmt::format(
        "declares a batch-invariant gate, but logits_out[{}, {}] is {}, and {} for that row alone",
        row, expert, logits.number(row, expert), got.number(0, expert));
  }
  return {};
}

std::string batch_dependence(const CallOf<moer_experts_args>& whole, const Target& target,
                             uint64_t flags) {
  const ExpertsCase& test = whole.test();
  if ((flags & MOER_INFO_BATCH_INVARIANT_EXPERTS) == 0 || test.tokens() == 0) return {};
  const int64_t token = Random(test.seed).between(0, test.tokens() - 1);
  const ExpertsCase alone = rows_of(test, kit::Dim::kTokens, token, 1);
  if (reference(alone).front().empty()) return {};
  Target other_threads = target;
  other_threads.pool = nullptr;
  const CallOf<moer_experts_args> call(alone, other_threads);
  call.run();
  const std::string found =
      difference("output", call.outputs()["output"], rows_of(whole.outputs()["output"], token, 1));
  if (found.empty()) return {};
  return fmt::format("declares batch-invariant experts, but for token {} alone {}", token, found);
}

std::string fault_in_sharing(uint64_t seed, CaseOptions options, const Target& target,
                             const Announce& announce) {
  // Long enough that calls overlap.
  options.max_logits = 30000;
  options.tokens =
      kit::divide_up<int64_t>(options.max_logits, options.routing.value().num_experts + 200);
  return first_fault(options.uses, [&]<class Args>(const Args& /*blank*/) {
    return sharing_fault<Args>(seed, options, target, announce);
  });
}

std::string fault_in_long_batches(uint64_t seed, CaseOptions options, const Target& target,
                                  const Announce& announce) {
  const moer_uses allowed = options.uses;
  options.uses = 0;  // some optional tensors make a row's result depend on its number
  options.max_logits = 500;
  options.tokens = 61;
  return first_fault(allowed, [&]<class Args>(const Args& /*blank*/) {
    return long_batch_fault<Args>(seed, options, target, announce);
  });
}

}  // namespace moe_router::conformance
