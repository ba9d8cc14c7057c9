// The C API: creating and describing routers.
#include <fmt/format.h>

#include "config/routing_table.hpp"
#include "handles.hpp"
#include "json_tree.hpp"

namespace moe_router {
namespace {

std::string describe(const ResolvedConfig& config, const ChosenBackend& chosen, int64_t threads) {
  const Backend& backend = *chosen.backend;
  const moer_backend_info& info = backend.info();
  std::string device = backend.table().device;
  if (config.device_index >= 0 && !backend.on_cpu()) {
    device += fmt::format(":{}", config.device_index);
  }
  JsonTree tree(
      JsonTree::object_of({"routing", "device", "threads", "uses", "exact_gate", "backend"}));
  tree.root["routing"] = config::routing_json(backend.routing());
  tree.root["device"] = device;
  tree.root["threads"] = threads;
  tree.root["uses"] = kit::names_of_uses(backend.uses());
  tree.root["exact_gate"] = config.exact_gate.value_or(false);
  Json& about = tree.root["backend"] = Json::object();
  about["name"] = backend.table().name;
  about["path"] = chosen.path.string();
  about["isa"] = info.isa;
  about["device_name"] = info.device_name != nullptr ? Json(info.device_name) : Json();
  about["why"] = chosen.why;
  about["batch_invariant_gate"] = (info.flags & MOER_INFO_BATCH_INVARIANT_GATE) != 0;
  about["batch_invariant_experts"] = (info.flags & MOER_INFO_BATCH_INVARIANT_EXPERTS) != 0;
  return json_text(tree.root);
}

}  // namespace
}  // namespace moe_router

using namespace moe_router;

moer_router::moer_router(const ResolvedConfig& config, const ChosenBackend& chosen)
    : backend(chosen.backend),
      pool(backend->on_cpu() ? config.threads : 1),
      description(describe(config, chosen, pool.threads())) {}

const char* moer_version() { return MOER_VERSION; }

moer_status moer_router_create(const moer_config* config, const moer_stream* stream,
                               moer_router** router, moer_error* error) {
  return kit::guarded(error, [&] {
    required(router, "router") = nullptr;
    const ResolvedConfig resolved = resolve(required(config, "config"));
    *router = new moer_router(resolved, choose_backend(resolved, stream));
  });
}

void moer_router_destroy(moer_router* router) { delete router; }

const moer_routing* moer_router_routing(const moer_router* router) {
  return router != nullptr ? &router->backend->routing() : nullptr;
}

moer_uses moer_router_uses(const moer_router* router) {
  return router != nullptr ? router->backend->uses() : 0;
}

moer_uses moer_router_serves(const moer_router* router) {
  return router != nullptr ? router->backend->serves() : 0;
}

moer_status moer_router_require(const moer_router* router, moer_uses uses, moer_error* error) {
  return kit::guarded(error, [&] { required(router, "router").backend->require(uses); });
}

const moer_backend_info* moer_router_backend_info(const moer_router* router) {
  return router != nullptr ? &router->backend->info() : nullptr;
}

const char* moer_router_describe(const moer_router* router) {
  return router != nullptr ? router->description.c_str() : nullptr;
}
