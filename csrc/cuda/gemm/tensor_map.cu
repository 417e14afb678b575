#include "cuda/gemm/tensor_map.hpp"

#include <algorithm>

#include "cuda/gemm/tensor_map_description.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/memo.hpp"

namespace mixprec::cuda::gemm {
namespace {

constexpr int kRank = TensorMapDescription::kRank;
static_assert(kRank == 2 + kBatchAxes);

CUtensorMap encode(const TensorMapDescription& of) {
  static const auto driver = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const int bytes = size_of(of.type);
  const CUtensorMapDataType type = of.type == DType::kTf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                   : bytes == 1            ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : bytes == 2            ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                           : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const CUtensorMapSwizzle swizzle = of.box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : of.box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                          : CU_TENSOR_MAP_SWIZZLE_32B;
  const auto promotion =
      of.fetch_bytes == 256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  const cuuint32_t box[kRank] = {cuuint32_t(of.box_bytes / bytes), cuuint32_t(of.box[0]), cuuint32_t(of.box[1]),
                                 cuuint32_t(of.box[2]), 1};
  const cuuint32_t steps[kRank] = {1, cuuint32_t(of.steps[0]), cuuint32_t(of.steps[1]), 1, 1};
  cuuint64_t sizes[kRank], strides[kRank - 1];
  std::ranges::copy(of.sizes, sizes);
  std::ranges::copy(of.strides, strides);
  CUtensorMap map;
  const CUresult status = driver(&map, type, kRank, of.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("CUDA refused a tensor map, with driver error " + std::to_string(status));
  return map;
}

}  // namespace

CUtensorMap tensor_map_of(TensorMapDescription description) {
  int64_t *sizes = description.sizes, *strides = description.strides;
  // The stride of an axis of length 1 is never used, but the driver checks it.
  for (int i = 1; i < kRank; ++i)
    if (sizes[i] == 1) strides[i - 1] = i == 1 ? round_up(sizes[0] * size_of(description.type), 16) : strides[i - 2];

  thread_local Memo<TensorMapDescription, CUtensorMap, 8192> maps;
  return maps.get(description, encode);
}

CUtensorMap make_tensor_map(int device, const MatmulOp& op, const Matrices& matrices, Extent extent, int box_rows,
                            int box_bytes, int fetch_bytes) {
  const bool by_rows = matrices.has_contiguous_rows();
  TensorMapDescription description{
      .data = matrices.data,
      .sizes = {by_rows ? extent.columns : extent.rows, by_rows ? extent.rows : extent.columns},
      .strides = {by_rows ? matrices.row_stride : matrices.column_stride},
      .box_bytes = int16_t(box_bytes),
      .box = {int16_t(box_rows), 1, 1},
      .fetch_bytes = fetch_bytes,
      .type = matrices.type,
      .device = device};
  int64_t *sizes = description.sizes, *strides = description.strides;
  for (int axis = 0; axis < kBatchAxes; ++axis) {
    const int length = axis == kGroupAxis && op.groups.ends      ? op.groups.count
                       : axis == kPlaceAxis && op.k_groups.count ? op.k + 1
                                                                 : op.batch[axis];
    strides[kBatchAxes - axis] = matrices.batch_strides[axis];
    sizes[kBatchAxes - axis + 1] = matrices.batch_strides[axis] ? length : 1;
  }
  return tensor_map_of(description);
}

}  // namespace mixprec::cuda::gemm
