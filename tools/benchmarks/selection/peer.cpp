#include "peer.hpp"

#include <dlfcn.h>

namespace moe_router::bench {
namespace {

// The other build's function of the same name and type.
#define MOER_PEER_FUNCTION(library, name) reinterpret_cast<decltype(&(name))>(find(library, #name))

void* find(void* library, const char* name) {
  void* function = dlsym(library, name);
  if (function == nullptr) throw std::runtime_error(dlerror());
  return function;
}

// Without RTLD_DEEPBIND, its calls to its own API would reach ours.
void* open_library(const std::filesystem::path& path) {
  void* library = dlopen(absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return library;
}

std::shared_ptr<moer_router> create_router(void* library, const Caller& ours) {
  moer_config* config = nullptr;
  detail::call(MOER_PEER_FUNCTION(library, moer_config_create), &config);
  const std::shared_ptr<moer_config> owner(config,
                                           MOER_PEER_FUNCTION(library, moer_config_destroy));
  detail::call(MOER_PEER_FUNCTION(library, moer_config_set_routing), config,
               &ours.router().routing());
  for (const auto& [key, value] : ours.setup().settings) {
    detail::call(MOER_PEER_FUNCTION(library, moer_config_set), config, key.c_str(), value.c_str());
  }
  moer_router* router = nullptr;
  detail::call(MOER_PEER_FUNCTION(library, moer_router_create), config, nullptr, &router);
  return {router, MOER_PEER_FUNCTION(library, moer_router_destroy)};
}

}  // namespace

Peer::Peer(const std::filesystem::path& library, const Caller& ours)
    : twin_(ours.setup(), ours.call().test().in),
      library_(open_library(library)),
      route_(MOER_PEER_FUNCTION(library_, moer_route)),
      router_(create_router(library_, ours)),
      pool_(pool_args()),
      rotation_(pool_, ours.setup().tokens) {
  ours.call().run();
  const conformance::Outputs own = ours.call().outputs();
  route(pool_);
  const conformance::Outputs theirs = twin_.call().outputs();
  if (own["ids"] != theirs["ids"] || own["weights"] != theirs["weights"]) {
    throw std::runtime_error(library.string() + " gives other bits for " +
                             ours.call().test().describe());
  }
}

moer_route_args Peer::pool_args() {
  auto need = sized<moer_workspace_args>();
  need.max_tokens = conformance::kPoolRows;
  detail::call(MOER_PEER_FUNCTION(library_, moer_router_workspace), router_.get(), &need);
  workspace_.resize(need.size + need.alignment);
  void* start = workspace_.data();
  size_t space = workspace_.size();

  moer_route_args args = twin_.call().args();
  args.workspace = std::align(need.alignment, need.size, start, space);
  args.workspace_size = need.size;
  return args;
}

}  // namespace moe_router::bench
