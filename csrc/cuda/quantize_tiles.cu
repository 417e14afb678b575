// 1x128, 128x128 and 128x1 blocks. A thread block holds a 128x128 tile in registers, 16 rows at a
// pass. Partial maxima meet in shared memory, where one thread per scale does the two divisions.
#include "cuda/quantize.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kSide = 128, kRowsPerPass = 16, kPasses = kSide / kRowsPerPass;

enum class Blocks { kRows, kSquare, kColumns };

template <Type kSource>
constexpr int kThreadsAcross = kSide * size_of(kSource) / 16;
template <Type kSource>
constexpr int kThreads = kThreadsAcross<kSource> * kRowsPerPass;

struct TileCounts {
  Divisor across, down;
};

template <Type kSource, bool kNearest, Blocks kBlocks>
__global__ void __launch_bounds__(kThreads<kSource>, 1024 / kThreads<kSource>)
    quantize_tiles_kernel(const QuantizeOp op, const TileCounts tiles, bool vectorised) {
  using Writer = CodeWriter<kSource, kNearest>;
  constexpr int kCount = Writer::kCount, kAcross = kThreadsAcross<kSource>;
  const BlockGrid& grid = op.grid;
  int64_t batch = blockIdx.x;
  const int64_t across = tiles.across.peel(batch), down = tiles.down.peel(batch);
  const int rows = lesser<int64_t>(grid.rows - down * kSide, kSide),
            columns = lesser<int64_t>(grid.columns - across * kSide, kSide);
  const int x = threadIdx.x % kAcross, y = threadIdx.x / kAcross;
  const int64_t origin = grid.position(batch, down * kSide + y, across * kSide + x * kCount);
  const auto place = [&](int pass) {
    return ChunkPlace{origin + pass * kRowsPerPass * grid.columns,
                      y + pass * kRowsPerPass < rows ? columns - x * kCount : 0};
  };

  SourceChunk<kSource> chunks[kPasses];
  load_chunks(chunks, op.source.data, vectorised, place);
  const Writer writer(op);

  if constexpr (kBlocks == Blocks::kSquare) {
    __shared__ int32_t scratch[32];
    RunningAmax<kSource> largest;
#pragma unroll
    for (const auto& chunk : chunks) largest.add(chunk);
    const float multiplier =
        multiplier_for<float>(group_max(largest.bits(), kThreads<kSource>, scratch), op.scale_rule);
    if (threadIdx.x == 0) grid.scale(batch, down, across) = scale_for(multiplier);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      writer.write(chunks[pass], place(pass), vectorised, [&](int) { return multiplier; });
  } else {
    // Scale s of the tile is the maximum of column s of `partial`. For rows s is the row, and the
    // padding spreads a warp's stores over the banks. For columns, element i of thread x goes to
    // s = i * kAcross + x for the same reason.
    constexpr bool kRows = kBlocks == Blocks::kRows;
    constexpr int kPartials = kRows ? kAcross : kRowsPerPass;
    __shared__ int32_t partial[kPartials][kSide + (kRows ? 32 / kAcross : kAcross % 32)];
    __shared__ float multipliers[kSide];
    if constexpr (kRows) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        RunningAmax<kSource> largest;
        largest.add(chunks[pass]);
        partial[x][y + pass * kRowsPerPass] = largest.bits();
      }
    } else {
      SourceChunk<kSource> largest{};
#pragma unroll
      for (const auto& chunk : chunks)
#pragma unroll
        for (int w = 0; w < 4; ++w) largest.words[w] = ptx::max_nan_abs<kSource>(largest.words[w], chunk.words[w]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) partial[y][i * kAcross + x] = magnitude_bits(largest[i]);
    }
    __syncthreads();

    if (const int s = threadIdx.x; s < kSide) {
      int32_t bits = 0;
#pragma unroll
      for (int i = 0; i < kPartials; ++i) bits = greater(bits, partial[i][s]);
      const float multiplier = multiplier_for<float>(bits, op.scale_rule);
      multipliers[s] = multiplier;
      const int column = s % kAcross * kCount + s / kAcross;
      if (kRows ? s < rows : column < columns)
        (kRows ? grid.scale(batch, down * kSide + s, across) : grid.scale(batch, down, across * kSide + column)) =
            scale_for(multiplier);
    }
    __syncthreads();

#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      writer.write(chunks[pass], place(pass), vectorised,
                   [&](int i) { return multipliers[kRows ? y + pass * kRowsPerPass : i * kAcross + x]; });
  }
}

template <Blocks kBlocks>
bool try_tiles(const QuantizeOp& op, Stream stream) {
  const BlockGrid& grid = op.grid;
  // A block is cut to the matrix, and rows narrower than a tile are better served a group of threads each.
  if (grid.block_rows != lesser<int64_t>(kBlocks == Blocks::kRows ? 1 : kSide, grid.rows) ||
      grid.block_columns != lesser<int64_t>(kBlocks == Blocks::kColumns ? 1 : kSide, grid.columns) ||
      (kBlocks == Blocks::kRows && grid.columns < kSide))
    return false;
  const int64_t across = ceil_div(grid.columns, kSide), down = ceil_div(grid.rows, kSide);
  visit_quantize(op, [&]<Type kSource, bool kNearest>() {
    launch(quantize_tiles_kernel<kSource, kNearest, kBlocks>, {grid.batches * down * across, kThreads<kSource>}, stream,
           op, {across, down}, blocks_are_aligned(op, kSide));
  });
  return true;
}

}  // namespace

bool quantize_tiles(const QuantizeOp& op, Stream stream) {
  return try_tiles<Blocks::kRows>(op, stream) || try_tiles<Blocks::kSquare>(op, stream) ||
         try_tiles<Blocks::kColumns>(op, stream);
}

}  // namespace mixprec::cuda
