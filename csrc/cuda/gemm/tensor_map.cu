#include "cuda/gemm/tensor_map.hpp"

#include "cuda/driver.hpp"
#include "numerics/lanes.hpp"

namespace mixprec::cuda::gemm {

CUtensorMap make_tensor_map(const MappedMatrix& matrix, int box_rows, int box_columns, Swizzle swizzle) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");

  const CUtensorMapDataType type = matrix.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : matrix.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                               : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const cuuint64_t sizes[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows)};
  // A single row's stride is never used, but the driver checks it.
  const cuuint64_t stride =
      matrix.rows > 1 ? matrix.row_stride_bytes : round_up(matrix.columns * matrix.element_bytes, 16);
  const cuuint32_t box[] = {cuuint32_t(box_columns), cuuint32_t(box_rows)}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, 2, const_cast<void*>(matrix.data), sizes, &stride, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzle == Swizzle::kNone ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("CUDA refused a tensor map, with driver error " + std::to_string(status));
  return map;
}

}  // namespace mixprec::cuda::gemm
