#include "blas.hpp"

#include <algorithm>
#include <bit>
#include <string>

#include "library.hpp"
#include "moe_router/kit/error.hpp"

namespace moe_router::cuda {
namespace {

// Releases 12 and 13 agree on all that is used here.
Library open_cublas_lt() {
  const std::string built = "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);
  const std::string other = CUBLAS_VER_MAJOR == 12 ? "libcublasLt.so.13" : "libcublasLt.so.12";
  return {"cuBLASLt", {built, MOER_CUDA_LIBRARY_DIR "/" + built, other}};
}

// Room for a descriptor of any release. They grow even within a major one, from 64 bytes for a
// matrix in 13.0 to 112 in 13.4, and the library does not always heed the size that it is told.
template <class Opaque>
union Roomy {
  uint64_t words[128];
  Opaque opaque;
};

uint64_t scratch_size_of(const Blas::Operands& operands) {
  return Blas::scratch_size(operands.logits.stride, operands.hidden.rows);
}

}  // namespace

// The _internal functions are what the header's inline Init functions call. They need no heap.
struct Blas::Functions {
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

  void check(cublasStatus_t status, const char* doing) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    throw Error(status == CUBLAS_STATUS_ALLOC_FAILED ? MOER_OUT_OF_MEMORY : MOER_DEVICE_ERROR,
                std::string("cuBLASLt failed while ") + doing + ": " + status_text(status));
  }
};

struct Blas::Descriptors {
  Descriptors(const Functions& lt, const Operands& operands) {
    // Pedantic keeps f32 operands from TF32 and from emulation, whatever the environment says. The
    // output is f32, so partial sums are f32 under every reduction scheme.
    const bool f32 = operands.weight.view.dtype == MOER_F32;
    lt.check(lt.init_operation(&operation.opaque, sizeof(operation),
                               f32 ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F, CUDA_R_32F),
             "describing the GEMM");
    const int32_t transpose = CUBLAS_OP_T;
    lt.check(lt.set_operation(&operation.opaque, CUBLASLT_MATMUL_DESC_TRANSA, &transpose,
                              sizeof(transpose)),
             "describing the GEMM");
    describe(lt, operands.weight, weight);
    describe(lt, operands.hidden, hidden);
    describe(lt, {operands.logits, operands.hidden.rows, operands.weight.rows}, logits);
  }

  Roomy<cublasLtMatmulDescOpaque_t> operation{};
  Roomy<cublasLtMatrixLayoutOpaque_t> weight{}, hidden{}, logits{};

 private:
  // cuBLASLt stores by columns, so it sees each of our matrices transposed.
  static void describe(const Functions& lt, const simt::Matrix& matrix,
                       Roomy<cublasLtMatrixLayoutOpaque_t>& layout) {
    const moer_dtype dtype = matrix.view.dtype;
    const cudaDataType half = dtype == MOER_BF16 ? CUDA_R_16BF : CUDA_R_16F;
    // A lone row may come with any stride.
    const int64_t stride = matrix.rows == 1 ? (matrix.columns + 7) / 8 * 8 : matrix.view.stride;
    lt.check(lt.init_layout(&layout.opaque, sizeof(layout), dtype == MOER_F32 ? CUDA_R_32F : half,
                            matrix.columns, matrix.rows, stride),
             "describing a matrix");
  }
};

std::unique_ptr<Blas> Blas::open() {
  std::unique_ptr<const Functions> functions;
  try {
    functions = std::make_unique<const Functions>();
  } catch (const Error&) {
    return nullptr;
  }
  return std::unique_ptr<Blas>(new Blas(std::move(functions)));
}

Blas::Blas(std::unique_ptr<const Functions> functions) : lt_(std::move(functions)) {
  lt_->check(lt_->create(&handle_), "starting");
}

Blas::~Blas() { lt_->destroy(handle_); }

// Room to split each sum 32 ways, up to the 32 MiB that NVIDIA advises for Hopper.
uint64_t Blas::scratch_size(int64_t experts, int64_t rows) {
  const uint64_t logits = std::bit_ceil<uint64_t>(rows) * experts * sizeof(float);
  return std::clamp<uint64_t>(32 * logits, 1 << 20, 32 << 20);
}

Blas::Algorithm Blas::find_algorithm(const Operands& operands) const {
  Roomy<cublasLtMatmulPreferenceOpaque_t> wanted{};
  lt_->check(lt_->init_preference(&wanted.opaque, sizeof(wanted)),
             "describing the algorithms wanted");
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    lt_->check(lt_->set_preference(&wanted.opaque, attribute, &value, sizeof(value)),
               "describing the algorithms wanted");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, scratch_size_of(operands));
  set(CUBLASLT_MATMUL_PREF_IMPL_MASK, uint64_t{~(CUBLASLT_NUMERICAL_IMPL_FLAGS_ACCUMULATOR_16F |
                                                 CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32)});
  for (const auto matrix :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(matrix, uint32_t{simt::kVectorBytes});
  }

  Descriptors of(*lt_, operands);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      lt_->heuristic(handle_, &of.operation.opaque, &of.weight.opaque, &of.hidden.opaque,
                     &of.logits.opaque, &of.logits.opaque, &wanted.opaque, 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) lt_->check(status, "choosing an algorithm");
  if (found == 0 || best.state != CUBLAS_STATUS_SUCCESS) return std::nullopt;
  return best.algo;
}

bool Blas::fits(const Algorithm& algorithm, const Operands& operands) const {
  if (!algorithm) return false;
  Descriptors of(*lt_, operands);
  cublasLtMatmulHeuristicResult_t need{};
  return lt_->check_algorithm(handle_, &of.operation.opaque, &of.weight.opaque, &of.hidden.opaque,
                              &of.logits.opaque, &of.logits.opaque, &*algorithm,
                              &need) == CUBLAS_STATUS_SUCCESS &&
         need.workspaceSize <= scratch_size_of(operands);
}

void Blas::multiply(const cublasLtMatmulAlgo_t& algorithm, const Operands& operands,
                    cudaStream_t stream) const {
  Descriptors of(*lt_, operands);
  const float one = 1.0F;
  const float zero = 0.0F;
  lt_->check(
      lt_->matmul(handle_, &of.operation.opaque, &one, operands.weight.view.data, &of.weight.opaque,
                  operands.hidden.view.data, &of.hidden.opaque, &zero, operands.logits.data,
                  &of.logits.opaque, operands.logits.data, &of.logits.opaque, &algorithm,
                  operands.scratch, scratch_size_of(operands), stream),
      "multiplying");
}

}  // namespace moe_router::cuda
