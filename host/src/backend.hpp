// A plugin's state for one router, shared by that router and its gates.
#pragma once

#include <memory>
#include <string>

#include "plugin.hpp"
#include "refuse.hpp"

namespace moe_router {

constexpr std::string_view kCpu = "cpu";

class Backend {
 public:
  // Probes and creates. An Error gives the reason, and not the plugin's path.
  Backend(const moer_plugin& table, const ResolvedConfig& config, const moer_stream* stream,
          bool automatic);

  [[nodiscard]] const moer_plugin& table() const { return table_; }
  [[nodiscard]] const moer_backend* handle() const { return handle_.get(); }
  [[nodiscard]] const moer_routing& routing() const { return routing_; }
  [[nodiscard]] const moer_backend_info& info() const { return info_; }
  [[nodiscard]] moer_uses uses() const { return uses_; }
  [[nodiscard]] moer_uses serves() const { return serves_; }
  [[nodiscard]] bool on_cpu() const { return on_cpu_; }

  // Throws unless calls may pass all of `wanted`.
  void require(moer_uses wanted) const {
    if ((wanted & ~allowed_) != 0) refuse(wanted & ~allowed_);
  }

  void require_streams() const {
    if (on_cpu_) refuse_call("stream: device cpu has no streams, wanted NULL");
  }

  // The caller's stream in this release's size, kept in `copy`. A CPU refuses one.
  const moer_stream* adopt_stream(const moer_stream* stream, moer_stream& copy) const;

 private:
  [[noreturn, gnu::cold]] void refuse(moer_uses lacking) const;

  moer_plugin table_;
  moer_routing routing_;
  moer_uses serves_ = 0;
  moer_uses uses_ = 0;
  moer_uses allowed_ = 0;  // uses_, and what naming the gate brings with it
  float gate_scale_;
  bool on_cpu_;
  std::unique_ptr<moer_backend, void (*)(moer_backend*)> handle_;
  moer_backend_info info_{};
};

struct ChosenBackend {
  std::shared_ptr<const Backend> backend;
  std::filesystem::path path;
  std::string why;
};

// The first of the config's candidates that serves it. Throws with every path and reason if none.
ChosenBackend choose_backend(const ResolvedConfig& config, const moer_stream* stream);

}  // namespace moe_router
