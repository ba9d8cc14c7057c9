/* What a backend implements. C99. docs/backends.md is the guide.
 *
 * A backend is a shared library, libmoe_router_<name>.so, that exports one symbol:
 * moer_get_plugin. No exception and no ownership of heap memory crosses this line.
 *
 * The host checks settings and tensors against docs/routing.md before a backend sees them, passes
 * only tensors in `uses` and settings that it serves, and calls no
 * operation but plan with nothing to write. A program
 * that opens a backend without the host takes those checks on itself. */
#ifndef MOE_ROUTER_PLUGIN_H
#define MOE_ROUTER_PLUGIN_H

#include "moe_router/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A backend's own state for one router. */
typedef struct moer_backend moer_backend;

/* Which device to use and how. A backend refuses an option that it does not know. */
typedef struct moer_device_args {
  uint64_t struct_size;
  int64_t device_index;      /* the 1 of "cuda:1"; -1 for the stream's or the current device */
  const moer_stream* stream; /* names the caller's device and context; may be NULL */
  int64_t num_options;       /* `backend_options`, as text */
  const char* const* option_keys;
  const char* const* option_values;
  /* ABI 1.1. They stay 0 for a table whose abi_minor is 0. */
  uint64_t flags;
  moer_uses named_uses; /* the config's `uses`, with MOER_DEVICE_USES_NAMED */
} moer_device_args;
#define MOER_DEVICE_USES_NAMED (UINT64_C(1) << 0) /* otherwise a router gets all that is served */
#define MOER_DEVICE_EXACT_GATE (UINT64_C(1) << 1) /* see MOER_SETTING_EXACT_GATE */

typedef struct moer_probe_args {
  uint64_t struct_size;
  const moer_device_args* device;
  uint64_t flags;
  moer_uses serves; /* out: every optional tensor and operation that the backend can take */
  /* out, if struct_size has room for it: MOER_SETTINGS_1_0 and each later setting that the backend
   * honours. Left at 0, it holds the backend to the tensors and settings of ABI 1.0. */
  moer_settings serves_settings;
} moer_probe_args;
/* `backend: auto` asks: a backend that would run, but is not the best here, may decline. */
#define MOER_PROBE_AUTOMATIC (UINT64_C(1) << 0)

typedef struct moer_create_args {
  uint64_t struct_size;
  const moer_device_args* device;
  const moer_routing* routing;
  moer_uses uses;
  moer_backend* backend; /* out */
} moer_create_args;

/* Any function may be called from any thread, and several at once on one backend. The caller
 * keeps destroy, destroy_gate and refresh_gate apart from other uses of the same object. */
typedef struct moer_plugin {
  uint64_t struct_size;
  int32_t abi_major;
  int32_t abi_minor;
  const char* name;   /* such as "cpu_generic" */
  const char* device; /* such as "cpu" */

  /* Says whether the backend can run here: MOER_UNAVAILABLE, with the reason, if not. */
  moer_status (*probe)(moer_probe_args* args, moer_error* error);
  /* Does all that can fail: refuses settings and uses, and loads or compiles kernels. */
  moer_status (*create)(moer_create_args* args, moer_error* error);
  void (*destroy)(moer_backend* backend);
  void (*describe)(const moer_backend* backend, moer_backend_info* info);
  /* Called before each route and logits, so it must be quick. The size never falls as max_tokens
   * grows. */
  moer_status (*workspace)(const moer_backend* backend, moer_workspace_args* args,
                           moer_error* error);
  /* Does not allocate, lock, synchronize or read device memory from the host. */
  moer_status (*route)(const moer_backend* backend, const moer_route_args* args, moer_error* error);

  /* The rest may be NULL, or lie past struct_size. */

  /* All three are needed to serve MOER_USE_HIDDEN_STATES. A prepared gate takes hidden states of
   * every float type. refresh_gate gets the same shapes and types as prepare_gate got, and
   * rewrites the same memory, so that a captured graph follows it. */
  moer_status (*prepare_gate)(const moer_backend* backend, const moer_gate_args* args,
                              moer_gate** gate, moer_error* error);
  moer_status (*refresh_gate)(const moer_backend* backend, moer_gate* gate,
                              const moer_gate_args* args, moer_error* error);
  void (*destroy_gate)(const moer_backend* backend, moer_gate* gate);

  /* These let tools drive a device without linking its runtime. allocate aligns to 256 bytes.
   * copy is ordered after the work on `stream`, and is done when it returns. */
  moer_status (*allocate)(const moer_backend* backend, uint64_t size, void** memory,
                          moer_error* error);
  void (*deallocate)(const moer_backend* backend, void* memory);
  moer_status (*copy)(const moer_backend* backend, void* to, const void* from, uint64_t size,
                      moer_copy_direction direction, const moer_stream* stream, moer_error* error);
  moer_status (*synchronize)(const moer_backend* backend, const moer_stream* stream,
                             moer_error* error);

  /* ABI 1.1. Each operation follows route's rules, and is needed to serve its bit of `uses`. */

  moer_status (*logits)(const moer_backend* backend, const moer_logits_args* args,
                        moer_error* error);
  /* Sets the workspace's size and alignment before each plan. The size never falls as num_slots
   * grows. */
  moer_status (*plan_workspace)(const moer_backend* backend, moer_plan_size_args* args,
                                moer_error* error);
  moer_status (*plan)(const moer_backend* backend, const moer_plan_args* args, moer_error* error);
  moer_status (*permute)(const moer_backend* backend, const moer_permute_args* args,
                         moer_error* error);
  moer_status (*combine)(const moer_backend* backend, const moer_combine_args* args,
                         moer_error* error);

  /* ABI 1.2 */

  /* Sizes the workspace of `experts`, and of any later operation, before each call. The size never
   * falls as the number of tokens grows. */
  moer_status (*call_workspace)(const moer_backend* backend, moer_call_workspace_args* args,
                                moer_error* error);
  moer_status (*experts)(const moer_backend* backend, const moer_experts_args* args,
                         moer_error* error);
} moer_plugin;

#define MOER_PLUGIN_SYMBOL "moer_get_plugin"
typedef const moer_plugin* (*moer_get_plugin_fn)(void);

/* Returns a table that lives as long as the library. It must not touch the device. */
MOER_EXPORT const moer_plugin* moer_get_plugin(void);

#ifdef __cplusplus
}
#endif

#endif
