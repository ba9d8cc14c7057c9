/* Does with a plugin what a released host did, on that release's headers: it reads only the slots
 * that it knows, and passes structs of its own sizes. Each struct ends at a page that can't be
 * touched, so a plugin that reads or writes a later field crashes. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "moe_router/plugin.h"

static char message[1024];
static moer_error error = {sizeof error, message, sizeof message};

static void must(moer_status status) {
  if (status == MOER_OK) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void* before_a_guard(const void* given, size_t size) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED || mprotect(pages + page, page, PROT_NONE) != 0) exit(1);
  return memcpy(pages + page - size, given, size);
}

#define SIZED(type, ...) \
  ((type*)before_a_guard(&(type){.struct_size = sizeof(type), __VA_ARGS__}, sizeof(type)))
#define MATRIX(values, type, rows, columns)                                                  \
  SIZED(moer_tensor, .data = (values), .dtype = (type), .rank = 2, .shape = {rows, columns}, \
        .row_stride = (columns))

static void* workspace_of(uint64_t size, uint64_t alignment) {
  static char memory[1 << 20];
  if (size + alignment > sizeof memory) exit(1);
  return memory + -(uintptr_t)memory % alignment;
}

static moer_backend* create(const moer_plugin* plugin) {
  const moer_device_args* device = SIZED(moer_device_args, .device_index = -1);
  moer_probe_args* probe = SIZED(moer_probe_args, .device = device);
  must(plugin->probe(probe, &error));
  const moer_routing* routing =
      SIZED(moer_routing, .num_experts = 4, .top_k = 2, .scoring_func = MOER_SCORING_NONE,
            .renormalize = 1, .renormalize_epsilon = 1e-20F, .num_expert_group = 1, .topk_group = 1,
            .routed_scaling_factor = 1, .shared_expert_weight = 1, .num_physical_experts = 4);
#if MOER_ABI_MINOR == 0
  const moer_uses known = 2 * MOER_USE_I64_IDS - 1;
#else
  const moer_uses known = 2 * MOER_USE_REPLICA_OFFSET - 1;
#endif
  moer_create_args* args =
      SIZED(moer_create_args, .device = device, .routing = routing, .uses = probe->serves & known);
  must(plugin->create(args, &error));
  plugin->describe(args->backend, SIZED(moer_backend_info, .flags = 0));
  return args->backend;
}

/* Through a gate whose logits are 1, 2, 0 and 6. */
static void route(const moer_plugin* plugin, const moer_backend* backend, int32_t* ids) {
  float hidden = 1;
  float gate_weight[] = {1, 2, 0, 6};
  float weights[2];
  moer_gate* gate = NULL;
  must(plugin->prepare_gate(
      backend, SIZED(moer_gate_args, .gate_weight = MATRIX(gate_weight, MOER_F32, 4, 1)), &gate,
      &error));
  moer_workspace_args* need = SIZED(moer_workspace_args, .max_tokens = 1, .gate = gate);
  must(plugin->workspace(backend, need, &error));
  must(plugin->route(
      backend,
      SIZED(moer_route_args, .hidden_states = MATRIX(&hidden, MOER_F32, 1, 1), .gate = gate,
            .weights = MATRIX(weights, MOER_F32, 1, 2), .ids = MATRIX(ids, MOER_I32, 1, 2),
            .workspace = workspace_of(need->size, need->alignment), .workspace_size = need->size),
      &error));
  plugin->destroy_gate(backend, gate);
  printf("%d %g %d %g\n", ids[0], weights[0], ids[1], weights[1]);
}

#if MOER_ABI_MINOR >= 1
static void plan(const moer_plugin* plugin, const moer_backend* backend, int32_t* ids) {
  int32_t rows[2];
  moer_plan_size_args* need =
      SIZED(moer_plan_size_args, .num_slots = 2, .num_experts = 4, .block_size = 1);
  must(plugin->plan_workspace(backend, need, &error));
  must(plugin->plan(
      backend,
      SIZED(moer_plan_args, .num_experts = 4, .block_size = 1, .ids = MATRIX(ids, MOER_I32, 1, 2),
            .slot_rows = MATRIX(rows, MOER_I32, 1, 2),
            .workspace = workspace_of(need->workspace_size, need->workspace_alignment),
            .workspace_size = need->workspace_size),
      &error));
  printf("rows %d %d\n", rows[0], rows[1]);
}
#endif

int main(int argc, char** argv) {
  void* library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
  if (library == NULL) return 2;
  const moer_get_plugin_fn get = dlsym(library, MOER_PLUGIN_SYMBOL);
  const moer_plugin* plugin = get();
  if (plugin->abi_major != MOER_ABI_MAJOR || plugin->struct_size < sizeof *plugin) return 3;
  moer_backend* backend = create(plugin);
  int32_t ids[2];
  route(plugin, backend, ids);
#if MOER_ABI_MINOR >= 1
  plan(plugin, backend, ids);
#endif
  plugin->destroy(backend);
  return 0;
}
