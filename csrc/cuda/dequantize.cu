#include "cuda/launch.cuh"
#include "cuda/narrow.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256, kChunks = 4;

// Finds an element's scale from its position.
struct ScaleFinder {
  Divisor columns, rows, block_rows, block_columns;
  enum { kPerChunk, kPerColumn, kPerElement } lookups;

  __device__ __forceinline__ const float* find(const BlockGrid& grid, int64_t position) const {
    const int64_t column = columns.peel(position), row = rows.peel(position);
    return &grid.scale(position, block_rows.quotient(row), block_columns.quotient(column));
  }
};

template <Type kCodes, Type kTarget>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const DequantizeOp op, const ScaleFinder finder, bool aligned) {
  constexpr int kCount = chunk_elements(kCodes, kTarget);
  const FlatTile<kThreads, kChunks, kCount> tile(blockIdx.x, op.grid.count());
  Chunk<kCodes, kCount> chunks[kChunks];
  load_chunks(chunks, op.codes.data, aligned && tile.whole_chunks, tile);

  float scales[kChunks][kCount] = {};
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    const ChunkPlace place = tile(c);
    if (place.count <= 0) continue;
    const float* first = finder.find(op.grid, place.first);
    if (finder.lookups == ScaleFinder::kPerChunk) {
#pragma unroll
      for (float& scale : scales[c]) scale = *first;
    } else if (finder.lookups == ScaleFinder::kPerColumn) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scales[c][i] = first[i * op.grid.column_stride];
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        if (i < place.count) scales[c][i] = *finder.find(op.grid, place.first + i);
    }
  }

#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = rescale(chunks[c][i], scales[c][i], format_of(kTarget).max());
    store_chunk(narrow<kTarget, true>(values, {}), op.target.data, aligned && tile.whole_chunks, tile(c));
  }
}

}  // namespace

void dequantize(const DequantizeOp& op, Stream stream) {
  const BlockGrid& grid = op.grid;
  const int count = chunk_elements(op.codes.type, op.target.type);
  const bool whole_rows = grid.columns % count == 0;
  const ScaleFinder finder{grid.columns, grid.rows, grid.block_rows, grid.block_columns,
                           grid.is_one_block() || (whole_rows && grid.block_columns % count == 0)
                               ? ScaleFinder::kPerChunk
                           : whole_rows && grid.block_columns == 1 ? ScaleFinder::kPerColumn
                                                                   : ScaleFinder::kPerElement};
  Fp8Types::visit(op.codes.type, [&]<Type kCodes>() {
    WideTypes::visit(op.target.type, [&]<Type kTarget>() {
      launch(dequantize_kernel<kCodes, kTarget>, {ceil_div(grid.count(), kThreads * kChunks * count), kThreads}, stream,
             op, finder, is_aligned(op.codes.data, count) && is_aligned(op.target.data, 16));
    });
  });
}

}  // namespace mixprec::cuda
