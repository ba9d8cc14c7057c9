/* Steps 1 to 7 of docs/routing.md, from logits. Replace this part with your device's kernel. */
#ifndef TEMPLATE_ROUTE_H
#define TEMPLATE_ROUTE_H

#include "moe_router/types.h"

/* In bytes, aligned as a float. */
uint64_t workspace_size(const moer_routing* routing);

void route_row(const moer_routing* routing, const moer_route_args* args, int64_t row);

#endif
