/* An engine written against ABI 1.0. It routes one row through the backend that it is given. */
#include <stdio.h>
#include <stdlib.h>

#include "moe_router/router.h"

static char message[1024];
static moer_error error = {sizeof error, message, sizeof message};

static void must(moer_status status) {
  if (status == MOER_OK) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static moer_router* create(const char* backend) {
  moer_routing routing = {.struct_size = sizeof routing};
  moer_routing_defaults(&routing);
  routing.num_experts = 4;
  routing.top_k = 2;
  routing.scoring_func = MOER_SCORING_NONE;
  routing.renormalize = 1;

  moer_config* config = NULL;
  moer_router* router = NULL;
  must(moer_config_create(&config, &error));
  must(moer_config_set_routing(config, &routing, &error));
  must(moer_config_set(config, "backend", backend, &error));
  must(moer_router_create(config, NULL, &router, &error));
  moer_config_destroy(config);
  return router;
}

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  moer_router* router = create(argv[1]);
  moer_workspace_args need = {.struct_size = sizeof need, .max_tokens = 1};
  must(moer_router_workspace(router, &need, &error));

  float scores[] = {1, 2, 0, 6};
  float weights[2];
  int32_t ids[2];
  const moer_tensor in = {sizeof in, scores, MOER_F32, 2, {1, 4}, 4};
  const moer_tensor weights_out = {sizeof in, weights, MOER_F32, 2, {1, 2}, 2};
  const moer_tensor ids_out = {sizeof in, ids, MOER_I32, 2, {1, 2}, 2};
  moer_route_args args = {.struct_size = sizeof args,
                          .logits = &in,
                          .weights = &weights_out,
                          .ids = &ids_out,
                          .workspace_size = need.size};
  must(moer_device_allocate(router, need.size, &args.workspace, &error));
  must(moer_route(router, &args, &error));
  printf("%d %g %d %g\n", ids[0], weights[0], ids[1], weights[1]);

  moer_device_deallocate(router, args.workspace);
  moer_router_destroy(router);
  return 0;
}
