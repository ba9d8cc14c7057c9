// One call to moer_route, with its tensors in the memory of the router's device.
#pragma once

#include <optional>

#include "checkpoint/tensor.hpp"
#include "moe_router/router.hpp"

namespace moe_router::cli {

using checkpoint::Tensor;
using checkpoint::Tensors;

struct OutputRequest {
  std::vector<std::string> extras;  // beyond ids and weights
  moer_dtype ids_dtype = MOER_I32;
};

// What --emit can name.
std::vector<std::string> extra_output_names();

// Reads a file whose tensors are all inputs of a call.
Tensors read_inputs(const std::string& path);

// The `uses` list that allows this call.
std::vector<std::string> uses_of(const Tensors& inputs, const OutputRequest& request);

class Batch {
 public:
  // The host checks the tensors, at the first route. The router must outlive the batch.
  Batch(const Router& router, Tensors inputs, const OutputRequest& request);
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;

  [[nodiscard]] int64_t tokens() const { return tokens_; }
  [[nodiscard]] uint64_t workspace_size() const { return args_.workspace_size; }

  // From now on each call takes the next `tokens` rows, and starts over when they run out.
  void rotate(int64_t tokens);

  // Makes the calls, and waits for the device once, after the last.
  void route(int64_t calls = 1);

  [[nodiscard]] Tensors outputs() const;

 private:
  struct Resident {
    DeviceBuffer memory;
    moer_tensor view;
  };
  using Residents = std::map<std::string, Resident>;

  const moer_tensor* upload(Residents& residents, const std::string& name, const Tensor& tensor);
  void prepare_gate();
  void add_outputs(const OutputRequest& request);
  void reserve_workspace();

  const Router& router_;
  Residents inputs_;
  Residents outputs_;
  std::optional<Gate> gate_;
  std::optional<DeviceBuffer> workspace_;
  moer_route_args args_ = sized<moer_route_args>();
  Resident* rows_ = nullptr;       // the logits or the hidden states
  Resident* token_ids_ = nullptr;  // once they rotate with the rows
  int64_t total_rows_ = 0;
  int64_t tokens_ = 0;
  int64_t next_row_ = 0;
};

}  // namespace moe_router::cli
