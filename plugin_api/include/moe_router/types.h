/* The types that engines, the host library and backends share. C99.
 *
 * Every struct starts with its own size, has no implicit padding and grows only at its end.
 * Zero a struct, set struct_size to its sizeof, then fill it. A reader takes fields past a shorter
 * struct as zero, and refuses a longer struct whose unknown tail is not all zero.
 * Pointers in a struct are borrowed for the call unless their comment says otherwise. */
#ifndef MOE_ROUTER_TYPES_H
#define MOE_ROUTER_TYPES_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Another major does not load. The minor counts additions. */
#define MOER_ABI_MAJOR 1
#define MOER_ABI_MINOR 2

#if defined(__GNUC__)
#define MOER_EXPORT __attribute__((visibility("default")))
#else
#define MOER_EXPORT
#endif

#define MOER_MAX_EXPERTS 4096
#define MOER_MAX_TOP_K 64
#define MOER_MAX_SHARED_EXPERTS 64
#define MOER_MAX_PHYSICAL_EXPERTS 1048576
#define MOER_MAX_PACKED_IDS 32768
#define MOER_MAX_HIDDEN_SIZE 65536
#define MOER_MAX_PLAN_EXPERTS 8192
#define MOER_MAX_BLOCK_SIZE 1024
#define MOER_MAX_FEATURES 16777216 /* the inputs or outputs of an expert's matrix */

typedef int32_t moer_status;
#define MOER_OK 0
#define MOER_INVALID_ARGUMENT 1 /* a setting, file or tensor breaks the contract */
#define MOER_UNSUPPORTED 2      /* valid, but this backend or release does not serve it */
#define MOER_UNAVAILABLE 3      /* the plugin, driver or device is absent or cannot run here */
#define MOER_OUT_OF_MEMORY 4
#define MOER_DEVICE_ERROR 5
#define MOER_INTERNAL 6

/* Where a failed call writes its reason: UTF-8, cut to fit, NUL-terminated. A call that succeeds
 * leaves the buffer alone. Every function accepts NULL for its moer_error. */
typedef struct moer_error {
  uint64_t struct_size;
  char* message;
  uint64_t capacity;
} moer_error;

typedef int32_t moer_dtype;
#define MOER_F32 1
#define MOER_BF16 2
#define MOER_F16 3
#define MOER_I32 4
#define MOER_I64 5
#define MOER_BOOL 6 /* one byte; any value but 0 is true */
/* ABI 1.2, only in a moer_stack. Each element is one byte. The last two hold two values in it, the
 * low four bits first. */
#define MOER_F8_E4M3 7 /* OCP's FP8: no infinity, and 0x7F and 0xFF are NaN */
#define MOER_E8M0 8    /* 2^(byte - 127); 255 is NaN */
#define MOER_FP4X2 9   /* E2M1 */
#define MOER_INT4X2 10 /* the four bits, minus 8 */

/* A vector or a matrix in the device's memory, aligned to its element.
 * Element (r, c) is at data[r * row_stride + c], and a vector's element r at data[r * row_stride].
 * With more than one row, row_stride is at least the width (1 for a vector). */
typedef struct moer_tensor {
  uint64_t struct_size;
  void* data; /* may be NULL when there are no elements; inputs are only read */
  moer_dtype dtype;
  int32_t rank;       /* 1 or 2 */
  int64_t shape[2];   /* a vector's shape[1] is not read */
  int64_t row_stride; /* in elements */
} moer_tensor;

typedef int32_t moer_scoring_func;
#define MOER_SCORING_SOFTMAX 1
#define MOER_SCORING_SIGMOID 2
#define MOER_SCORING_SQRTSOFTPLUS 3
#define MOER_SCORING_NONE 4
#define MOER_SCORING_SPARSEMIXER 5

typedef int32_t moer_group_score;
#define MOER_GROUP_SCORE_UNSET 0 /* legal only with one group */
#define MOER_GROUP_SCORE_MAX 1
#define MOER_GROUP_SCORE_TOP2_SUM 2

typedef int32_t moer_replica_choice;
#define MOER_REPLICA_ROW_MODULO 0
#define MOER_REPLICA_ROW_HASH 1

typedef int32_t moer_bias_target;
#define MOER_BIAS_ON_SCORES 0
#define MOER_BIAS_ON_LOGITS 1

typedef int32_t moer_shared_weight_func;
#define MOER_SHARED_WEIGHT_CONSTANT 0
#define MOER_SHARED_WEIGHT_SIGMOID 1
#define MOER_SHARED_WEIGHT_JOINT 2

/* The `routing:` block; docs/routing.md gives each field's meaning and limits.
 * A backend receives it checked, with every default filled in. A field added later is off at 0. */
typedef struct moer_routing {
  uint64_t struct_size;
  int32_t num_experts;
  int32_t top_k;
  moer_scoring_func scoring_func;
  int32_t renormalize;
  float renormalize_epsilon;
  int32_t use_correction_bias;
  int32_t num_expert_group;
  int32_t topk_group;
  moer_group_score group_score; /* has no effect with one group */
  float routed_scaling_factor;
  float logit_softcap;
  int32_t num_fused_shared_experts;
  float shared_expert_weight;
  int32_t num_physical_experts;
  moer_replica_choice replica_choice;
  int32_t padding_id;
  /* ABI 1.1 */
  moer_bias_target bias_target;
  moer_shared_weight_func shared_weight_func;
  float jitter_epsilon; /* 0 but for sparsemixer, which takes it as given: Phi's is 0.01 */
  int32_t reserved;     /* 0 */
} moer_routing;

/* The optional tensors and operations that calls may use: the `uses:` list, as bits. */
typedef uint64_t moer_uses;
#define MOER_USE_HIDDEN_STATES (UINT64_C(1) << 0) /* with a prepared gate_weight and gate_bias */
#define MOER_USE_EXPERT_SCALE (UINT64_C(1) << 1)
#define MOER_USE_FORCED_IDS (UINT64_C(1) << 2)
#define MOER_USE_TOKEN_TABLE (UINT64_C(1) << 3) /* token_ids and token_to_experts */
#define MOER_USE_PLACEMENT (UINT64_C(1) << 4)   /* logical_to_physical and replica_count */
#define MOER_USE_NUM_VALID_TOKENS (UINT64_C(1) << 5)
#define MOER_USE_PADDING_MASK (UINT64_C(1) << 6)
#define MOER_USE_LOGICAL_IDS (UINT64_C(1) << 7)
#define MOER_USE_PACKED (UINT64_C(1) << 8)
#define MOER_USE_EXPERT_LOAD (UINT64_C(1) << 9)
#define MOER_USE_LOGITS_OUT (UINT64_C(1) << 10)
#define MOER_USE_I64_IDS (UINT64_C(1) << 11)
/* ABI 1.1 */
#define MOER_USE_PLAN (UINT64_C(1) << 12)
#define MOER_USE_PERMUTE (UINT64_C(1) << 13)
#define MOER_USE_COMBINE (UINT64_C(1) << 14)
/* MOER_USE_HIDDEN_STATES also allows the next two, where the backend serves them. */
#define MOER_USE_GATE_IN_PLACE (UINT64_C(1) << 15) /* gate_weight and gate_bias in a call */
#define MOER_USE_GATE_LOGITS (UINT64_C(1) << 16)   /* the gate as an operation of its own */
#define MOER_USE_BIAS_INDEX (UINT64_C(1) << 17)
#define MOER_USE_FORCED_MASK (UINT64_C(1) << 18)
#define MOER_USE_EXPERT_MAP (UINT64_C(1) << 19) /* route's; a plan may always have one */
#define MOER_USE_DROPPED_WEIGHT (UINT64_C(1) << 20)
#define MOER_USE_REPLICA_OFFSET (UINT64_C(1) << 21)
/* ABI 1.2 */
#define MOER_USE_EXPERTS (UINT64_C(1) << 22)
#define MOER_USE_IMAGE_BIAS (UINT64_C(1) << 23) /* image_bias and image_range */
#define MOER_USE_NUM_EMPTY_BLOCKS (UINT64_C(1) << 24)

/* The settings that a backend serves, as bits. Each later setting, and each later value of an
 * old one, has its own. */
typedef uint64_t moer_settings;
#define MOER_SETTINGS_1_0 (UINT64_C(1) << 0) /* every setting and value of ABI 1.0 */
#define MOER_SETTING_EXACT_GATE (UINT64_C(1) << 1)
#define MOER_SETTING_BIAS_ON_LOGITS (UINT64_C(1) << 2)
#define MOER_SETTING_SHARED_SIGMOID (UINT64_C(1) << 3)
#define MOER_SETTING_SHARED_JOINT (UINT64_C(1) << 4)
#define MOER_SETTING_ZERO_EPSILON (UINT64_C(1) << 5) /* renormalize_epsilon: 0 */
#define MOER_SETTING_SPARSEMIXER (UINT64_C(1) << 6)  /* with jitter_epsilon */

typedef int32_t moer_stream_kind;
#define MOER_STREAM_CUDA 1 /* handle is a cudaStream_t */
#define MOER_STREAM_SYCL 2 /* handle is a sycl::queue* */
/* Kinds from here up belong to third-party devices. */
#define MOER_STREAM_VENDOR 0x10000

/* The caller's stream. NULL in its place means the backend's default stream. */
typedef struct moer_stream {
  uint64_t struct_size;
  moer_stream_kind kind;
  int32_t runtime_major; /* SYCL: the caller's __LIBSYCL_MAJOR_VERSION; otherwise 0 */
  void* handle;
} moer_stream;

typedef void (*moer_task_fn)(void* task_context, int64_t task, int32_t worker);

/* Threads lent to a CPU backend for one call. parallel_for runs tasks 0 to num_tasks - 1, each
 * once and in any order, and returns when all are done. Tasks that run at the same time get
 * different workers below num_workers. Tasks never wait for each other, so running them all on the
 * calling thread is always right. */
typedef struct moer_thread_pool {
  uint64_t struct_size;
  void* context;
  void (*parallel_for)(void* context, int64_t num_tasks, moer_task_fn run, void* task_context);
  int64_t num_workers; /* the calling thread included; at least 1 */
} moer_thread_pool;

/* A gate weight in a backend's own layout. It belongs to the router that prepared it. */
typedef struct moer_gate moer_gate;

/* Prepares or refreshes a gate. Both tensors are copied, on `stream`. */
typedef struct moer_gate_args {
  uint64_t struct_size;
  const moer_tensor* gate_weight; /* E, H; float */
  const moer_tensor* gate_bias;   /* E; float; optional */
  const moer_stream* stream;
} moer_gate_args;

/* Asks what workspace serves every route or logits call of up to max_tokens rows with this gate and
 * pool. */
typedef struct moer_workspace_args {
  uint64_t struct_size;
  int64_t max_tokens;
  const moer_gate* gate;        /* NULL for calls that bring logits */
  const moer_thread_pool* pool; /* as in moer_route_args */
  uint64_t size;                /* out: bytes of the device's memory; may be 0 */
  uint64_t alignment;           /* out: a power of two */
  /* ABI 1.1 */
  const moer_tensor* gate_weight; /* for a gate read in place; only its type and shape count */
} moer_workspace_args;

/* One batch. NULL means that a tensor is absent. "float" is f32, bf16 or f16, and "index" is i32
 * or i64. Outputs must not overlap inputs or each other. Unless shared_weight_func is constant,
 * logits and gates have E + n in the place of E. */
typedef struct moer_route_args {
  uint64_t struct_size;

  const moer_tensor* logits;        /* T, E; float; or the next two */
  const moer_tensor* hidden_states; /* T, H; float */
  const moer_gate* gate;
  const moer_tensor* correction_bias;     /* E, or with bias_index any number of rows of E; float */
  const moer_tensor* expert_scale;        /* E; float */
  const moer_tensor* forced_ids;          /* T, k; index */
  const moer_tensor* token_ids;           /* T; index */
  const moer_tensor* token_to_experts;    /* V, k; index */
  const moer_tensor* logical_to_physical; /* E, R; index */
  const moer_tensor* replica_count;       /* E; index */
  const moer_tensor* num_valid_tokens;    /* 1; index */
  const moer_tensor* padding_mask;        /* T; bool, true where the row is padding */

  const moer_tensor* weights;     /* out: T, k + n; f32 */
  const moer_tensor* ids;         /* out: T, k + n; index */
  const moer_tensor* logical_ids; /* out: T, k; i32 */
  const moer_tensor* packed;      /* out: T, k + n; i32 */
  const moer_tensor* expert_load; /* added to: P; i32 */
  const moer_tensor* logits_out;  /* out: T, E; f32; only with a gate */

  void* workspace; /* one call's own until that call is done; needs no initial contents */
  uint64_t workspace_size;
  const moer_stream* stream;
  const moer_thread_pool* pool; /* NULL: the host's pool, or to a backend the calling thread */

  /* ABI 1.1 */
  const moer_tensor* gate_weight;    /* E, H; float; read in place, instead of `gate` */
  const moer_tensor* gate_bias;      /* E; float */
  const moer_tensor* bias_index;     /* T; index */
  const moer_tensor* forced_mask;    /* T; bool, false where the row picks by score */
  const moer_tensor* expert_map;     /* P + n; index */
  const moer_tensor* dropped_weight; /* out: T; f32 */
  const moer_tensor* replica_offset; /* 1; index */

  /* ABI 1.2. A token whose bias_index lies in image_range takes image_bias for its correction bias,
   * and picks by score even where ids are given. */
  const moer_tensor* image_bias;  /* E; float */
  const moer_tensor* image_range; /* 2; index: the first, and one past the last */
} moer_route_args;

/* The gate alone. Each field is as in moer_route_args. */
typedef struct moer_logits_args {
  uint64_t struct_size;
  const moer_tensor* hidden_states;
  const moer_gate* gate; /* or the next two */
  const moer_tensor* gate_weight;
  const moer_tensor* gate_bias;
  const moer_tensor* logits_out;
  void* workspace;
  uint64_t workspace_size;
  const moer_stream* stream;
  const moer_thread_pool* pool;
} moer_logits_args;

/* ---- Dispatch: docs/dispatch.md. There are N = T * W slots, L experts, and blocks of B rows. ----
 */

typedef int64_t moer_empty_slots;
#define MOER_EMPTY_SLOTS_DROP 0
#define MOER_EMPTY_SLOTS_FIRST 1 /* they form a run of their own before expert 0 */

/* Asks what buffers serve every plan of up to num_slots slots with these settings and pool. */
typedef struct moer_plan_size_args {
  uint64_t struct_size;
  int64_t num_slots;
  int64_t num_experts; /* this and the next three as in moer_plan_args */
  int64_t block_size;
  moer_empty_slots empty_slots;
  const moer_thread_pool* pool;
  int64_t num_rows;             /* out: M, a multiple of B */
  uint64_t workspace_size;      /* out: may be 0 */
  uint64_t workspace_alignment; /* out: a power of two */
} moer_plan_size_args;

/* Sorts the slots by expert. Each output is i32 and optional. */
typedef struct moer_plan_args {
  uint64_t struct_size;
  int64_t num_experts; /* L; to the host, 0 means P + n */
  int64_t block_size;  /* B */
  moer_empty_slots empty_slots;

  const moer_tensor* ids;        /* T, W; index */
  const moer_tensor* expert_map; /* any length; index; optional */

  const moer_tensor* counts;        /* out: L */
  const moer_tensor* offsets;       /* out: L + 1 */
  const moer_tensor* sorted_slots;  /* out: M, or any length that holds the longest result */
  const moer_tensor* slot_rows;     /* out: T, W */
  const moer_tensor* block_experts; /* out: M / B, or any length that holds the longest result */
  const moer_tensor* num_padded;    /* out: 1 */

  void* workspace; /* this and the rest as in moer_route_args */
  uint64_t workspace_size;
  const moer_stream* stream;
  const moer_thread_pool* pool;

  /* ABI 1.2 */
  const moer_tensor* num_empty_blocks; /* out: 1; offsets[0] / B, the blocks of the empty slots */
} moer_plan_args;

/* Copies each slot's token into the slot's row. */
typedef struct moer_permute_args {
  uint64_t struct_size;
  int64_t slots_per_token;          /* W */
  const moer_tensor* hidden_states; /* T, H; float */
  const moer_tensor* sorted_slots;  /* M; i32 */
  const moer_tensor* num_padded;    /* 1; i32; optional: rows from it on need not be written */
  const moer_tensor* rows;          /* out: M, H; the type of hidden_states */
  const moer_stream* stream;
  const moer_thread_pool* pool;
} moer_permute_args;

/* Sums each token's weighted rows. */
typedef struct moer_combine_args {
  uint64_t struct_size;
  const moer_tensor* expert_outputs; /* M, H; float */
  const moer_tensor* weights;        /* T, W; float */
  const moer_tensor* slot_rows;      /* T, W; i32 */
  const moer_tensor* offsets;        /* L + 1; i32 */
  const moer_tensor* output;         /* out: T, H; the type of expert_outputs */
  const moer_stream* stream;
  const moer_thread_pool* pool;
} moer_combine_args;

/* ---- Experts (ABI 1.2): docs/experts.md. L experts take H features to I, and back to H. ---- */

/* An array with one entry for each expert, in the device's memory and aligned to its element.
 * Element (e, n, k) is at data[e * strides[0] + n * strides[1] + k * strides[2]]. It is a part of
 * moer_projection, so it has no size of its own and never grows. All zero means absent. */
typedef struct moer_stack {
  const void* data;
  moer_dtype dtype;
  int32_t rank;       /* 1 to 3; entries past it are not read */
  int64_t shape[3];   /* in elements */
  int64_t strides[3]; /* in elements; may be 0 or negative */
} moer_stack;

/* L matrices of N outputs by K inputs, read in place. An entry is its value in `weight`, times its
 * block's scale, times its expert's multiplier. */
typedef struct moer_projection {
  uint64_t struct_size;
  /* L, N, K of a float or E4M3, or L, N, K / 2 of a 4-bit type. strides[2] is 1; a float may
   * instead be transposed, with strides[1] 1 or 2. */
  moer_stack weight;
  moer_stack scales;     /* L, N / n, K / k, rounded up; float, E4M3 or E8M0; not for a float */
  moer_stack bias;       /* L, N; float */
  moer_stack multiplier; /* L; f32 */
  int64_t block[2];      /* n and k, with scales; k is a multiple of 16, or at least K */
} moer_projection;

/* With g and u, the gate's and the up projection's outputs. The first four are f(g) * u, or f(u)
 * without a gate. */
typedef int32_t moer_activation;
#define MOER_ACTIVATION_SILU 1
#define MOER_ACTIVATION_GELU 2
#define MOER_ACTIVATION_GELU_TANH 3
#define MOER_ACTIVATION_RELU2 4
#define MOER_ACTIVATION_CLAMP_SILU 5 /* needs limit, as do all below */
#define MOER_ACTIVATION_SILU_CLAMP 6
#define MOER_ACTIVATION_SWIGLU_OAI 7 /* needs alpha too */
#define MOER_ACTIVATION_SITU 8       /* may have up_limit */

/* Runs each slot's expert on its token, and sums each token's weighted results. */
typedef struct moer_experts_args {
  uint64_t struct_size;
  const moer_tensor* hidden_states; /* T, H; float */
  const moer_tensor* ids;           /* T, W; index */
  const moer_tensor* weights;       /* T, W; float */
  const moer_tensor* expert_map;    /* as in moer_plan_args */

  const moer_projection* gate_proj; /* L, I, H; NULL for experts without a gate */
  const moer_projection* up_proj;   /* L, I, H */
  const moer_projection* down_proj; /* L, H, I */
  moer_activation activation;
  float limit; /* this and the next two: above 0, or 0 for absent */
  float up_limit;
  float alpha;
  int64_t weights_on_input; /* 1: a slot's weight multiplies the expert's input, not its output */

  const moer_tensor* output; /* out: T, H; the type of hidden_states */

  void* workspace; /* this and the rest as in moer_route_args */
  uint64_t workspace_size;
  const moer_stream* stream;
  const moer_thread_pool* pool;
} moer_experts_args;

/* Asks what workspace a call of any operation needs (ABI 1.2). The answer also serves calls that
 * have fewer tokens and are otherwise the same. No address of data is read, so each may be NULL. */
typedef struct moer_call_workspace_args {
  uint64_t struct_size;
  const char* operation; /* its name, such as "experts" */
  const void* call;      /* its arguments, such as a moer_experts_args */
  uint64_t size;         /* out: bytes of the device's memory; may be 0 */
  uint64_t alignment;    /* out: a power of two */
} moer_call_workspace_args;

/* What a created router runs on. The strings live as long as the router. */
typedef struct moer_backend_info {
  uint64_t struct_size;
  const char* isa;         /* such as "avx2" or "sm_90" */
  const char* device_name; /* for people to read; may be NULL */
  uint64_t flags;
} moer_backend_info;
#define MOER_INFO_HOST_MEMORY (UINT64_C(1) << 0)          /* tensors are ordinary memory */
#define MOER_INFO_BATCH_INVARIANT_GATE (UINT64_C(1) << 1) /* a row's logits ignore the batch */
/* A token's output from `experts` depends neither on the batch nor on the threads. */
#define MOER_INFO_BATCH_INVARIANT_EXPERTS (UINT64_C(1) << 2)

typedef int32_t moer_copy_direction;
#define MOER_COPY_TO_DEVICE 1
#define MOER_COPY_TO_HOST 2

#ifdef __cplusplus
}
#endif

#endif
