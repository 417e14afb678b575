// Quantises a matrix and its transpose together, a tile at a time, while the tile is in cache. The transposed result's
// codes are cast in the source's layout, and then transposed as bytes.
#include <new>

#include "cpu/kernel_table.hpp"
#include "cpu/quantize/quantizer.hpp"
#include "cpu/runtime/atomics.hpp"
#include "cpu/runtime/scratch.hpp"
#include "cpu/simd/transpose.hpp"
#include "cpu/simd/vec_io.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

constexpr int64_t kTileRows = TileBlocks::kTileSide, kTileColumns = 512;

struct Tile {
  int64_t batch, row, column, rows, columns;
  // With groups, a tile is one block of their padded layout, and may have no rows.
  int64_t padded_row, group;
};

// Calls body(direct, transposed, tile) with a quantizer for each of the two grids.
template <class Body>
void parallel_tiles(const QuantizeWithTransposeOp& op, Body body) {
  const BlockGrid& grid = op.direct.grid;
  const int64_t down = ceil_div(op.transposed_grid.rows, kTileRows), across = ceil_div(grid.columns, kTileColumns);
  const int64_t tile_elements = min(grid.rows, kTileRows) * min(grid.columns, kTileColumns);
  parallel_for(grid.batches * down * across, ceil_div(kTaskElements, tile_elements), [&](int64_t begin, int64_t end) {
    const Scratch<Quantizer> scratch[2];
    Quantizer& direct = *new (&*scratch[0]) Quantizer(op.direct, grid);
    Quantizer& transposed = *new (&*scratch[1]) Quantizer(op.direct, op.transposed_grid);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t row = index / across % down * kTileRows, column = index % across * kTileColumns;
      Tile tile{index / across / down,
                row,
                column,
                min(kTileRows, grid.rows - row),
                min(kTileColumns, grid.columns - column),
                row,
                0};
      if (op.groups.is_padded) {
        const PaddedBlock block = op.groups.find_block(row / kTileRows);
        tile.row = block.first, tile.rows = block.size, tile.group = block.group;
      }
      body(direct, transposed, tile);
    }
  });
}

// Calls body(panel, row) for the part of each panel that lies in a tile. `row` is that part's first row within the
// tile. A padded grid also has panels with no rows.
template <class Body>
void for_each_panel(const BlockGrid& grid, bool is_padded, const Tile& tile, Body body) {
  Panel panel{tile.batch, (is_padded ? tile.padded_row : tile.row) / grid.block_rows, tile.column / grid.block_columns,
              ceil_div(tile.columns, grid.block_columns)};
  panel.columns = tile.columns;
  for (int64_t row = 0; row < (is_padded ? kTileRows : tile.rows); row += grid.block_rows, ++panel.down) {
    panel.position = grid.position(tile.batch, tile.row + row, tile.column);
    panel.rows = min(grid.block_rows, max<int64_t>(tile.rows - row, 0));
    body(panel, row);
  }
}

// The scale blocks of one of the two results. The amaxes of blocks that span several tiles come from an earlier pass.
struct Orientation {
  const BlockGrid& grid;
  // An amax for each block in C order, or one for the tensor. Null if every block lies within a tile.
  int32_t* measured;
  bool is_tensor;
  bool is_padded = false;  // If so, the blocks that span several tiles are the columns of each group.

  int32_t* measured_at(const Tile& tile, const Panel& panel) const {
    if (is_tensor) return measured;
    return measured + (is_padded ? tile.group : panel.batch * grid.blocks_down() + panel.down) * grid.blocks_across() +
           panel.across;
  }

  void measure(Quantizer& quantizer, const Tile& tile) const {
    for_each_panel(grid, is_padded, tile, [&](const Panel& panel, int64_t) {
      quantizer.measure(panel);
      int32_t* const to = measured_at(tile, panel);
      for (int64_t block = 0; block < panel.blocks; ++block) atomic_max(to[block], quantizer.amaxes()[block]);
    });
  }

  void choose_scales(Quantizer& quantizer, const Tile& tile, const Panel& panel) const {
    if (measured)
      memcpy(quantizer.amaxes(), measured_at(tile, panel), panel.blocks * sizeof(int32_t));
    else
      quantizer.measure(panel);
    const bool starts_blocks =
        !measured || is_padded ||
        (tile.row % grid.block_rows == 0 && tile.column % grid.block_columns == 0 && !(is_tensor && tile.batch));
    quantizer.choose_scales(panel, starts_blocks);
  }

  void quantize(Quantizer& quantizer, const Tile& tile, char* codes, int64_t pitch, int64_t ahead) const {
    for_each_panel(grid, is_padded, tile, [&](const Panel& panel, int64_t first_row) {
      choose_scales(quantizer, tile, panel);
      for (int64_t row = 0; row < panel.rows; ++row)
        quantizer.cast_run(panel.position + row * grid.columns, panel.columns, codes + (first_row + row) * pitch,
                           ahead);
      quantizer.record(panel);
    });
  }
};

}  // namespace

void quantize_with_transpose(const QuantizeWithTransposeOp& op) {
  const BlockGrid& grid = op.direct.grid;
  const bool is_tensor = op.blocks.kind == TileBlocks::kTensor;
  Orientation direct{grid, nullptr, is_tensor}, transposed{op.transposed_grid, nullptr, is_tensor, op.groups.is_padded};
  int32_t largest;
  if (is_tensor) {
    largest = tensor_amax(op.direct);
    direct.measured = transposed.measured = &largest;
  } else if (op.blocks.side == 0) {
    direct.measured = reinterpret_cast<int32_t*>(op.direct.workspace);
    transposed.measured = direct.measured + grid.batches * grid.blocks_down() * grid.blocks_across();
    memset(direct.measured, 0, op.line_amaxes() * sizeof(int32_t));
    parallel_tiles(op, [&](Quantizer& first, Quantizer& second, const Tile& tile) {
      direct.measure(first, tile);
      transposed.measure(second, tile);
    });
  }

  parallel_tiles(op, [&](Quantizer& first, Quantizer& second, const Tile& tile) {
    char* const codes = op.direct.codes.data + grid.position(tile.batch, tile.row, tile.column);
    const int64_t pitch = op.transposed_grid.rows;
    char* const transposed_codes =
        op.transposed_codes + (tile.batch * grid.columns + tile.column) * pitch + tile.padded_row;
    if (is_tensor || op.blocks.kind == TileBlocks::kSquares) {  // Both results have the same codes.
      direct.quantize(first, tile, codes, grid.columns, is_tensor ? 4 * grid.columns : kTileColumns);
      for_each_panel(grid, false, tile, [&](const Panel& panel, int64_t) {
        if (is_tensor) return transposed.choose_scales(second, tile, panel);
        for (int64_t across = panel.across; across < panel.across + panel.blocks; ++across)
          op.transposed_grid.scale(panel.batch, panel.down, across) = grid.scale(panel.batch, panel.down, across);
      });
      transpose_bytes(codes, grid.columns, transposed_codes, pitch, tile.rows, tile.columns);
    } else {
      constexpr int64_t kPitch = kTileColumns + 64;  // Spreads a column over the cache's sets.
      const Scratch<char[kTileRows * kPitch]> scratch;
      char* const buffer = *scratch;
      direct.quantize(first, tile, codes, grid.columns, 4 * grid.columns);
      transposed.quantize(second, tile, buffer, kPitch, 0);
      const int64_t rows = transposed.is_padded ? kTileRows : tile.rows;
      memset(buffer + tile.rows * kPitch, 0, (rows - tile.rows) * kPitch);
      transpose_bytes(buffer, kPitch, transposed_codes, pitch, rows, tile.columns);
    }
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
