// The `offsets` argument, and operands whose summed axis it cuts into groups.
#pragma once

#include "ops/params/groups.hpp"
#include "ops/quantize.hpp"

namespace mixprec::ops {

// Tiles are placed with 32 bits, and the last may overhang.
constexpr int64_t kMostGemmLength = (int64_t(1) << 31) - 1024;

// Checks the ends of groups that cut an axis of this length, as far as that needs no wait for a GPU.
void check_offsets(const OpContext& ctx, const TensorView& offsets, int64_t length);
// The same for groups that cut the summed axis, which must still fit a kernel once they are padded.
void check_k_offsets(const OpContext& ctx, const TensorView& offsets, int64_t length);

// `ends` is dense.
Groups groups_of(const TensorView& ends);
KGroups padded_groups_of(const TensorView& ends, int64_t length);

// A copy, in scratch memory, of a matrix whose rows the groups cut. It is in the padded layout.
TensorView pad_groups(OpContext& ctx, const TensorView& matrix, const KGroups& groups);

// What a GroupedQuantized adds to the Quantized that holds its codes and scales in the padded layout.
struct Grouping {
  TensorView offsets;  // Those that it was made with.
  Dims shape;          // Without the padding.
  BlockShape block;    // As the user asked for it. It is one row or one column, and runs along the groups' axis.

  int axis() const { return block.rows == 1 ? -1 : -2; }
  bool has_one_scale_per_group() const { return std::min(block.rows, block.columns) == BlockShape::kWholeAxis; }
  // A group's one scale is repeated for each of its blocks, so that the codes and scales are an ordinary Quantized.
  BlockShape stored_block() const;
  Dims padded_shape() const;
};

// Raises unless `padded` is what the grouping describes.
void check_grouping(const OpContext& ctx, std::string_view name, const QuantizedView& padded, const Grouping& grouping);

TensorView dequantize_groups(OpContext& ctx, const QuantizedView& padded, const Grouping& grouping, DType to,
                             const Out& out);

}  // namespace mixprec::ops
