/* An engine that opens the router at run time and routes one batch:
 *
 *   build/examples/dlopen_engine build/lib/libmoe_router.so
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "moe_router/router.h"

enum { kTokens = 2, kExperts = 4, kTopK = 2 };

static const char kConfig[] =
    "routing: {num_experts: 4, top_k: 2, scoring_func: softmax, renormalize: true}";

static char message[1024];
static moer_error error = {sizeof error, message, sizeof message};

static void fail(const char* reason) {
  fprintf(stderr, "dlopen_engine: %s\n", reason);
  exit(1);
}

static void check(moer_status status) {
  if (status != MOER_OK) fail(message);
}

static void* find(void* library, const char* name) {
  void* function = dlsym(library, name);
  if (function == NULL) fail(dlerror());
  return function;
}

/* Declares `name` as a pointer to the header's function moer_<name>. */
#define IMPORT(library, name) __typeof__ (&moer_##name)(name) = find(library, "moer_" #name)

int main(int argc, char** argv) {
  if (argc != 2) fail("wanted one argument, the path of libmoe_router.so");
  void* library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  if (library == NULL) fail(dlerror());
  IMPORT(library, config_create);
  IMPORT(library, config_parse);
  IMPORT(library, config_destroy);
  IMPORT(library, router_create);
  IMPORT(library, router_workspace);
  IMPORT(library, route);
  IMPORT(library, device_allocate);
  IMPORT(library, device_deallocate);
  IMPORT(library, router_destroy);

  /* At start-up: everything that can fail. */
  moer_config* config = NULL;
  moer_router* router = NULL;
  check(config_create(&config, &error));
  check(config_parse(config, kConfig, sizeof kConfig - 1, "kConfig", &error));
  check(router_create(config, NULL, &router, &error));
  config_destroy(config);

  moer_workspace_args need = {.struct_size = sizeof need, .max_tokens = kTokens};
  void* workspace = NULL;
  check(router_workspace(router, &need, &error));
  check(device_allocate(router, need.size, &workspace, &error));

  /* For each batch. */
  float logits[kTokens][kExperts] = {{0, 2, 1, -1}, {3, 0, 0, 3}};
  float weights[kTokens][kTopK];
  int32_t ids[kTokens][kTopK];
  const uint64_t size = sizeof(moer_tensor);
  const moer_route_args args = {
      .struct_size = sizeof args,
      .logits = &(moer_tensor){size, logits, MOER_F32, 2, {kTokens, kExperts}, kExperts},
      .weights = &(moer_tensor){size, weights, MOER_F32, 2, {kTokens, kTopK}, kTopK},
      .ids = &(moer_tensor){size, ids, MOER_I32, 2, {kTokens, kTopK}, kTopK},
      .workspace = workspace,
      .workspace_size = need.size};
  check(route(router, &args, &error));
  for (int t = 0; t < kTokens; ++t) {
    printf("token %d: expert %d (%.3f), expert %d (%.3f)\n", t, ids[t][0], weights[t][0], ids[t][1],
           weights[t][1]);
  }

  device_deallocate(router, workspace);
  router_destroy(router);
  dlclose(library);
  return 0;
}
