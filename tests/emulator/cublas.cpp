#include <cublas_v2.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "emulator/half.h"

// Operands pass through memcpy, which the sanitizer checks.

struct cublasContext {};

namespace {

// As [rows][depth].
std::vector<float> read_matrix(const void* data, size_t rows, size_t depth, size_t stride) {
  std::vector<half> halves(rows * depth);
  for (size_t row = 0; row < rows; ++row)
    std::memcpy(&halves[row * depth], static_cast<const half*>(data) + row * stride, depth * sizeof(half));
  std::vector<float> values(halves.size());
  std::ranges::transform(halves, values.begin(), tidepool::emulator::to_float);
  return values;
}

}  // namespace

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_SUCCESS ? "no error" : "this product is not emulated";
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t /*handle*/, cudaStream_t /*stream*/) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasSetWorkspace(cublasHandle_t /*handle*/, void* /*workspace*/, size_t /*bytes*/) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t /*handle*/, cublasOperation_t a_operation, cublasOperation_t b_operation,
                            int m, int n, int k, const float* alpha, const void* a, cudaDataType a_type, int a_stride,
                            const void* b, cudaDataType b_type, int b_stride, const float* beta, void* c,
                            cudaDataType c_type, int c_stride, cublasComputeType_t /*sum_type*/,
                            cublasGemmAlgo_t /*algorithm*/) {
  if (a_operation != CUBLAS_OP_T || b_operation != CUBLAS_OP_N || a_type != CUDA_R_16F || b_type != CUDA_R_16F ||
      c_type != CUDA_R_32F)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  tidepool::emulator::enqueue([=, scale = *alpha, kept = *beta] {
    const std::vector<float> left = read_matrix(a, m, k, a_stride), right = read_matrix(b, n, k, b_stride);
    std::vector<float> sums(m);
    for (ptrdiff_t row = 0; row < n; ++row) {
      float* out = static_cast<float*>(c) + row * c_stride;
      std::memcpy(sums.data(), out, m * sizeof(float));
      for (ptrdiff_t i = 0; i < m; ++i) {
        const float* weights = &left[i * k];
        const float product = std::transform_reduce(weights, weights + k, &right[row * k], 0.0F);
        sums[i] = scale * product + (kept == 0 ? 0 : kept * sums[i]);  // so that a NaN there does not stay
      }
      std::memcpy(out, sums.data(), m * sizeof(float));
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}
