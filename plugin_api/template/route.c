#include "route.h"

#include <float.h>
#include <math.h>
#include <stddef.h>
#include <string.h>

/* Cleaned keys are finite and group scores are never NaN, so NaN can mark what is out. */
#define OUT NAN
#define EMPTY (-1)

/* One row's numbers, in the caller's workspace. */
typedef struct {
  float* logits;
  float* scores;
  float* keys;
  float* groups;
} scratch;

uint64_t workspace_size(const moer_routing* routing) {
  return sizeof(float) * (3 * (uint64_t)routing->num_experts + routing->num_expert_group);
}

static int64_t offset(const moer_tensor* tensor, int64_t row, int column) {
  return row * tensor->row_stride + column;
}

static float from_f16(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  float size = ldexpf((float)(1024 + fraction), exponent - 25);
  if (exponent == 0) size = ldexpf((float)fraction, -24);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 ? -size : size;
}

static float number(const moer_tensor* tensor, int64_t row, int column) {
  const int64_t at = offset(tensor, row, column);
  if (tensor->dtype == MOER_F32) return ((const float*)tensor->data)[at];
  const uint16_t bits = ((const uint16_t*)tensor->data)[at];
  if (tensor->dtype == MOER_F16) return from_f16(bits);
  const uint32_t widened = (uint32_t)bits << 16;
  float value;
  memcpy(&value, &widened, sizeof value);
  return value;
}

static int64_t integer(const moer_tensor* tensor, int64_t row, int column) {
  const int64_t at = offset(tensor, row, column);
  if (tensor->dtype == MOER_I32) return ((const int32_t*)tensor->data)[at];
  return ((const int64_t*)tensor->data)[at];
}

static float clamp(float x, float low, float high) { return x > high ? high : x > low ? x : low; }

/* Step 2. */
static float clean(float x) { return clamp(x, -FLT_MAX, FLT_MAX); }

/* Step 3, before softmax divides. Doubles keep every step from overflowing. */
static double score(moer_scoring_func scoring_func, double z, double highest) {
  switch (scoring_func) {
    case MOER_SCORING_SOFTMAX: return exp(z - highest);
    case MOER_SCORING_SIGMOID: return 1 / (1 + exp(-z));
    case MOER_SCORING_SQRTSOFTPLUS: return sqrt(fmax(z, 0) + log1p(exp(-fabs(z))));
    default: return clamp((float)z, 0, 1e30F);
  }
}

/* Steps 2 and 3. The keys start as the cleaned logits. */
static void score_row(const moer_routing* routing, const moer_tensor* logits, int64_t row,
                      const scratch* s) {
  const double cap = routing->logit_softcap;
  double highest = -FLT_MAX;
  for (int e = 0; e < routing->num_experts; ++e) {
    s->keys[e] = clean(number(logits, row, e));
    s->logits[e] = cap > 0 ? (float)(cap * tanh(s->keys[e] / cap)) : s->keys[e];
    highest = fmax(highest, s->logits[e]);
  }
  double sum = 0;
  for (int e = 0; e < routing->num_experts; ++e) {
    s->scores[e] = (float)score(routing->scoring_func, s->logits[e], highest);
    sum += s->scores[e];
  }
  if (routing->scoring_func != MOER_SCORING_SOFTMAX) return;
  for (int e = 0; e < routing->num_experts; ++e) s->scores[e] = (float)(s->scores[e] / sum);
}

static int sums_two(const moer_routing* routing) {
  return routing->num_expert_group > 1 && routing->group_score == MOER_GROUP_SCORE_TOP2_SUM;
}

/* Step 4. */
static void make_keys(const moer_routing* routing, const moer_tensor* bias, const scratch* s) {
  if (bias == NULL && !sums_two(routing)) return;
  for (int e = 0; e < routing->num_experts; ++e) {
    s->keys[e] = s->scores[e] + (bias != NULL ? clean(number(bias, e, 0)) : 0);
  }
}

/* The first of the highest values that are not out, passing over index `except`. */
static int best(const float* values, int count, int except) {
  int found = EMPTY;
  for (int i = 0; i < count; ++i) {
    if (i == except || isnan(values[i])) continue;
    if (found == EMPTY || values[i] > values[found]) found = i;
  }
  return found;
}

/* Step 5. */
static void keep_groups(const moer_routing* routing, const scratch* s) {
  const int groups = routing->num_expert_group;
  const int size = routing->num_experts / groups;
  for (int g = 0; g < groups; ++g) {
    const float* keys = s->keys + g * size;
    const int first = best(keys, size, EMPTY);
    s->groups[g] = keys[first];
    if (sums_two(routing) && size > 1) s->groups[g] += keys[best(keys, size, first)];
  }
  /* The best groups leave the list, and those still on it are dropped. */
  for (int kept = 0; kept < routing->topk_group; ++kept)
    s->groups[best(s->groups, groups, EMPTY)] = OUT;
  for (int e = 0; e < routing->num_experts; ++e) {
    if (!isnan(s->groups[e / size])) s->keys[e] = OUT;
  }
}

/* Step 6. */
static void pick(const moer_routing* routing, const scratch* s, int* ids) {
  for (int slot = 0; slot < routing->top_k; ++slot) {
    ids[slot] = best(s->keys, routing->num_experts, EMPTY);
    s->keys[ids[slot]] = OUT;
  }
}

/* Step 6, when the caller brings the ids. */
static void take_given(const moer_routing* routing, const moer_route_args* args, int64_t row,
                       int* ids) {
  const moer_tensor* table = args->forced_ids != NULL ? args->forced_ids : args->token_to_experts;
  const int64_t entry = args->forced_ids != NULL ? row : integer(args->token_ids, row, 0);
  for (int slot = 0; slot < routing->top_k; ++slot) {
    const int64_t id = entry >= 0 && entry < table->shape[0] ? integer(table, entry, slot) : EMPTY;
    ids[slot] = id >= 0 && id < routing->num_experts ? (int)id : EMPTY;
  }
}

/* Step 7. */
static void weigh(const moer_routing* routing, const moer_route_args* args, const scratch* s,
                  const int* ids, double* weights) {
  const int over_picks = routing->scoring_func == MOER_SCORING_SOFTMAX && routing->renormalize;
  double highest = -FLT_MAX;
  for (int slot = 0; slot < routing->top_k; ++slot) {
    if (ids[slot] != EMPTY) highest = fmax(highest, s->logits[ids[slot]]);
  }
  double sum = 0;
  for (int slot = 0; slot < routing->top_k; ++slot) {
    const int id = ids[slot];
    weights[slot] = id == EMPTY ? 0 : over_picks ? exp(s->logits[id] - highest) : s->scores[id];
    sum += weights[slot];
  }
  for (int slot = 0; slot < routing->top_k; ++slot) {
    if (routing->renormalize) weights[slot] /= sum + routing->renormalize_epsilon;
    weights[slot] *= routing->routed_scaling_factor;
    if (args->expert_scale == NULL || ids[slot] == EMPTY) continue;
    const float scale = number(args->expert_scale, ids[slot], 0);
    weights[slot] *= isnan(scale) ? 0 : clamp(scale, -1e4F, 1e4F);
  }
}

void route_row(const moer_routing* routing, const moer_route_args* args, int64_t row) {
  float* const memory = args->workspace;
  const int experts = routing->num_experts;
  const scratch s = {memory, memory + experts, memory + 2 * experts, memory + 3 * experts};
  int ids[MOER_MAX_TOP_K];
  double weights[MOER_MAX_TOP_K];

  score_row(routing, args->logits, row, &s);
  if (args->forced_ids != NULL || args->token_ids != NULL) {
    take_given(routing, args, row, ids);
  } else {
    make_keys(routing, args->correction_bias, &s);
    keep_groups(routing, &s);
    pick(routing, &s, ids);
  }
  weigh(routing, args, &s, ids, weights);

  int32_t* const ids_out = (int32_t*)args->ids->data + offset(args->ids, row, 0);
  float* const weights_out = (float*)args->weights->data + offset(args->weights, row, 0);
  for (int slot = 0; slot < routing->top_k; ++slot) {
    ids_out[slot] = ids[slot] == EMPTY ? routing->padding_id : ids[slot];
    weights_out[slot] = (float)weights[slot] + 0.0F; /* adding 0 turns -0 into +0 */
  }
}
