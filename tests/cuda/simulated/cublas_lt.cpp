// The GEMM D = A^T B of matrices stored by columns, as cuBLASLt defines it.
#include <cublasLt.h>

#include <algorithm>
#include <cstring>

#include "device.hpp"
#include "moe_router/kit/view.hpp"

namespace moe_router::test::simulated {
namespace {

// What the opaque structs hold here.
struct Layout {
  moer_dtype dtype;
  int64_t rows, columns, stride;
};
struct Operation {
  cublasComputeType_t compute;
  int32_t transpose_a;
};
struct Algorithm {
  uint64_t workspace;  // all that was offered
  int64_t columns;     // it was chosen for
};

template <class Content, class Opaque>
Content read(const Opaque* opaque) {
  Content content;
  std::memcpy(&content, opaque, sizeof(content));
  return content;
}

template <class Opaque, class Content>
cublasStatus_t write(Opaque* opaque, const Content& content) {
  static_assert(sizeof(Content) <= sizeof(Opaque));
  std::memcpy(opaque, &content, sizeof(content));
  return CUBLAS_STATUS_SUCCESS;
}

bool is_supported(const Operation& operation, const Layout& a, const Layout& b, const Layout& d) {
  const bool f32_sums =
      operation.compute == CUBLAS_COMPUTE_32F || operation.compute == CUBLAS_COMPUTE_32F_PEDANTIC;
  return f32_sums && operation.transpose_a == CUBLAS_OP_T && a.dtype == b.dtype &&
         d.dtype == MOER_F32 && a.rows == b.rows && d.rows == a.columns && d.columns == b.columns;
}

bool is_aligned_matrix(const void* data, const Layout& layout) {
  const int size = kit::size_of(layout.dtype);
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && layout.stride * size % 16 == 0 &&
         is_device_memory(data, ((layout.columns - 1) * layout.stride + layout.rows) * size);
}

void multiply(const kit::View& a, const kit::View& b, const kit::View& d, const Layout& result,
              int64_t depth) {
  for (int64_t column = 0; column < result.columns; ++column) {
    auto* sums = d.row<float>(column);
    std::fill_n(sums, result.rows, 0.0F);
    // Preparing a gate multiplies thousands of columns of zeros.
    const char* bytes = static_cast<char*>(b.data) + column * b.stride * kit::size_of(b.dtype);
    if (bytes[0] == 0 && std::memcmp(bytes, bytes + 1, depth * kit::size_of(b.dtype) - 1) == 0)
      continue;
    for (int64_t row = 0; row < result.rows; ++row) {
      for (int64_t i = 0; i < depth; ++i) sums[row] += a.number(row, i) * b.number(column, i);
    }
  }
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "a simulated refusal"; }

// A handle belongs to the context that was current when it was made.
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  if (!spares_captures()) return CUBLAS_STATUS_NOT_INITIALIZED;
  ++counts().blas_handles;
  *handle = reinterpret_cast<cublasLtHandle_t>(new int(current_device()));
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  if (read<int>(handle) != current_device()) return CUBLAS_STATUS_NOT_INITIALIZED;
  --counts().blas_handles;
  delete reinterpret_cast<int*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t /*size*/,
                                                 cudaDataType type, uint64_t rows, uint64_t columns,
                                                 int64_t stride) {
  if (stride < static_cast<int64_t>(rows)) return CUBLAS_STATUS_INVALID_VALUE;
  const moer_dtype half = type == CUDA_R_16BF ? MOER_BF16 : MOER_F16;
  return write(layout, Layout{type == CUDA_R_32F ? MOER_F32 : half, static_cast<int64_t>(rows),
                              static_cast<int64_t>(columns), stride});
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t operation, size_t /*size*/,
                                               cublasComputeType_t compute,
                                               cudaDataType_t /*scale*/) {
  return write(operation, Operation{compute, CUBLAS_OP_N});
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
  if (attribute != CUBLASLT_MATMUL_DESC_TRANSA || size != 4) return CUBLAS_STATUS_INVALID_VALUE;
  return write(operation, Operation{read<Operation>(operation).compute, read<int32_t>(value)});
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t preference,
                                                     size_t /*size*/) {
  return write(preference, uint64_t{0});
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t size) {
  const bool is_workspace = attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
  const bool is_wide = is_workspace || attribute == CUBLASLT_MATMUL_PREF_IMPL_MASK;
  if (size != (is_wide ? 8 : 4)) return CUBLAS_STATUS_INVALID_VALUE;
  return is_workspace ? write(preference, read<uint64_t>(value)) : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t preference, int /*wanted*/,
    cublasLtMatmulHeuristicResult_t results[], int* found) {
  ++counts().algorithm_searches;
  if (faults().no_algorithm) return CUBLAS_STATUS_NOT_SUPPORTED;
  *found =
      is_supported(read<Operation>(operation), read<Layout>(a), read<Layout>(b), read<Layout>(d));
  return write(&results[0].algo, Algorithm{read<uint64_t>(preference), read<Layout>(d).columns});
}

// An algorithm serves fewer columns than it was chosen for, except the one for 64.
cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                                       cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                       cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t d,
                                       const cublasLtMatmulAlgo_t* algorithm,
                                       cublasLtMatmulHeuristicResult_t* result) {
  const auto chosen = read<Algorithm>(algorithm);
  const auto shape = read<Layout>(d);
  result->workspaceSize = chosen.workspace;
  const bool fits = chosen.columns == 64 ? shape.columns == 64 : shape.columns <= chosen.columns;
  return fits && is_supported(read<Operation>(operation), read<Layout>(a), read<Layout>(b), shape)
             ? CUBLAS_STATUS_SUCCESS
             : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* /*c*/, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_size, cudaStream_t stream) {
  cublasLtMatmulHeuristicResult_t need{};
  const cublasStatus_t status = cublasLtMatmulAlgoCheck(handle, operation, a_layout, b_layout,
                                                        c_layout, d_layout, algorithm, &need);
  if (status != CUBLAS_STATUS_SUCCESS) return status;
  const auto left = read<Layout>(a_layout);
  const auto right = read<Layout>(b_layout);
  const auto result = read<Layout>(d_layout);
  if (read<int>(handle) != current_device() || read<float>(alpha) != 1 || read<float>(beta) != 0 ||
      !is_aligned_matrix(a, left) || !is_aligned_matrix(b, right) ||
      !is_aligned_matrix(d, result) || workspace_size < need.workspaceSize ||
      reinterpret_cast<uintptr_t>(workspace) % 256 != 0 ||
      !is_device_memory(workspace, workspace_size)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  ++counts().gemms;
  const cudaError_t queued = enqueue(stream, [=] {
    multiply({const_cast<void*>(a), left.stride, left.dtype},
             {const_cast<void*>(b), right.stride, right.dtype}, {d, result.stride, MOER_F32},
             result, left.rows);
    // Spoils the end of the scratch, where it would meet the caller's own data.
    std::memset(static_cast<char*>(workspace) + workspace_size - 4096, 0xFF, 4096);
  });
  return queued == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace moe_router::test::simulated
