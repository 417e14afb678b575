// A histogram of magnitudes by binade.
//
// Each persistent CTA counts into 32-bit bins in smem, and adds them to the result with atomics at the end. All counts
// are integers, so the order does not matter.
#include "cuda/cuda.hpp"
#include "cuda/stats/counting.cuh"
#include "numerics/stats.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kVecs = 4;

template <class Word>
__device__ __forceinline__ void raise_to_warp_max(int64_t& largest, Word bits) {
  for (int distance = 16; distance > 0; distance /= 2) bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
  if (threadIdx.x % 32 == 0) atomicMax(reinterpret_cast<long long*>(&largest), bits);
}

// One table is enough for the CTA. Lanes that increment the same word do so in a single step, and ten neighbouring
// binades lie in different banks.
template <DType kSource, int kCount>
__global__ void __launch_bounds__(kCountingThreads, kCountingCtasPerSm)
    exponent_histogram_kernel(const ExponentHistogramOp op, bool aligned) {
  using Tile = FlatTile<kCountingThreads, kVecs, kCount>;
  using Real = typename Vec<kSource, kCount>::Real;
  __shared__ uint32_t bins[kHistogramBins<Real>];
  for (int bin = threadIdx.x; bin < kHistogramBins<Real>; bin += kCountingThreads) bins[bin] = 0;
  __syncthreads();

  HistogramSummary<Real> summary{};
  for (int64_t index = blockIdx.x; index * Tile::kElements < op.count; index += gridDim.x) {
    const Tile tile(index, op.count);
    Vec<kSource, kCount> vecs[kVecs];
    load_vecs(vecs, op.source.data, aligned && tile.whole_vecs, tile);
#pragma unroll
    for (const auto& vec : vecs) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) atomicAdd(&bins[summary.add(vec[i], op.limits)], 1);
    }
  }

  ExponentHistogram& histogram = *op.histogram;
  for (int i = 0; i < HistogramLimits::kThresholds; ++i) add_warp_count(histogram.reaching[i], summary.reaching[i]);
  raise_to_warp_max(histogram.largest, summary.largest);
  raise_to_warp_max(histogram.least_negated, summary.least_negated);
  __syncthreads();
  for (int bin = threadIdx.x; bin < kHistogramBins<Real>; bin += kCountingThreads)
    add_count(histogram.bins()[bin], bins[bin]);
}

}  // namespace

void exponent_histogram(const ExponentHistogramOp& op, Stream stream) {
  StoredTypes::visit(op.source.type, [&]<DType kSource>() {
    constexpr int kCount = vec_elements(kSource, kSource);
    launch(exponent_histogram_kernel<kSource, kCount>,
           counting_shape(op.count, kCountingThreads * kVecs * kCount, stream), stream, op,
           is_aligned(op.source.data, kCount * size_of(kSource)));
  });
}

}  // namespace mixprec::cuda
