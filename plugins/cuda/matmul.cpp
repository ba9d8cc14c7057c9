#include "matmul.hpp"

#include <algorithm>
#include <bit>
#include <string>

#include "library.hpp"
#include "moe_router/kit/error.hpp"

namespace moe_router::cuda {
namespace {

// By its bare name first, which finds the copy that an engine has loaded.
Library open_cublas_lt() {
  const std::string file = "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);
  return {"cuBLASLt, which the gate needs,", {file, MOER_CUDA_LIBRARY_DIR "/" + file}};
}

// The _internal functions are what the header's inline Init functions call. They need no heap.
struct CublasLt {
  Library library = open_cublas_lt();
  MOER_IMPORT(status_text, cublasLtGetStatusString);
  MOER_IMPORT(create, cublasLtCreate);
  MOER_IMPORT(destroy, cublasLtDestroy);
  MOER_IMPORT(init_layout, cublasLtMatrixLayoutInit_internal);
  MOER_IMPORT(init_operation, cublasLtMatmulDescInit_internal);
  MOER_IMPORT(set_operation, cublasLtMatmulDescSetAttribute);
  MOER_IMPORT(init_preference, cublasLtMatmulPreferenceInit_internal);
  MOER_IMPORT(set_preference, cublasLtMatmulPreferenceSetAttribute);
  MOER_IMPORT(heuristic, cublasLtMatmulAlgoGetHeuristic);
  MOER_IMPORT(check_algorithm, cublasLtMatmulAlgoCheck);
  MOER_IMPORT(matmul, cublasLtMatmul);
};

const CublasLt& lt() {
  static const CublasLt opened;
  return opened;
}

void check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(status == CUBLAS_STATUS_ALLOC_FAILED ? MOER_OUT_OF_MEMORY : MOER_DEVICE_ERROR,
              std::string("cuBLASLt failed while ") + doing + ": " + lt().status_text(status));
}

cublasLtMatrixLayoutOpaque_t layout(moer_dtype dtype, int64_t rows, int64_t columns,
                                    int64_t stride) {
  const cudaDataType half = dtype == MOER_BF16 ? CUDA_R_16BF : CUDA_R_16F;
  cublasLtMatrixLayoutOpaque_t made{};
  // cuBLASLt stores by columns, so it sees each of our matrices transposed.
  check(lt().init_layout(&made, sizeof(made), dtype == MOER_F32 ? CUDA_R_32F : half, columns, rows,
                         stride),
        "describing a matrix");
  return made;
}

cublasLtMatmulPreferenceOpaque_t preference(uint64_t scratch_size) {
  cublasLtMatmulPreferenceOpaque_t made{};
  check(lt().init_preference(&made, sizeof(made)), "describing the algorithms wanted");
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(lt().set_preference(&made, attribute, &value, sizeof(value)),
          "describing the algorithms wanted");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, scratch_size);
  set(CUBLASLT_MATMUL_PREF_IMPL_MASK, uint64_t{~(CUBLASLT_NUMERICAL_IMPL_FLAGS_ACCUMULATOR_16F |
                                                 CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32)});
  for (const auto matrix :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(matrix, uint32_t{kOperandAlignment});
  }
  return made;
}

}  // namespace

struct Matmul::Layouts {
  cublasLtMatrixLayoutOpaque_t weight, hidden, logits;
};

Matmul::Matmul(moer_dtype dtype, int64_t experts, int64_t width, int64_t max_rows)
    : dtype_(dtype), experts_(experts), width_(width) {
  cublasLtHandle_t handle = nullptr;
  check(lt().create(&handle), "starting");
  handle_.reset(handle, lt().destroy);
  // Pedantic keeps f32 operands from TF32 and from emulation, whatever the environment says. The
  // output is f32, so partial sums are f32 under every reduction scheme.
  check(lt().init_operation(&operation_, sizeof(operation_),
                            dtype == MOER_F32 ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F,
                            CUDA_R_32F),
        "describing the product");
  const int32_t transpose = CUBLAS_OP_T;
  check(lt().set_operation(&operation_, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof(transpose)),
        "describing the product");
  for (int64_t rows = 1; rows <= max_rows; rows *= 2) {
    Layouts shapes = layouts(rows, width);
    algorithms_.push_back(find_algorithm(shapes, rows));
  }
}

// Room to split each sum 32 ways, up to the 32 MiB that NVIDIA advises for Hopper.
uint64_t Matmul::scratch_size(int64_t experts, int64_t rows) {
  const uint64_t logits = std::bit_ceil<uint64_t>(rows) * experts * sizeof(float);
  return std::clamp<uint64_t>(32 * logits, 1 << 20, 32 << 20);
}

void Matmul::run(const Operands& operands, cudaStream_t stream) const {
  Layouts shapes = layouts(operands.rows, operands.hidden.stride);
  const uint64_t scratch = scratch_size(experts_, operands.rows);
  // The next power of two's algorithm is loaded already, but nothing promises that it fits.
  cublasLtMatmulAlgo_t algorithm = algorithms_.at(std::bit_width<uint64_t>(operands.rows - 1));
  cublasLtMatmulHeuristicResult_t need{};
  if (lt().check_algorithm(handle_.get(), &operation_, &shapes.weight, &shapes.hidden,
                           &shapes.logits, &shapes.logits, &algorithm,
                           &need) != CUBLAS_STATUS_SUCCESS ||
      need.workspaceSize > scratch) {
    algorithm = find_algorithm(shapes, operands.rows);
  }
  const float one = 1.0F;
  const float zero = 0.0F;
  check(lt().matmul(handle_.get(), &operation_, &one, operands.weight, &shapes.weight,
                    operands.hidden.data, &shapes.hidden, &zero, operands.logits, &shapes.logits,
                    operands.logits, &shapes.logits, &algorithm, operands.scratch, scratch, stream),
        "multiplying");
}

Matmul::Layouts Matmul::layouts(int64_t rows, int64_t stride) const {
  return {layout(dtype_, experts_, width_, width_), layout(dtype_, rows, width_, stride),
          layout(MOER_F32, rows, experts_, experts_)};
}

cublasLtMatmulAlgo_t Matmul::find_algorithm(Layouts& shapes, int64_t rows) const {
  cublasLtMatmulPreferenceOpaque_t wanted = preference(scratch_size(experts_, rows));
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  check(lt().heuristic(handle_.get(), &operation_, &shapes.weight, &shapes.hidden, &shapes.logits,
                       &shapes.logits, &wanted, 1, &best, &found),
        "choosing an algorithm");
  check(found == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : best.state, "choosing an algorithm");
  return best.algo;
}

}  // namespace moe_router::cuda
