// Quantises with scale blocks of 1 x side, side x 1 or side x side, or with one scale per column.
//
// Each CTA holds a 128 x 128 tile in registers (tile.cuh). A block with a side of up to 128 lies within one tile, so
// the input is read once. Whole columns span tiles, so an earlier kernel reduces their amaxes into the workspace.
#include "cuda/quantize/tile.cuh"

namespace mixprec::cuda {
namespace {

template <DType kSource, bool kGrouped>
__global__ void __launch_bounds__(kTileThreads<kSource>, 1024 / kTileThreads<kSource>)
    line_amaxes_kernel(const QuantizeOp op, const TileGrid tiles, const __grid_constant__ KGroups groups) {
  __shared__ RowMaxima<kSource> rows;
  __shared__ ColumnMaxima<kSource> columns;
  const Tile<kSource> tile(op, tiles, kGrouped ? &groups : nullptr);
  rows.put(tile);
  columns.put(tile);
  __syncthreads();
  if (const int line = line_of_thread<true>(tile); line >= 0)
    atomicMax(whole_line_amax<true>(op, tile, line), line_amax(rows, line, 0, kTileSide));
  if (const int line = line_of_thread<false>(tile); line >= 0)
    atomicMax(whole_line_amax<false>(op, tile, line), line_amax(columns, line, 0, kTileSide));
}

template <DType kSource, bool kNearest, TileBlocks::Kind kKind>
__global__ void __launch_bounds__(kTileThreads<kSource>,
                                  kNearest ? 1024 / kTileThreads<kSource> : kLowOccupancyCtasPerSm<kSource>)
    quantize_tiles_kernel(const QuantizeOp op, const TileGrid tiles, int side) {
  Tile<kSource> tile(op, tiles);
  const auto write_all = [&](const auto& multiplier) {
    tile.locate(op);
    CodeWriter<kSource, kNearest>(op, tiles.vectorised).specialised(tile.is_whole(), [&](const auto& writer) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row)
        writer.write(tile.vecs[row], tile.range(row), [&](int i) { return multiplier(row, i); });
    });
  };

  if constexpr (kKind == TileBlocks::kSquares) {
    const float multiplier = square_multiplier(op, side, tile, op.grid);
    write_all([&](int, int) { return multiplier; });
  } else {
    constexpr bool kRows = kKind == TileBlocks::kRows;
    __shared__ std::conditional_t<kRows, RowMaxima<kSource>, ColumnMaxima<kSource>> maxima;
    __shared__ LineMultipliers<kRows> multipliers;
    maxima.put(tile);
    __syncthreads();
    multipliers.choose(op, op.grid, side, tile, maxima);
    __syncthreads();
    write_all(multipliers.of_thread(side, tile));
  }
}

template <TileBlocks::Kind kKind>
bool launch_tiles(const QuantizeOp& op, int side, Stream stream) {
  if (side == 0) compute_line_amaxes(op, stream);
  const TileGrid tiles(op, side == 0);
  visit_quantize(op, [&]<DType kSource, bool kNearest>() {
    launch(quantize_tiles_kernel<kSource, kNearest, kKind>, {tiles.count, kTileThreads<kSource>}, stream, op, tiles,
           side);
  });
  return true;
}

template <bool kGrouped>
void launch_line_amaxes(const QuantizeWithTransposeOp& op, const TileGrid& tiles, Stream stream) {
  fill_zero(op.direct.workspace, op.line_amaxes() * sizeof(int32_t), stream);
  WideTypes::visit(op.direct.source.type, [&]<DType kSource>() {
    launch(line_amaxes_kernel<kSource, kGrouped>, {tiles.count, kTileThreads<kSource>}, stream, op.direct, tiles,
           op.groups);
  });
}

}  // namespace

void compute_line_amaxes(const QuantizeOp& op, Stream stream) {
  launch_line_amaxes<false>({op}, TileGrid(op, false), stream);
}

void compute_grouped_line_amaxes(const QuantizeWithTransposeOp& op, Stream stream) {
  launch_line_amaxes<true>(op, TileGrid(op.direct, false, op.transposed_grid.rows), stream);
}

bool quantize_tiles(const QuantizeOp& op, Stream stream) {
  const BlockGrid& grid = op.grid;
  // The grid's blocks have been clipped to the matrix, so the comparison clips too.
  const auto block_is = [&](int64_t rows, int64_t columns) {
    return grid.block_rows == min(rows, grid.rows) && grid.block_columns == min(columns, grid.columns);
  };
  for (int side = kTileSide; side >= TileBlocks::kSmallestSide; side /= 2) {
    // If rows are narrower than a tile, quantize_blocks is faster.
    if (block_is(1, side)) return grid.columns >= kTileSide && launch_tiles<TileBlocks::kRows>(op, side, stream);
    if (block_is(side, side)) return launch_tiles<TileBlocks::kSquares>(op, side, stream);
    if (block_is(side, 1)) return launch_tiles<TileBlocks::kColumns>(op, side, stream);
  }
  return block_is(grid.rows, 1) && launch_tiles<TileBlocks::kColumns>(op, 0, stream);
}

}  // namespace mixprec::cuda
