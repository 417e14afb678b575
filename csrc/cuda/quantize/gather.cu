// Gathers rows of codes or scales. Each thread moves one unit, which is 16 bytes where the rows allow it.
#include "cuda/common/fast_divmod.cuh"
#include "cuda/quantize/gather.hpp"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256;

template <class Unit>
__global__ void __launch_bounds__(kThreads) gather_kernel(const GatherOp op, const FastDivmod columns) {
  const int64_t position = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  int64_t row = position;
  const int64_t column = columns.divmod(row);
  if (row >= op.count) return;
  Unit unit;
  memset(&unit, 0xFF, sizeof unit);
  if (const char* from = op.source_row(row)) unit = *reinterpret_cast<const Unit*>(from + column * op.column_stride);
  reinterpret_cast<Unit*>(op.target)[position] = unit;
}

}  // namespace

void gather(const GatherOp& given, Stream stream) {
  GatherOp op = given;
  auto kernel = op.item_bytes == 1 ? gather_kernel<uint8_t> : gather_kernel<uint32_t>;
  const int64_t row_bytes = op.columns * op.item_bytes;
  if (op.column_stride == op.item_bytes && (row_bytes | op.row_stride) % 16 == 0 && is_aligned(op.source, 16) &&
      is_aligned(op.target, 16))
    kernel = gather_kernel<uint4>, op.columns = row_bytes / 16, op.column_stride = 16;
  launch(kernel, {ceil_div(op.count * op.columns, kThreads), kThreads}, stream, op, op.columns);
}

}  // namespace mixprec::cuda
