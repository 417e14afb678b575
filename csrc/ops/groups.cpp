#include "ops/groups.hpp"

#include <cstring>

#include "cuda/gemm/pad_groups.hpp"

namespace mixprec::ops {
namespace {

void pad_groups_on_host(const PadGroupsOp& op) {
  cpu::parallel_for(op.blocks(), ceil_div(cpu::kTaskElements, op.rows * kScaleBlockK), [&](int64_t begin, int64_t end) {
    for (int index = begin; index < end; ++index) {
      const PaddedBlock block = op.groups.find_block(index);
      const int bytes = block.size * op.item_bytes;
      for (int64_t row = 0; row < op.rows; ++row) {
        char *const plain = op.plain_at(row, block), *const padded = op.padded_at(row, index);
        if (!op.unpads) std::memset(padded + bytes, 0, op.block_bytes() - bytes);
        if (bytes) op.unpads ? std::memcpy(plain, padded, bytes) : std::memcpy(padded, plain, bytes);
      }
    }
  });
}

void copy_groups(OpContext& ctx, const KGroups& groups, const TensorView& plain, const TensorView& padded,
                 bool unpads) {
  if (padded.size() == 0) return;
  const PadGroupsOp op{groups, plain.data, plain.strides[0], padded.data, plain.shape[0], int(plain.item_bytes()),
                       unpads};
  if (ctx.on_gpu())
    ctx.with_gpu(ctx.device(), [&] { cuda::pad_groups(op, ctx.stream()); });
  else
    ctx.unlocked([&] { pad_groups_on_host(op); });
}

}  // namespace

void check_offsets(const OpContext& ctx, const TensorView& offsets, int64_t length) {
  if (*offsets.item != kInt32Item && *offsets.item != kInt64Item)
    ctx.fail<TypeError>("offsets has dtype ", *offsets.item, "; pass int32 or int64");
  if (offsets.ndim() != 1) ctx.fail("offsets has shape ", offsets.shape, "; pass a vector of each group's end row");
  if (offsets.device != kCpu) return;
  for (int64_t group = 0, begin = 0; group < offsets.shape[0]; ++group) {
    const int64_t end = read_integer(offsets.data + group * offsets.strides[0], *offsets.item);
    if (end < begin || end > length)
      ctx.fail("offsets[", group, "] is ", end, ", outside ", begin, " to ", length,
               "; pass each group's end row, which is the cumulative sum of the groups' lengths");
    begin = end;
  }
}

void check_k_offsets(const OpContext& ctx, const TensorView& offsets, int64_t length) {
  if (std::max(offsets.size(), length) > kMostGemmLength ||
      KGroups::padded_length(offsets.size(), length) > kMostGemmLength)
    ctx.fail("offsets cuts ", length, " rows into ", offsets.size(),
             " groups, which have about 2^31 rows or more once each is padded; split them");
  check_offsets(ctx, offsets, length);
}

Groups groups_of(const TensorView& ends) { return {ends.data, int(ends.item_bytes()), int(ends.size())}; }

KGroups padded_groups_of(const TensorView& ends, int64_t length) { return {groups_of(ends), int(length), true}; }

TensorView pad_groups(OpContext& ctx, const TensorView& matrix, const KGroups& groups) {
  const TensorView padded =
      ctx.scratch({matrix.shape[0], KGroups::padded_length(groups.count, groups.length)}, *matrix.item);
  const OpContext::ScratchScope scope(ctx);
  const bool has_contiguous_rows = matrix.strides[1] == matrix.item_bytes() && matrix.is_aligned();
  copy_groups(ctx, groups, has_contiguous_rows ? matrix : ctx.pack(matrix), padded, false);
  return padded;
}

BlockShape Grouping::stored_block() const {
  if (!has_one_scale_per_group()) return block;
  return axis() == -1 ? BlockShape{1, kScaleBlockK} : BlockShape{kScaleBlockK, 1};
}

Dims Grouping::padded_shape() const {
  Dims padded = shape;
  padded[axis()] = KGroups::padded_length(offsets.size(), shape[axis()]);
  return padded;
}

void check_grouping(const OpContext& ctx, std::string_view name, const QuantizedView& padded,
                    const Grouping& grouping) {
  check_unchanged(ctx, name, padded);
  const auto& [offsets, shape, block] = grouping;
  const BlockShape stored = grouping.stored_block();
  const int64_t side = stored.rows * stored.columns;
  const bool is_line = (block.rows == 1) != (block.columns == 1) && side > 0 && kScaleBlockK % side == 0;
  if (!is_line || shape.size() != 2 || std::min(shape[0], shape[1]) < 0 || shape[grouping.axis()] > kMostGemmLength ||
      padded.shape() != grouping.padded_shape() || !padded.block || padded.block->rows != stored.rows ||
      padded.block->columns != stored.columns)
    ctx.fail("the parts of ", name, " do not fit each other; make it with quantize_with_transpose(offsets=)");
  check_k_offsets(ctx, offsets, shape[grouping.axis()]);
}

TensorView dequantize_groups(OpContext& ctx, const QuantizedView& padded, const Grouping& grouping, DType to,
                             const Out& out) {
  check_grouping(ctx, "self", padded, grouping);
  const TensorView result = ctx.output(out, grouping.shape, to);
  const bool cuts_rows = grouping.axis() == -1;
  const QuantizedView source = cuts_rows ? padded : padded.transposed();
  const TensorView target = cuts_rows ? result : result.transposed();
  const TensorView values = ctx.scratch(source.shape(), to), staged = ctx.stage(target);
  dequantize_into(ctx, source, to, values);
  copy_groups(ctx, padded_groups_of(ctx.dense(grouping.offsets), target.shape[1]), staged, values, true);
  ctx.deliver(staged, target);
  return result;
}

}  // namespace mixprec::ops
