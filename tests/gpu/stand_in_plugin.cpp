// The stand-in as a backend, so that the command and the conformance suite can run the GPU
// kernels. backend_options.width is 16 or 32.
#include "gpu/operations.hpp"
#include "gpu/stand_in.hpp"

namespace moe_router::test {
namespace {

int width_of(const kit::Device& device) {
  device.allow_only({"width"});
  const std::string width(device.option("width").value_or("32"));
  if (width == "16" || width == "32") return std::stoi(width);
  throw Error(MOER_INVALID_ARGUMENT, "backend_options.width is " + width + ", wanted 16 or 32");
}

class Backend : public simt::Operations<Backend> {
 public:
  static constexpr const char* kName = "stand_in";
  static constexpr const char* kDevice = "cpu";
  using Gate = simt::PreparedGate;

  static moer_uses probe(const kit::Device& device, bool /*automatic*/) {
    width_of(device);
    return kServes.uses;
  }

  Backend(const kit::Device& device, const moer_routing& routing, moer_uses /*uses*/)
      : Operations(simt::selector_for<StandInQueue>(width_of(device), routing)),
        width_(width_of(device)) {}

  [[nodiscard]] moer_backend_info describe() const noexcept {
    return {sizeof(moer_backend_info), width_ == 16 ? "warp16" : "warp32", nullptr,
            MOER_INFO_HOST_MEMORY | MOER_INFO_BATCH_INVARIANT_GATE};
  }

  template <class Submit>
  void on_queue(const moer_stream* /*stream*/, const char* /*doing*/, Submit submit) const {
    width_ == 16 ? submit(StandInQueue<16>{}) : submit(StandInQueue<32>{});
  }

  // With a small workspace, so that small tests run out of it.
  static simt::ExactGemm gemm_for(const Gate* /*gate*/, const simt::Matrix& weight) {
    return simt::ExactGemm(weight, 16384);
  }

  static std::shared_ptr<void> buffer(uint64_t size) {
    return std::make_shared<simt::Vector[]>(kit::divide_up(size, simt::kVectorBytes));
  }

 private:
  int width_;
};

}  // namespace
}  // namespace moe_router::test

const moer_plugin* moer_get_plugin() {
  return moe_router::kit::plugin_table<moe_router::test::Backend>();
}
