// A tile of 128 x 128 in a CTA's registers, and the scales of the blocks that lie in it. A "line" is a row or a column.
//
// A thread holds one vector of each of eight neighbouring rows, so its codes are also eight neighbouring bytes of each
// row of the transpose. The threads' partial maxima go to smem, where one thread per line reduces them and computes the
// multipliers.
#pragma once

#include "cuda/common/fast_divmod.cuh"
#include "cuda/common/groups.cuh"
#include "cuda/ptx/arithmetic.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/quantize/quantize.cuh"

namespace mixprec::cuda {

constexpr int kTileSide = TileBlocks::kTileSide, kThreadRows = 8, kThreadsDown = kTileSide / kThreadRows;

template <DType kSource>
constexpr int kThreadsAcross = kTileSide * size_of(kSource) / 16;
template <DType kSource>
constexpr int kTileThreads = kThreadsAcross<kSource> * kThreadsDown;
// The launch bound of kernels that need more registers, for random bits or a second result's codes. Each SM still has
// 96 KB of loads in flight.
template <DType kSource>
constexpr int kLowOccupancyCtasPerSm = kSource == DType::kFp32 ? 2 : 3;

// The tiles of a stack of matrices.
struct TileGrid {
  FastDivmod across, down;
  int64_t count;
  bool vectorised;
  bool backwards;  // Start with the last tiles, which an amax pass has left in L2.

  TileGrid(const QuantizeOp& op, bool backwards) : TileGrid(op, backwards, op.grid.rows) {}

  // With groups, there is a row of tiles for each block of their padded layout, and `rows` counts the padding.
  TileGrid(const QuantizeOp& op, bool backwards, int64_t rows)
      : across(ceil_div(op.grid.columns, kTileSide)),
        down(ceil_div(rows, kTileSide)),
        count(op.grid.batches * ceil_div(rows, kTileSide) * ceil_div(op.grid.columns, kTileSide)),
        vectorised(blocks_are_aligned(op, kTileSide)),
        backwards(backwards) {}
};

template <DType kSource>
struct Tile {
  static constexpr int kCount = 16 / size_of(kSource), kAcross = kThreadsAcross<kSource>;

  int32_t batch, down, across;  // A launch has fewer than 2^31 tiles.
  int rows, columns;            // The tile's extent within the matrix.
  int x, y;
  int64_t origin, pitch;
  SourceVec<kSource> vecs[kThreadRows];
  // With groups, a tile is one block of their padded layout. It starts at any row of the matrix, and may have no rows.
  const bool is_grouped;
  int group = 0, padding_above = 0;

  __device__ __forceinline__ Tile(const QuantizeOp& op, const TileGrid& tiles, const KGroups* groups = nullptr)
      : batch(tiles.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x), pitch(op.grid.columns), is_grouped(groups) {
    across = tiles.across.divmod(batch), down = tiles.down.divmod(batch);
    rows = min<int64_t>(op.grid.rows - first_row(), kTileSide);
    if (is_grouped) {
      static_assert(kTileSide == kScaleBlockK);
      const PaddedBlock block = find_block(*groups, down);
      group = block.group, padding_above = down * kTileSide - block.first, rows = block.size;
    }
    columns = min<int64_t>(op.grid.columns - first_column(), kTileSide);
    locate(op);
    if (tiles.vectorised && is_whole()) {
      const char* from = op.source.data + origin * size_of(kSource);
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) vecs[row] = SourceVec<kSource>::load(from, row * pitch);
    } else {
      mark_unusual();
      locate(op);
      load_vecs(vecs, op.source.data, tiles.vectorised, [&](int row) { return range(row); });
    }
  }

  __device__ __forceinline__ bool is_whole() const { return rows == kTileSide && columns == kTileSide; }

  // Each phase calls this again, so that addresses are recomputed and not kept in registers.
  __device__ __forceinline__ void locate(const QuantizeOp& op) {
    const uint32_t thread = ptx::fresh_thread_index();
    x = thread % kAcross, y = thread / kAcross;
    origin = op.grid.position(batch, first_row() + y * kThreadRows, first_column() + x * kCount);
  }

  __device__ __forceinline__ int64_t first_row() const { return int64_t(down) * kTileSide - padding_above; }
  __device__ __forceinline__ int64_t first_column() const { return int64_t(across) * kTileSide; }

  __device__ __forceinline__ VecRange range(int row) const {
    return {origin + row * pitch, y * kThreadRows + row < rows ? columns - x * kCount : 0};
  }

  __device__ __forceinline__ int32_t thread_amax() const {
    RunningAmax<kSource> largest;
#pragma unroll
    for (const auto& vec : vecs) largest.add(vec);
    return largest.bits();
  }
};

// Each thread's maxima along its rows. The padding spreads a warp's stores over the banks.
template <DType kSource>
struct RowMaxima {
  static constexpr bool kRows = true;
  static constexpr int kSpan = Tile<kSource>::kCount;  // The elements of a line that one maximum covers.

  int4 maxima[kThreadsAcross<kSource>][kTileSide / 4 + 1];

  __device__ __forceinline__ void put(const Tile<kSource>& tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      RunningAmax<kSource> largest[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) largest[i].add(tile.vecs[4 * half + i]);
      maxima[tile.x][2 * tile.y + half] = {largest[0].bits(), largest[1].bits(), largest[2].bits(), largest[3].bits()};
    }
  }

  __device__ __forceinline__ int32_t get(int line, int i) const {
    return reinterpret_cast<const int32_t*>(maxima[i])[line];
  }
};

// Each thread's maxima down its columns, in the source's type.
template <DType kSource>
struct ColumnMaxima {
  static constexpr bool kRows = false;
  static constexpr int kSpan = kThreadRows;

  uint4 maxima[kThreadsDown][kThreadsAcross<kSource>];

  __device__ __forceinline__ void put(const Tile<kSource>& tile) {
    SourceVec<kSource> largest{};
#pragma unroll
    for (const auto& vec : tile.vecs)
#pragma unroll
      for (int w = 0; w < 4; ++w) largest.words[w] = ptx::max_nan_abs<kSource>(largest.words[w], vec.words[w]);
    maxima[tile.y][tile.x] = bit_cast<uint4>(largest);
  }

  __device__ __forceinline__ int32_t get(int line, int i) const {
    return magnitude_bits(Vec<kSource, 1>::load(reinterpret_cast<const char*>(maxima[i]), line)[0]);
  }
};

// The amax of elements [first, first + count) of a line, both multiples of kSmallestSide.
template <class Maxima>
__device__ __forceinline__ int32_t line_amax(const Maxima& maxima, int line, int first, int count) {
  int32_t bits = 0;
  const auto take = [&](int from, int elements) {
#pragma unroll
    for (int i = 0; i < elements / Maxima::kSpan; ++i) bits = max(bits, maxima.get(line, from / Maxima::kSpan + i));
  };
  if (count == kTileSide) {
    take(0, kTileSide);
  } else {
#pragma unroll 1
    for (int from = first; from < first + count; from += TileBlocks::kSmallestSide)
      take(from, TileBlocks::kSmallestSide);
  }
  return bits;
}

// Returns the line that this thread reduces: threads 0 to 127 take the rows, and the next 128 the columns. The result
// is -1 for other threads, and for lines outside the matrix.
template <bool kRows, DType kSource>
__device__ __forceinline__ int line_of_thread(const Tile<kSource>& tile) {
  const unsigned line = threadIdx.x - (kRows ? 0 : kTileSide);
  return line < unsigned(kRows ? tile.rows : tile.columns) ? int(line) : -1;
}

// The workspace word for the amax of a whole row or column. All rows of the stack come first, and then all columns.
template <bool kRows, DType kSource>
__device__ __forceinline__ int32_t* whole_line_amax(const QuantizeOp& op, const Tile<kSource>& tile, int line) {
  const BlockGrid& grid = op.grid;
  return reinterpret_cast<int32_t*>(op.workspace) + line +
         (kRows ? tile.batch * grid.rows + tile.first_row()
                : grid.batches * grid.rows + (tile.batch + tile.group) * grid.columns + tile.first_column());
}

// The multipliers of blocks that are one row high, or one column wide.
template <bool kRows>
struct LineMultipliers {
  // Two paddings avoid bank conflicts. A gap after every 32 values separates threads that each read eight columns'
  // multipliers, and an odd pitch separates threads that read different blocks of one row.
  static constexpr int kPitch = kTileSide + kTileSide / 8 + kRows;
  alignas(16) float values[kTileSide / TileBlocks::kSmallestSide][kPitch];

  __device__ __forceinline__ static int slot(int line) { return line + line / 32 * 4; }

  // Computes the multipliers and stores the scales. A side of 0 means whole lines, whose amaxes are in the workspace.
  template <DType kSource, class Maxima>
  __device__ __forceinline__ void choose(const QuantizeOp& op, const BlockGrid& grid, int side,
                                         const Tile<kSource>& tile, const Maxima& maxima) {
    const int line = line_of_thread<kRows>(tile);
    if (line < 0) return;
    const int64_t at = (kRows ? tile.first_row() : tile.first_column()) + line;
    const int along = kRows ? tile.across : tile.down, shift = shift_of(side);
    const bool is_padded = !kRows && tile.is_grouped;
    const int parts = ((kRows ? tile.columns : is_padded ? kTileSide : tile.rows) - 1 >> shift) + 1;
#pragma unroll 1
    for (int part = 0; part < parts; ++part) {
      const int32_t bits = side ? line_amax(maxima, line, part * side, side) : *whole_line_amax<kRows>(op, tile, line);
      const float multiplier = values[part][slot(line)] = multiplier_for<float>(bits, op.scale_rule);
      const int64_t block = (int64_t(along) * kTileSide >> shift) + part;
      if (side || along == 0 || is_padded)
        (kRows ? grid.scale(tile.batch, at, block) : grid.scale(tile.batch, block, at)) = scale_for(multiplier);
    }
  }

  // Returns a function of (row, column) that gives the multipliers of this thread's elements.
  template <DType kSource>
  __device__ __forceinline__ auto of_thread(int side, const Tile<kSource>& tile) const {
    const int row = tile.y * kThreadRows, column = tile.x * tile.kCount;
    const float* from = values[(kRows ? column : row) >> shift_of(side)] + slot(kRows ? row : column);
    if constexpr (kRows) {  // A row's multiplier is used once, so it stays in smem until then.
      return [from](int row, int) { return from[row]; };
    } else {
      struct alignas(16) Mine {
        float values[Tile<kSource>::kCount];
      };
      return [mine = *reinterpret_cast<const Mine*>(from)](int, int column) { return mine.values[column]; };
    }
  }

 private:
  __device__ __forceinline__ static int shift_of(int side) { return __ffs(side | kTileSide) - 1; }
};

// Returns the multiplier of the square block that holds this thread's vectors. One thread of each block stores the
// scale in every one of `grids`.
template <DType kSource, class... Grids>
__device__ __forceinline__ float square_multiplier(const QuantizeOp& op, int side, const Tile<kSource>& tile,
                                                   const Grids&... grids) {
  __shared__ int32_t scratch[32];
  int32_t bits = tile.thread_amax();
  if (side == kTileSide) {
    bits = thread_group_max(bits, kTileThreads<kSource>, scratch);
  } else {
    __shared__ int32_t maxima[kThreadsDown][kThreadsAcross<kSource>];
    maxima[tile.y][tile.x] = bits = thread_group_max(bits, side / tile.kCount, scratch);
    __syncthreads();
#pragma unroll 1
    for (int other = 1; other < side / kThreadRows; ++other) bits = max(bits, maxima[tile.y ^ other][tile.x]);
  }
  const float multiplier = multiplier_for<float>(bits, op.scale_rule);
  const int row = tile.y * kThreadRows, column = tile.x * tile.kCount, shift = __ffs(side) - 1;
  if (((row | column) & (side - 1)) == 0 && row < tile.rows && column < tile.columns)
    ((grids.scale(tile.batch, (tile.first_row() + row) >> shift, (tile.first_column() + column) >> shift) =
          scale_for(multiplier)),
     ...);
  return multiplier;
}

// Reduces the amax of every row and every column into the workspace.
void compute_line_amaxes(const QuantizeOp& op, Stream stream);
// The same, with an amax for each column of each group.
void compute_grouped_line_amaxes(const QuantizeWithTransposeOp& op, Stream stream);

}  // namespace mixprec::cuda
