// A prepared gate on a CPU: it turns a block of hidden states into logits.
#pragma once

#include <vector>

#include "cpu/gate/kernel.hpp"
#include "cpu/isa.hpp"

namespace moe_router::cpu_gate {

// A block that covers only some of the panels has at most this many rows.
constexpr int64_t kMaxSplitRows = 64;

// It multiplies with our kernel. A backend with a matrix library overrides the virtual functions.
class Gate {
 public:
  // The experts are padded to a multiple of `min_lanes`, and of the instruction set's lanes.
  Gate(const moer_gate_args& args, simd::Isa isa, int min_lanes = 1);
  virtual ~Gate() = default;

  virtual void refresh(const moer_gate_args& args);

  // A block is quickest at a multiple of `unit` rows, and has at most `most`, itself a multiple.
  struct BlockRows {
    int64_t unit, most;
  };
  [[nodiscard]] virtual BlockRows block_rows() const;
  // Bytes that serve any block of up to `rows` rows; a multiple of kCacheLine.
  [[nodiscard]] virtual int64_t scratch_size(int64_t /*rows*/) const { return 0; }

  // Writes the block's logits, bias included.
  void project(const Block& block, std::byte* scratch) const noexcept;

  [[nodiscard]] const Panels& panels() const { return weight_.panels(); }

 protected:
  virtual void multiply(const Block& block, std::byte* scratch) const noexcept;

 private:
  void read_bias(const moer_tensor* bias);

  const Kernel& kernel_;
  PackedWeight weight_;
  std::vector<float> bias_;  // empty if there is none
};

}  // namespace moe_router::cpu_gate
