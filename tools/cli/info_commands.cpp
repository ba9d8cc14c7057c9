// `info` and `backends`.
#include "config_options.hpp"
#include "describe.hpp"

namespace moe_router::cli {
namespace {

class Info final : public Command {
  Options options() override {
    return config_.options(true, {flag("--json", "Print JSON", json_)});
  }
  int run() override {
    print_info(config_.load(), json_);
    return kExitSuccess;
  }

  ConfigOptions config_;
  bool json_ = false;
};

class Backends final : public Command {
  Options options() override {
    return config_.options(false, {flag("--probe", "Open each, and say if it can run here", probe_),
                                   flag("--json", "Print JSON", json_)});
  }
  int run() override {
    print_backends(config_.load(), probe_, json_);
    return kExitSuccess;
  }

  ConfigOptions config_;
  bool probe_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> info_command() { return std::make_unique<Info>(); }
std::unique_ptr<Command> backends_command() { return std::make_unique<Backends>(); }

}  // namespace moe_router::cli
