// Multiplies fp8 codes by their blocks' scales. numerics/dequantize.hpp has the rule for overflow.
//
// Each CTA takes one flat tile, whatever the shape of the blocks, and a thread finds its scales by dividing its
// position. The launcher picks the variant with the fewest such lookups that the block shape allows.
#include "cuda/common/convert.cuh"
#include "cuda/common/fast_divmod.cuh"
#include "cuda/cuda.hpp"
#include "cuda/runtime/launch.cuh"
#include "numerics/dequantize.hpp"
#include "ops/params/cast_quantize.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256, kVecs = 4;

// How many scales a vector needs: one, one for each of its columns in the same block row, or a lookup per element.
enum class Lookups { kOnce, kPerColumn, kPerElement };

// Finds an element's scale from its position.
struct ScaleFinder {
  FastDivmod columns, rows, block_rows, block_columns;
  bool positions_fit_32_bits;

  __device__ __forceinline__ const float* find(const BlockGrid& grid, int64_t position) const {
    const auto at = [&](auto index) {
      const auto column = columns.divmod(index), row = rows.divmod(index);
      return &grid.scale(index, block_rows.quotient(row), block_columns.quotient(column));
    };
    if (positions_fit_32_bits) return at(int32_t(position));
    mark_unusual();
    return at(position);
  }
};

template <DType kCodes, DType kTarget, Lookups kLookups>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(const DequantizeOp op, const ScaleFinder finder,
                                                              float largest, bool source_aligned, bool target_aligned) {
  constexpr int kCount = vec_elements(kCodes, kTarget), kScales = kLookups == Lookups::kOnce ? 1 : kCount;
  const FlatTile<kThreads, kVecs, kCount> tile(blockIdx.x, op.grid.count());
  Vec<kCodes, kCount> vecs[kVecs];
  load_vecs(vecs, op.codes.data, source_aligned && tile.whole_vecs, tile);

  float scales[kVecs][kScales] = {};
#pragma unroll
  for (int c = 0; c < kVecs; ++c) {
    const VecRange range = tile(c);
    if (range.count <= 0) continue;
    const float* first = finder.find(op.grid, range.first);
    if (kLookups == Lookups::kPerColumn && op.grid.column_stride == 1 && reinterpret_cast<uintptr_t>(first) % 16 == 0) {
#pragma unroll
      for (int i = 0; i + 4 <= kScales; i += 4) {
        const float4 four = *reinterpret_cast<const float4*>(first + i);
        memcpy(scales[c] + i, &four, sizeof four);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kScales; ++i) {
        if (kLookups != Lookups::kPerElement)
          scales[c][i] = first[i * op.grid.column_stride];
        else if (i < range.count)
          scales[c][i] = *finder.find(op.grid, range.first + i);
      }
    }
  }

#pragma unroll
  for (int c = 0; c < kVecs; ++c) {
    bool in_range = true;
#pragma unroll
    for (const float scale : scales[c]) in_range &= stays_in_range(kCodes, scale, largest);
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = vecs[c][i] * scales[c][i % kScales];
    if (__builtin_expect(!in_range, false)) {
      mark_unusual();
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = dequantized(vecs[c][i], scales[c][i % kScales], largest);
    }
    store_vec(convert<kTarget, true>(values, {}), op.target.data, target_aligned && tile.whole_vecs, tile(c));
  }
}

}  // namespace

void dequantize(const DequantizeOp& op, Stream stream) {
  const BlockGrid& grid = op.grid;
  const int count = vec_elements(op.codes.type, op.target.type);
  const bool whole_rows = grid.columns % count == 0;
  const bool once = grid.is_one_block() || (whole_rows && grid.block_columns % count == 0);
  const ScaleFinder finder{grid.columns, grid.rows, grid.block_rows, grid.block_columns, grid.count() <= INT32_MAX};
  Fp8Types::visit(op.codes.type, [&]<DType kCodes>() {
    WideTypes::visit(dequantized_storage(op.target.type), [&]<DType kTarget>() {
      auto kernel = dequantize_kernel<kCodes, kTarget, Lookups::kPerElement>;
      if (whole_rows && grid.block_columns == 1) kernel = dequantize_kernel<kCodes, kTarget, Lookups::kPerColumn>;
      if (once) kernel = dequantize_kernel<kCodes, kTarget, Lookups::kOnce>;
      launch(kernel, {ceil_div(grid.count(), kThreads * kVecs * count), kThreads}, stream, op, finder,
             format_of(op.target.type).max(), is_aligned(op.codes.data, count), is_aligned(op.target.data, 16));
    });
  });
}

}  // namespace mixprec::cuda
