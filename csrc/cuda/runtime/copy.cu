// Strided copies, by one of three kernels:
//   gather      Any strides. Each thread copies a few units of up to 16 bytes.
//   realign     Contiguous rows from any address to 16-byte boundaries, with funnel shifts and 16-byte stores.
//   transpose   The source and the target are contiguous along different axes. Tiles go through smem.
#include "cuda/common/fast_divmod.cuh"
#include "cuda/common/vec.cuh"
#include "cuda/cuda.hpp"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256, kMaxAxes = 6;

struct Offsets {
  int64_t source, target;
};

// Maps a flat index to byte offsets in the source and the target.
struct Axes {
  struct {
    FastDivmod extent;
    int64_t source_stride, target_stride;
  } fastest_first[kMaxAxes];
  int count = 0;
  int64_t size = 1;

  explicit Axes(const std::vector<CopyAxis>& axes) {
    for (auto axis = axes.rbegin(); axis != axes.rend(); size *= axis++->extent)
      fastest_first[count++] = {axis->extent, axis->source_stride, axis->target_stride};
  }

  __device__ __forceinline__ Offsets operator[](int64_t index) const {
    Offsets offsets{};
#pragma unroll
    for (int i = 0; i < kMaxAxes; ++i) {
      if (i >= count) break;
      if (i == 2) mark_unusual();
      int64_t position = index;  // The slowest axis needs no division.
      if (i + 1 < count) position = fastest_first[i].extent.divmod(index);
      offsets.source += position * fastest_first[i].source_stride;
      offsets.target += position * fastest_first[i].target_stride;
    }
    return offsets;
  }
};

constexpr int kUnitsPerThread = 4;

template <int kUnit>
__global__ void __launch_bounds__(kThreads) gather_kernel(const char* source, char* target, const Axes axes) {
  const int64_t first = int64_t(blockIdx.x) * kThreads * kUnitsPerThread + threadIdx.x;
  Unit<kUnit> units[kUnitsPerThread];
  int64_t targets[kUnitsPerThread];
#pragma unroll
  for (int i = 0; i < kUnitsPerThread; ++i) {
    const Offsets offsets = axes[min(first + i * kThreads, axes.size - 1)];
    units[i] = *reinterpret_cast<const Unit<kUnit>*>(source + offsets.source);
    targets[i] = offsets.target;
  }
#pragma unroll
  for (int i = 0; i < kUnitsPerThread; ++i)
    if (first + i * kThreads < axes.size) *reinterpret_cast<Unit<kUnit>*>(target + targets[i]) = units[i];
}

// Copies rows of `length` bytes from any address to 16-byte boundaries. The last axis counts a row's 16-byte vectors.
__global__ void __launch_bounds__(kThreads)
    realign_kernel(const char* source, char* target, const Axes axes, int64_t length) {
  using Bytes = Vec<DType::kE4m3, 16>;
  const int64_t first = int64_t(blockIdx.x) * kThreads * kUnitsPerThread + threadIdx.x;
  // Five aligned words cover a vector. The end of a row is copied by bytes, since words could overrun.
  constexpr int kSpan = 20;
  uint32_t words[kUnitsPerThread][kSpan / 4];
  Offsets offsets[kUnitsPerThread];
  int left[kUnitsPerThread];
  const auto skew = [&](Offsets at) { return uint32_t(reinterpret_cast<uintptr_t>(source) + at.source) % 4; };
#pragma unroll
  for (int i = 0; i < kUnitsPerThread; ++i) {
    int64_t index = first + i * kThreads;
    offsets[i] = axes[index];
    left[i] = index < axes.size ? min<int64_t>(length - 16 * axes.fastest_first[0].extent.divmod(index), kSpan) : 0;
#pragma unroll
    for (int j = 0; j < kSpan / 4; ++j)
      if (left[i] == kSpan)
        words[i][j] = reinterpret_cast<const uint32_t*>(source + offsets[i].source - skew(offsets[i]))[j];
  }
#pragma unroll
  for (int i = 0; i < kUnitsPerThread; ++i) {
    if (left[i] == kSpan) {
      Bytes vec;
#pragma unroll
      for (int j = 0; j < 4; ++j) vec.words[j] = __funnelshift_r(words[i][j], words[i][j + 1], 8 * skew(offsets[i]));
      vec.store(target, offsets[i].target);
    } else if (left[i]) {
      Bytes::load_partial(source, offsets[i].source, left[i]).store_partial(target, offsets[i].target, left[i]);
    }
  }
}

bool is_realignment(const CopyOp& op) {
  const CopyAxis& row = op.axes.back();
  uint64_t low_bits = reinterpret_cast<uintptr_t>(op.target);
  for (const CopyAxis& axis : op.axes) low_bits |= &axis == &row ? 0 : axis.target_stride;
  return op.unit_bytes < 16 && row.source_stride == op.unit_bytes && row.target_stride == op.unit_bytes &&
         row.extent * op.unit_bytes >= 64 && low_bits % 16 == 0;
}

void realign(CopyOp op, Stream stream) {
  const int64_t length = op.axes.back().extent * op.unit_bytes;
  op.axes.back() = {ceil_div(length, 16), 16, 16};
  const Axes axes(op.axes);
  launch(realign_kernel, {ceil_div(axes.size, kThreads * kUnitsPerThread), kThreads}, stream, op.source, op.target,
         axes, length);
}

// The source has `rows` rows of `columns` contiguous units; the target has them the other way round.
struct Transposition {
  int64_t rows, columns, source_stride, target_stride;
};

constexpr int kTransposeThreads = 128;

// A word is kPack units, so that a warp moves 128 bytes even for narrow dtypes. A tile is 32 x 32 squares of kPack
// words. Each square is transposed in registers, and the tile through smem.
template <int kUnit, int kPack>
__global__ void __launch_bounds__(kTransposeThreads)
    transpose_kernel(const char* source, char* target, const Transposition plane, const FastDivmod across,
                     const FastDivmod down, const Axes batches) {
  using Word = Unit<kUnit * kPack>;
  constexpr int kSide = 32 * kPack, kWarps = kTransposeThreads / 32, kIters = 32 / kWarps;
  __shared__ Word tile[kPack][32][33];
  int32_t batch = blockIdx.x;
  const int64_t column = int64_t(across.divmod(batch)) * kSide, row = int64_t(down.divmod(batch)) * kSide;
  const Offsets offsets = batches[batch];
  const int rows = min<int64_t>(plane.rows - row, kSide) / kPack,
            columns = min<int64_t>(plane.columns - column, kSide) / kPack;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  source += offsets.source + row * plane.source_stride + (column + lane * kPack) * kUnit;
  target += offsets.target + column * plane.target_stride + (row + lane * kPack) * kUnit;

  Word words[kIters][kPack] = {};
#pragma unroll
  for (int iter = 0, y = warp; iter < kIters; ++iter, y += kWarps)
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      if (y < rows && lane < columns)
        words[iter][i] = *reinterpret_cast<const Word*>(source + (y * kPack + i) * plane.source_stride);
#pragma unroll
  for (int iter = 0, y = warp; iter < kIters; ++iter, y += kWarps) {
    transpose_words(words[iter]);
#pragma unroll
    for (int i = 0; i < kPack; ++i) tile[i][lane][y] = words[iter][i];
  }
  __syncthreads();
#pragma unroll
  for (int iter = 0, x = warp; iter < kIters; ++iter, x += kWarps)
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      if (x < columns && lane < rows)
        *reinterpret_cast<Word*>(target + (x * kPack + i) * plane.target_stride) = tile[i][x][lane];
}

template <int kUnit>
void copy_units(const CopyOp& op, Stream stream) {
  constexpr int kMinExtent = 8;  // Below this most of a tile would be idle.
  const int transposed = op.transposed_axis();
  if (transposed < 0 || min(op.axes[transposed].extent, op.axes.back().extent) < kMinExtent) {
    const Axes axes(op.axes);
    return launch(gather_kernel<kUnit>, {ceil_div(axes.size, kThreads * kUnitsPerThread), kThreads}, stream, op.source,
                  op.target, axes);
  }

  std::vector<CopyAxis> others = op.axes;
  const Transposition plane{others.back().extent, others[transposed].extent, others.back().source_stride,
                            others[transposed].target_stride};
  others.pop_back();
  others.erase(others.begin() + transposed);
  uint64_t low_bits = reinterpret_cast<uintptr_t>(op.source) | reinterpret_cast<uintptr_t>(op.target) |
                      plane.source_stride | plane.target_stride | plane.rows * kUnit | plane.columns * kUnit;
  for (const CopyAxis& axis : others) low_bits |= axis.source_stride | axis.target_stride;

  constexpr int kPack = max(4 / kUnit, 1);
  const bool packs = low_bits % 4 == 0;
  const int64_t side = packs ? 32 * kPack : 32, across = ceil_div(plane.columns, side),
                down = ceil_div(plane.rows, side);
  const Axes batches(others);
  launch(packs ? transpose_kernel<kUnit, kPack> : transpose_kernel<kUnit, 1>,
         {batches.size * down * across, kTransposeThreads}, stream, op.source, op.target, plane, across, down, batches);
}

}  // namespace

void copy(const CopyOp& op, Stream stream) {
  if (op.axes.size() > kMaxAxes) {
    CopyOp slice = op;
    slice.axes.erase(slice.axes.begin());
    for (int64_t i = 0; i < op.axes[0].extent; ++i) {
      slice.source = op.source + i * op.axes[0].source_stride;
      slice.target = op.target + i * op.axes[0].target_stride;
      copy(slice, stream);
    }
    return;
  }
  if (is_realignment(op)) return realign(op, stream);
  op.visit_unit([&]<int kUnit>() { copy_units<kUnit>(op, stream); });
}

}  // namespace mixprec::cuda
