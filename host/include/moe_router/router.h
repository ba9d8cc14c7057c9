/* The C API of libmoe_router.so. C99.
 *
 * Describe a router in a moer_config, create it, and route. All that can fail on valid calls
 * fails in moer_router_create or moer_gate_prepare. A call that is refused writes no output.
 * Threads may share a router and its gates, each with its own workspace. A config is for one
 * thread at a time. Each destroy function accepts NULL. */
#ifndef MOE_ROUTER_ROUTER_H
#define MOE_ROUTER_ROUTER_H

#include "moe_router/types.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct moer_config moer_config;
typedef struct moer_router moer_router;

/* The release, such as "0.1.0". */
MOER_EXPORT const char* moer_version(void);

/* Frees text that a function below returned through a char**. */
MOER_EXPORT void moer_text_destroy(char* text);

/* Fills routing->struct_size bytes with the defaults. Required settings are left at 0. */
MOER_EXPORT void moer_routing_defaults(moer_routing* routing);

/* ---- Configuration: docs/configuration.md. A later call overrides the keys that it names. ---- */

MOER_EXPORT moer_status moer_config_create(moer_config** config, moer_error* error);
MOER_EXPORT void moer_config_destroy(moer_config* config);

/* Reads a YAML file, a Hugging Face config.json, or a model's folder. */
MOER_EXPORT moer_status moer_config_load(moer_config* config, const char* path, moer_error* error);

/* Reads YAML text. `origin` names it in messages. Relative paths start at the working directory. */
MOER_EXPORT moer_status moer_config_parse(moer_config* config, const char* yaml, uint64_t size,
                                          const char* origin, moer_error* error);

/* Takes the text of a Hugging Face config.json in the place of `model:`. */
MOER_EXPORT moer_status moer_config_parse_model(moer_config* config, const char* json,
                                                uint64_t size, const char* origin,
                                                moer_error* error);

/* Sets one dotted key, such as "routing.top_k", to a YAML value, such as "8" or "[a, b]". */
MOER_EXPORT moer_status moer_config_set(moer_config* config, const char* key, const char* value,
                                        moer_error* error);

/* Sets the whole `routing:` block. */
MOER_EXPORT moer_status moer_config_set_routing(moer_config* config, const moer_routing* routing,
                                                moer_error* error);

/* Adds a folder to search after `plugin_dirs`, leaving that key as it is. */
MOER_EXPORT moer_status moer_config_add_plugin_dir(moer_config* config, const char* path,
                                                   moer_error* error);

/* Resolves and checks the routing settings, into routing->struct_size bytes. Opens no plugin. */
MOER_EXPORT moer_status moer_config_routing(const moer_config* config, moer_routing* routing,
                                            moer_error* error);

/* The resolved config as JSON, with absolute paths. Opens no plugin.
 * {"config": {a config that moer_config_parse reads back, with `model` folded into `routing`},
 *  "model": {what is known of the model and layer} or null} */
MOER_EXPORT moer_status moer_config_describe(const moer_config* config, char** json,
                                             moer_error* error);

/* The plugins on the config's search path as JSON: [{"name", "path"}]. It opens none unless
 * `probe` is set, which adds "available", "device", and to each either "reason", or "serves" and
 * "settings" (those that came after ABI 1.0). The config needs no routing settings. */
MOER_EXPORT moer_status moer_list_backends(const moer_config* config, int32_t probe, char** json,
                                           moer_error* error);

/* ---- Routers ---- */

/* Opens the configured backend. `stream` names the caller's device and context, or is NULL.
 * The router does not refer to the config afterwards. */
MOER_EXPORT moer_status moer_router_create(const moer_config* config, const moer_stream* stream,
                                           moer_router** router, moer_error* error);
MOER_EXPORT void moer_router_destroy(moer_router* router);

/* The resolved settings. They live as long as the router. */
MOER_EXPORT const moer_routing* moer_router_routing(const moer_router* router);

/* The optional tensors and operations that calls may use. */
MOER_EXPORT moer_uses moer_router_uses(const moer_router* router);

/* All that the backend serves, whatever the router's `uses` leaves out. */
MOER_EXPORT moer_uses moer_router_serves(const moer_router* router);

/* Fails as a call would that needs all of `uses`. */
MOER_EXPORT moer_status moer_router_require(const moer_router* router, moer_uses uses,
                                            moer_error* error);

/* What the router runs on. It lives as long as the router. */
MOER_EXPORT const moer_backend_info* moer_router_backend_info(const moer_router* router);

/* JSON that lives as long as the router:
 * {"routing": {every key}, "device", "threads", "uses": [...], "exact_gate",
 *  "backend": {"name", "path", "isa", "device_name", "why", "batch_invariant_gate",
 *              "batch_invariant_experts"}} */
MOER_EXPORT const char* moer_router_describe(const moer_router* router);

/* The workspace for any operation. It checks the call as the operation would, but for addresses. */
MOER_EXPORT moer_status moer_call_workspace(const moer_router* router,
                                            moer_call_workspace_args* args, moer_error* error);

/* The same for moer_route and moer_logits, from a number of tokens. */
MOER_EXPORT moer_status moer_router_workspace(const moer_router* router, moer_workspace_args* args,
                                              moer_error* error);

/* Routes one batch. It is done on return on a CPU, and queued on args->stream on a GPU. */
MOER_EXPORT moer_status moer_route(const moer_router* router, const moer_route_args* args,
                                   moer_error* error);

/* The gate alone. This and the operations below run as moer_route does. */
MOER_EXPORT moer_status moer_logits(const moer_router* router, const moer_logits_args* args,
                                    moer_error* error);

/* ---- Dispatch: docs/dispatch.md ---- */

MOER_EXPORT moer_status moer_plan_sizes(const moer_router* router, moer_plan_size_args* args,
                                        moer_error* error);
MOER_EXPORT moer_status moer_plan(const moer_router* router, const moer_plan_args* args,
                                  moer_error* error);
MOER_EXPORT moer_status moer_permute(const moer_router* router, const moer_permute_args* args,
                                     moer_error* error);
MOER_EXPORT moer_status moer_combine(const moer_router* router, const moer_combine_args* args,
                                     moer_error* error);

/* ---- Experts: docs/experts.md ---- */

MOER_EXPORT moer_status moer_experts(const moer_router* router, const moer_experts_args* args,
                                     moer_error* error);

/* ---- Gates. A gate keeps its backend alive, so it may be destroyed after its router. ---- */

MOER_EXPORT moer_status moer_gate_prepare(const moer_router* router, const moer_gate_args* args,
                                          moer_gate** gate, moer_error* error);

/* Rewrites the gate in place from tensors of the same shapes and types. On a CPU no call may be
 * using the gate meanwhile. */
MOER_EXPORT moer_status moer_gate_refresh(moer_gate* gate, const moer_gate_args* args,
                                          moer_error* error);
MOER_EXPORT void moer_gate_destroy(moer_gate* gate);

/* ---- The router's device memory, for tools that link no device runtime ---- */

/* Aligned to 256 bytes. Free it before the router is destroyed. */
MOER_EXPORT moer_status moer_device_allocate(const moer_router* router, uint64_t size,
                                             void** memory, moer_error* error);
MOER_EXPORT void moer_device_deallocate(const moer_router* router, void* memory);

/* Ordered after the work on `stream`, and done on return. */
MOER_EXPORT moer_status moer_device_copy(const moer_router* router, void* to, const void* from,
                                         uint64_t size, moer_copy_direction direction,
                                         const moer_stream* stream, moer_error* error);
MOER_EXPORT moer_status moer_device_synchronize(const moer_router* router,
                                                const moer_stream* stream, moer_error* error);

#ifdef __cplusplus
}
#endif

#endif
