#include "ops/gather.hpp"

#include <cstring>

#include "cuda/quantize/gather.hpp"
#include "ops/memory.hpp"

namespace mixprec::ops {
namespace {

void gather_on_host(const GatherOp& op) {
  const int64_t row_bytes = op.columns * op.item_bytes;
  cpu::parallel_for(op.count, ceil_div(cpu::kTaskElements, op.columns), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const char* const from = op.source_row(i);
      char* const to = op.target + i * row_bytes;
      if (!from)  // Another thread has changed the index since it was checked.
        std::memset(to, 0xFF, row_bytes);
      else if (op.column_stride == op.item_bytes)
        std::memcpy(to, from, row_bytes);
      else
        for (int64_t column = 0; column < op.columns; ++column)
          std::memcpy(to + column * op.item_bytes, from + column * op.column_stride, op.item_bytes);
    }
  });
}

TensorView gathered(OpContext& ctx, const TensorView& array, const TensorView& rows, int64_t limit,
                    int64_t rows_per_index) {
  const Dims rest = array.shape.without_first(1), matrix{array.shape[0], rest.product()};
  const TensorView target = ctx.output({}, rows.shape + rest, *array.item);
  if (target.size() == 0) return target;
  std::optional<TensorView> source = array.reshaped(matrix);
  if (!source || !source->is_aligned()) source = ctx.pack(array).reshaped(matrix);
  const GatherOp op{
      source->data, source->strides[0],     source->strides[1], target.data, matrix[1],     int(array.item_bytes()),
      rows.data,    int(rows.item_bytes()), rows.size(),        limit,       rows_per_index};
  if (ctx.on_gpu())
    ctx.with_gpu(ctx.device(), [&] { cuda::gather(op, ctx.stream()); });
  else
    ctx.unlocked([&] { gather_on_host(op); });
  return target;
}

void check_rows(OpContext& ctx, const TensorView& rows, int64_t limit) {
  const TensorView flat = rows.is_contiguous() ? rows : clone(ctx, rows, rows.shape);
  for (int64_t i = 0, count = rows.size(); i < count; ++i)
    if (const int64_t row = read_integer(flat.data + i * flat.item_bytes(), *flat.item); row < -limit || row >= limit)
      ctx.fail<std::out_of_range>("the index holds ", row, "; pass row numbers from ", -limit, " to ", limit - 1);
}

}  // namespace

QuantizedView gather_rows(OpContext& ctx, const QuantizedView& x, const TensorView& rows) {
  check_unchanged(ctx, "self", x);
  if (*rows.item != kInt32Item && *rows.item != kInt64Item)
    ctx.fail<TypeError>("the index has dtype ", *rows.item, "; pass row numbers as int32 or int64");
  if (x.codes.ndim() < (x.block ? 2 : 1))
    ctx.fail<std::out_of_range>("shape ", x.shape(), " has no rows to gather; dequantize first");
  const bool is_matrix = x.codes.ndim() == 2;
  if (is_matrix && x.encoding.packing.axis == -2)
    ctx.fail<std::out_of_range>("each row of this transposed view shares its bytes with another; dequantize first");
  const int64_t limit = x.codes.shape[0];
  if (rows.device == kCpu) check_rows(ctx, rows, limit);
  const TensorView indices = ctx.dense(rows);

  QuantizedView result = x;
  result.codes = gathered(ctx, x.codes, indices, limit, 1);
  if (x.block) {
    const int64_t height = !is_matrix ? 1 : x.block->rows == BlockShape::kWholeAxis ? limit : x.block->rows;
    result.scales = gathered(ctx, x.scales, indices, limit, height);
    if (is_matrix) result.block->rows = 1;
  } else {
    result.scales = clone(ctx, x.scales, {});
  }
  if (auto& tensor_scale = result.encoding.tensor_scale) tensor_scale = clone(ctx, *tensor_scale, {});
  return result;
}

}  // namespace mixprec::ops
