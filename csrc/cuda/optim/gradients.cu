// The passes over gradients that come before an optimiser step, and the loss scaler's updates.
//
// unscale_check_norm takes two kernels. In the first, each CTA unscales one tile and stores its sum of squares. In the
// second, one CTA adds up the tiles and writes the GradStats. Both follow the order of additions that
// numerics/gradients.hpp defines and use no floating-point atomics, so the norm has the CPU's bits.
#include <vector>

#include "cuda/common/warp_reduce.cuh"
#include "cuda/cuda.hpp"
#include "cuda/optim/multi_tensor_apply.cuh"
#include "ops/params/dtype_checks.hpp"

namespace mixprec::cuda {
namespace {

// Returns the pairwise sum of one value from each thread of the CTA. Only thread 0's result is valid.
template <int kThreads>
__device__ __forceinline__ double pairwise_total(double value) {
  constexpr int kWarps = kThreads / 32;
  __shared__ double warp_totals[kWarps];
#pragma unroll
  for (int half = 1; half < 32; half *= 2) value += __shfl_xor_sync(kAllLanes, value, half);
  if (threadIdx.x % 32 == 0) warp_totals[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x >= 32) return 0;
  value = warp_totals[threadIdx.x % kWarps];
#pragma unroll
  for (int half = 1; half < kWarps; half *= 2) value += __shfl_xor_sync(kAllLanes, value, half);
  return value;
}

// Unscales this thread's elements of the tile, and returns the pairwise sum of its lanes' squares.
template <int kCount>
__device__ __forceinline__ double unscale_and_sum_squares(const TensorTile<TensorEntry>& tile, float unscale,
                                                          bool vectorised) {
  constexpr int kVecs = kTileElements / kMultiTensorThreads / kCount;
  static_assert(kMultiTensorThreads * 16 == kNormLaneBytes);
  const TensorEntry& tensor = tile.tensor;
  const DType type = kCount == 4 ? DType::kFp32 : tensor.gradient_type;
  DynamicVec<kCount> vecs[kVecs];
#pragma unroll
  for (int c = 0; c < kVecs; ++c) vecs[c].load(tensor.gradient, type, vectorised, tile.range<kCount>(c));

  double lanes[kCount] = {};
#pragma unroll
  for (int c = 0; c < kVecs; ++c) {
    float values[kCount];
    vecs[c].decode(type, values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] *= unscale;
      lanes[i] = __fma_rn(values[i], values[i], lanes[i]);  // The square is exact.
    }
    if (!tensor.target) continue;
#pragma unroll
    for (int first = 0; first < kCount; first += 4) {
      const float four[] = {values[first], values[first + 1], values[first + 2], values[first + 3]};
      const VecRange range = tile.range<kCount>(c);
      store_vec(convert<DType::kFp32, true>(four, {}), tensor.target, vectorised,
                {range.first + first, range.count - first});
    }
  }
#pragma unroll
  for (int half = 1; half < kCount; half *= 2)
#pragma unroll
    for (int i = 0; i < kCount; i += 2 * half) lanes[i] += lanes[i + half];
  return lanes[0];
}

__global__ void __launch_bounds__(kMultiTensorThreads, 4)
    unscale_check_norm_kernel(const __grid_constant__ TensorListMetadata<TensorEntry> metadata,
                              const __grid_constant__ UnscaleCheckNormOp op) {
  pdl_wait();
  const TensorTile tile(metadata, false);
  const float unscale = op.unscale();
  double squares;
  with_vec_length(
      [&]<int kCount>() {
        tile.with_alignment<kCount>(
            [&](auto vectorised) { squares = unscale_and_sum_squares<kCount>(tile, unscale, vectorised); },
            tile.tensor.gradient, tile.tensor.target);
      },
      tile.tensor.gradient_type);
  squares = pairwise_total<kMultiTensorThreads>(squares);
  if (threadIdx.x == 0) op.put_tile(tile.number, metadata.first + tile.index, squares);
}

__global__ void __launch_bounds__(kNormLanes)
    finalize_grad_stats_kernel(const __grid_constant__ UnscaleCheckNormOp op, int64_t tiles) {
  constexpr int kInFlight = 8;
  pdl_wait();
  for (int i = threadIdx.x; i < op.list.count; i += kNormLanes) op.stats->flags()[i] = 0;
  __syncthreads();
  double lane = 0;
  for (int64_t first = threadIdx.x; first < tiles; first += kInFlight * kNormLanes) {
    double entries[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      entries[i] = first + i * kNormLanes < tiles ? op.tile_squares[first + i * kNormLanes] : 0;
#pragma unroll
    for (const double entry : entries) op.take_tile(entry, lane);
  }
  lane = pairwise_total<kNormLanes>(lane);  // Its barrier also makes the flags visible to thread 0.
  if (threadIdx.x == 0) op.finalize(lane);
}

// A tensor whose sums are not rounded to nearest.
struct RoundedEntry : TensorEntry {
  PhiloxState philox;
};

template <int kCount, class Entry>
__device__ __forceinline__ void scale_vecs(const TensorTile<Entry>& tile, float factor, bool adds, Rounding rounding,
                                           bool vectorised) {
  constexpr int kVecs = 4;
  constexpr bool kNearest = std::is_same_v<Entry, TensorEntry>;
  const Entry& tensor = tile.tensor;
#pragma unroll 1
  for (int first = 0; first < kTileElements / kMultiTensorThreads / kCount; first += kVecs) {
    const auto range = [&](int c) { return tile.template range<kCount>(first + c); };
    DynamicVec<kCount> vecs[kVecs], totals[kVecs];
#pragma unroll
    for (int c = 0; c < kVecs; ++c) {
      vecs[c].load(tensor.gradient, tensor.gradient_type, vectorised, range(c));
      if (adds) totals[c].load(tensor.target, tensor.target_type, vectorised, range(c));
    }
#pragma unroll
    for (int c = 0; c < kVecs; ++c) {
      float values[kCount], sums[kCount];
      vecs[c].decode(tensor.gradient_type, values);
      totals[c].decode(tensor.target_type, sums);
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = adds ? values[i] * factor + sums[i] : values[i] * factor;
      VecRandomBits<kCount> rand_bits{};
      if constexpr (!kNearest) rand_bits = RandomBitsSource(rounding, tensor.philox).at<kCount>(range(c).first, true);
      vecs[c].template encode<kNearest>(tensor.target_type, values, rand_bits, rounding);
      vecs[c].store(tensor.target, tensor.target_type, vectorised, range(c));
    }
  }
}

template <class Entry>
__global__ void __launch_bounds__(kMultiTensorThreads, std::is_same_v<Entry, TensorEntry> ? 4 : 3)
    multi_tensor_scale_kernel(const __grid_constant__ TensorListMetadata<Entry> metadata, const GradStats* stats,
                              float weight, Rounding rounding) {
  pdl_wait();
  const float factor = stats ? stats->clip : weight;
  if (stats && factor == 1) return;
  const TensorTile tile(metadata, stats != nullptr);
  const bool adds = !std::is_same_v<Entry, TensorEntry> || !stats;
  with_vec_length(
      [&]<int kCount>() {
        tile.template with_alignment<kCount>(
            [&](auto vectorised) { scale_vecs<kCount>(tile, factor, adds, rounding, vectorised); },
            tile.tensor.gradient, tile.tensor.target);
      },
      tile.tensor.gradient_type, tile.tensor.target_type);
}

template <class Entry>
void launch_scale(const MultiTensorScaleOp& op, const TensorList<Entry>& list, Stream stream) {
  multi_tensor_apply(list, [&](const auto& metadata) {
    if (metadata.tiles())
      launch_pdl(multi_tensor_scale_kernel<Entry>, {metadata.tiles(), kMultiTensorThreads}, stream, metadata, op.stats,
                 op.weight, op.rounding);
  });
}

__global__ void update_scale_kernel(const UpdateScaleOp op) { op.run(); }

__global__ void __launch_bounds__(kMultiTensorThreads) scale_loss_kernel(const ScaleLossOp op) {
  const int64_t i = int64_t(blockIdx.x) * kMultiTensorThreads + threadIdx.x;
  if (i < op.count && !op.run(i)) atomicOr(&op.state->loss_not_finite, 1);
}

}  // namespace

void unscale_check_norm(const UnscaleCheckNormOp& op, Stream stream) {
  check_dtypes(op);
  multi_tensor_apply(op.list, [&](const auto& metadata) {
    if (metadata.tiles())
      launch_pdl(unscale_check_norm_kernel, {metadata.tiles(), kMultiTensorThreads}, stream, metadata, op);
  });
  launch_pdl(finalize_grad_stats_kernel, {1, kNormLanes}, stream, op, op.list.tiles());
}

void multi_tensor_scale(const MultiTensorScaleOp& op, Stream stream) {
  check_dtypes(op);
  if (op.rounding == Rounding::kNearest) return launch_scale(op, op.list, stream);
  std::vector<RoundedEntry> entries;
  for (int i = 0; i < op.list.count; ++i) entries.push_back({op.list.tensors[i], op.philox[i]});
  launch_scale(op, TensorList<RoundedEntry>{entries.data(), op.list.count}, stream);
}

void update_scale(const UpdateScaleOp& op, Stream stream) { launch(update_scale_kernel, {1, 1}, stream, op); }

void scale_loss(const ScaleLossOp& op, Stream stream) {
  if (op.count) launch(scale_loss_kernel, {ceil_div(op.count, kMultiTensorThreads), kMultiTensorThreads}, stream, op);
}

}  // namespace mixprec::cuda
