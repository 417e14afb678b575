// Quantises a matrix and its transpose from one read of each 128 x 128 tile, as the fp8 dgrad and wgrad GEMMs need.
//
// The transposed result's codes are cast in the source's layout, with the same random bits as the direct codes. Each
// thread then transposes its bytes in registers, and the CTA transposes the tile through smem. Scales that span tiles
// (whole rows, whole columns or the tensor) come from an amax kernel that runs first.
//
// A tile may also be computed as it is loaded: SwiGLU's output, or its two gradients, which then never reach memory.
#include "cuda/quantize/tile.cuh"
#include "numerics/swiglu.hpp"
#include "ops/params/swiglu.hpp"

namespace mixprec::cuda {
namespace {

struct TransposeParams {
  QuantizeWithTransposeOp op;
  TileGrid tiles;
  bool transposed_vectorised;
};

TransposeParams params_of(const QuantizeWithTransposeOp& op) {
  const int64_t rows = op.transposed_grid.rows;
  return {op, TileGrid(op.direct, op.blocks.side == 0, rows),
          is_aligned(op.transposed_codes, kThreadRows) && rows % kThreadRows == 0};
}

// Where a tile lies in the transposed result. It is kept in smem, since the cast needs every register.
struct alignas(16) Destination {
  int64_t origin;
  int rows, columns;

  // `grid` is the transposed result's.
  template <DType kSource>
  __device__ __forceinline__ void find(const BlockGrid& grid, const Tile<kSource>& tile) {
    if (threadIdx.x > 0) return;
    *this = {(tile.batch * grid.columns + tile.first_column()) * grid.rows + int64_t(tile.down) * kTileSide,
             tile.columns, tile.is_grouped ? kTileSide : tile.rows};
  }
};

// The transposed tile in smem, in units of one thread's eight bytes. The swizzle XORs a unit's place in its row with
// the index of the thread that wrote it, so that neither the writes nor the reads have bank conflicts.
template <DType kSource>
struct SmemTranspose {
  using Codes = Vec<DType::kE4m3, Tile<kSource>::kCount>;
  uint2 units[kTileSide][kThreadsDown];

  // The codes of four source rows become four bytes of each of this thread's units.
  __device__ __forceinline__ void put(const Tile<kSource>& tile, const Codes (&codes)[kThreadRows]) {
#pragma unroll
    for (int w = 0; w < Codes::kWords; ++w) {
      uint32_t upper[4], lower[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) upper[i] = codes[i].words[w], lower[i] = codes[4 + i].words[w];
      transpose_words(upper);
      transpose_words(lower);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        units[tile.x * tile.kCount + 4 * w + i][tile.y ^ tile.x % kThreadsDown] = {upper[i], lower[i]};
    }
  }

  __device__ __forceinline__ void store(const TransposeParams& params, const Destination to) const {
    constexpr int kRowsPerIter = kTileThreads<kSource> / kThreadsDown;
    const int64_t pitch = params.op.transposed_grid.rows;
    const unsigned thread = ptx::fresh_thread_index(), unit = thread % kThreadsDown, first = thread / kThreadsDown;
    char* const codes = params.op.transposed_codes + to.origin + first * pitch + unit * kThreadRows;
    const auto store_rows = [&](bool whole) {
#pragma unroll
      for (int step = 0; step < kTileSide; step += kRowsPerIter) {
        const unsigned row = first + step;
        const int left = int(row) < to.rows ? to.columns - int(unit) * kThreadRows : 0;
        store_codes(
            bit_cast<Vec<DType::kE4m3, kThreadRows>>(units[row][unit ^ row / Tile<kSource>::kCount % kThreadsDown]),
            codes, whole || params.transposed_vectorised, {step * pitch, whole ? kThreadRows : left});
      }
    };
    if (params.transposed_vectorised && to.rows == kTileSide && to.columns == kTileSide) return store_rows(true);
    mark_unusual();
    store_rows(false);
  }
};

// For 1D blocks. One result has blocks along rows and the other along columns, so each element is cast twice.
template <DType kSource, bool kNearest>
__device__ __forceinline__ void quantize_lines(const TransposeParams& params, Tile<kSource>& tile) {
  __shared__ union {
    struct {
      RowMaxima<kSource> rows;
      ColumnMaxima<kSource> columns;
    } maxima;
    SmemTranspose<kSource> smem_transpose;
  } smem;
  __shared__ LineMultipliers<true> row_multipliers;
  __shared__ LineMultipliers<false> column_multipliers;
  __shared__ Destination destination;
  const QuantizeOp& op = params.op.direct;
  const int side = params.op.blocks.side;
  const bool direct_by_rows = tile.is_grouped || params.op.blocks.kind == TileBlocks::kRows;

  destination.find(params.op.transposed_grid, tile);
  if (side) {
    smem.maxima.rows.put(tile);
    smem.maxima.columns.put(tile);
    __syncthreads();
  }
  row_multipliers.choose(op, direct_by_rows ? op.grid : params.op.transposed_grid, side, tile, smem.maxima.rows);
  column_multipliers.choose(op, direct_by_rows ? params.op.transposed_grid : op.grid, side, tile, smem.maxima.columns);
  __syncthreads();

  const auto of_row = row_multipliers.of_thread(side, tile);
  const auto of_column = column_multipliers.of_thread(side, tile);
  typename SmemTranspose<kSource>::Codes codes[kThreadRows];
  tile.locate(op);
  CodeWriter<kSource, kNearest>(op, params.tiles.vectorised).specialised(tile.is_whole(), [&](const auto& writer) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const auto rand_bits = writer.rand_bits_at(tile.range(row));
      const auto by_row = writer.encode(tile.vecs[row], rand_bits, [&](int i) { return of_row(row, i); });
      const auto by_column = writer.encode(tile.vecs[row], rand_bits, [&](int i) { return of_column(row, i); });
      auto direct = by_row;
#pragma unroll
      for (int w = 0; w < direct.kWords; ++w) {
        direct.words[w] = direct_by_rows ? by_row.words[w] : by_column.words[w];
        codes[row].words[w] = by_row.words[w] ^ by_column.words[w] ^ direct.words[w];
      }
      writer.store(direct, tile.range(row));
    }
  });
  tile.locate(op);
  if (tile.is_grouped && tile.rows < kTileSide) {  // The padding is zero even where the multiplier is NaN.
    mark_unusual();
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row)
      if (tile.y * kThreadRows + row >= tile.rows) codes[row] = {};
  }
  smem.smem_transpose.put(tile, codes);
  __syncthreads();
  smem.smem_transpose.store(params, destination);
}

// With both random bits and groups, float32 would spill from the registers that two CTAs to an SM leave.
template <DType kSource, bool kNearest, bool kGrouped>
__global__ void __launch_bounds__(kTileThreads<kSource>, kGrouped && !kNearest && kSource == DType::kFp32
                                                             ? 1
                                                             : kLowOccupancyCtasPerSm<kSource>)
    quantize_with_transpose_1d_kernel(const __grid_constant__ TransposeParams params) {
  Tile<kSource> tile(params.op.direct, params.tiles, kGrouped ? &params.op.groups : nullptr);
  quantize_lines<kSource, kNearest>(params, tile);
}

// For square blocks or a per-tensor scale. Both results have the same codes, so each element is cast once.
template <DType kSource, bool kNearest>
__global__ void __launch_bounds__(kTileThreads<kSource>, kLowOccupancyCtasPerSm<kSource>)
    quantize_with_transpose_2d_kernel(const __grid_constant__ TransposeParams params) {
  __shared__ SmemTranspose<kSource> smem_transpose;
  __shared__ Destination destination;
  const QuantizeOp& op = params.op.direct;
  Tile<kSource> tile(op, params.tiles);
  destination.find(params.op.transposed_grid, tile);

  float multiplier;
  if (params.op.blocks.kind == TileBlocks::kSquares) {
    multiplier = square_multiplier(op, params.op.blocks.side, tile, op.grid, params.op.transposed_grid);
  } else {
    const int32_t remembered = remembered_amax(op.history);
    multiplier =
        multiplier_for<float>(remembered ? remembered : *reinterpret_cast<int32_t*>(op.workspace), op.scale_rule);
    if (blockIdx.x == 0 && threadIdx.x == 0)
      *op.grid.scales = *params.op.transposed_grid.scales = scale_for(multiplier);
    record_amax(op.history, tile.thread_amax(), kTileThreads<kSource>);
  }

  typename SmemTranspose<kSource>::Codes codes[kThreadRows];
  tile.locate(op);
  CodeWriter<kSource, kNearest, true>(op, params.tiles.vectorised)
      .specialised(tile.is_whole(), [&](const auto& writer) {
#pragma unroll
        for (int row = 0; row < kThreadRows; ++row)
          codes[row] = writer.write(tile.vecs[row], tile.range(row), [&](int) { return multiplier; });
      });
  tile.locate(op);
  smem_transpose.put(tile, codes);
  __syncthreads();
  smem_transpose.store(params, destination);
}

struct SwigluParams {
  char *up, *dy;
  TransposeParams results[2];
};

// Each result takes the registers of an input. It is rounded to the inputs' dtype first, as if it had been stored.
// Only bf16's forward pass fits the registers that three CTAs to an SM leave.
template <DType kSource, bool kBackward>
__global__ void __launch_bounds__(kTileThreads<kSource>, kBackward || kSource == DType::kFp16 ? 2 : 3)
    quantize_swiglu_kernel(const __grid_constant__ SwigluParams params) {
  constexpr int kCount = Tile<kSource>::kCount, kResults = SwigluResults<float, kBackward>::kCount;
  const auto load = [&](char* data) {
    QuantizeOp op = params.results[0].op.direct;
    op.source.data = data;
    return Tile<kSource>(op, params.results[0].tiles);
  };
  Tile<kSource> tiles[] = {load(params.results[0].op.direct.source.data), load(params.up)};
  const Tile<kSource> dy = kBackward ? load(params.dy) : tiles[1];
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    // Rows outside the matrix are zeros already. This branch also stops ptxas from keeping every row's results in
    // float32 until the end, which would spill.
    if (row >= tiles[0].rows) break;
    float results[kResults][kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto each = swiglu_of<kBackward, true>(tiles[0].vecs[row][i], tiles[1].vecs[row][i], dy.vecs[row][i]);
#pragma unroll
      for (int r = 0; r < kResults; ++r) results[r][i] = each.of[r];
    }
#pragma unroll
    for (int r = 0; r < kResults; ++r) tiles[r].vecs[row] = convert_rn<kSource>(results[r]);
  }
#pragma unroll
  for (int r = 0; r < kResults; ++r) {
    if (r) __syncthreads();  // Both results go through the same smem.
    tiles[r].locate(params.results[r].op.direct);
    quantize_lines<kSource, true>(params.results[r], tiles[r]);
  }
}

}  // namespace

void quantize_with_transpose(const QuantizeWithTransposeOp& op, Stream stream) {
  const QuantizeOp& direct = op.direct;
  const bool by_lines = op.blocks.kind == TileBlocks::kRows || op.blocks.kind == TileBlocks::kColumns;
  if (op.blocks.kind == TileBlocks::kTensor)
    amax_unless_remembered({direct.source, direct.grid.count(), reinterpret_cast<float*>(direct.workspace)},
                           direct.history, stream);
  else if (op.blocks.side == 0)
    op.groups.is_padded ? compute_grouped_line_amaxes(op, stream) : compute_line_amaxes(direct, stream);

  const TransposeParams params = params_of(op);
  visit_quantize(direct, [&]<DType kSource, bool kNearest>() {
    launch(op.groups.is_padded ? quantize_with_transpose_1d_kernel<kSource, kNearest, true>
           : by_lines          ? quantize_with_transpose_1d_kernel<kSource, kNearest, false>
                               : quantize_with_transpose_2d_kernel<kSource, kNearest>,
           {params.tiles.count, kTileThreads<kSource>}, stream, params);
  });
}

void quantize_swiglu(const QuantizeSwigluOp& op, Stream stream) {
  const bool is_backward = op.swiglu.is_backward();
  const SwigluParams params{
      op.swiglu.up.data, op.swiglu.dy.data, {params_of(op.quantizers[0]), params_of(op.quantizers[is_backward])}};
  DTypeList<DType::kBf16, DType::kFp16>::visit(op.swiglu.gate.type, [&]<DType kSource>() {
    launch(is_backward ? quantize_swiglu_kernel<kSource, true> : quantize_swiglu_kernel<kSource, false>,
           {params.results[0].tiles.count, kTileThreads<kSource>}, stream, params);
  });
}

}  // namespace mixprec::cuda
