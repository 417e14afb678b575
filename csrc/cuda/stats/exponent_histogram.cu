#include "cuda/cuda.hpp"
#include "cuda/stats/counting.cuh"
#include "numerics/stats.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kChunks = 4;

template <class Word>
__device__ __forceinline__ void raise_to_warp_max(int64_t& largest, Word bits) {
  for (int distance = 16; distance > 0; distance /= 2) bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
  if (threadIdx.x % 32 == 0) atomicMax(reinterpret_cast<long long*>(&largest), bits);
}

// One table serves the block: lanes that add one to the same word do so in a single step, and ten neighbouring
// binades lie in different banks.
template <DType kSource, int kCount>
__global__ void __launch_bounds__(kCountingThreads, kCountingBlocksPerSm)
    census_kernel(const ExponentHistogramOp op, bool aligned) {
  using Tile = FlatTile<kCountingThreads, kChunks, kCount>;
  using Real = typename Vec<kSource, kCount>::Real;
  __shared__ uint32_t bins[kHistogramBins<Real>];
  for (int bin = threadIdx.x; bin < kHistogramBins<Real>; bin += kCountingThreads) bins[bin] = 0;
  __syncthreads();

  Tally<Real> tally{};
  for (int64_t index = blockIdx.x; index * Tile::kElements < op.count; index += gridDim.x) {
    const Tile tile(index, op.count);
    Vec<kSource, kCount> chunks[kChunks];
    load_vecs(chunks, op.source.data, aligned && tile.whole_chunks, tile);
#pragma unroll
    for (const auto& chunk : chunks) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) atomicAdd(&bins[tally.add(chunk[i], op.limits)], 1);
    }
  }

  ExponentHistogram& census = *op.histogram;
  for (int i = 0; i < HistogramLimits::kThresholds; ++i) add_warp_count(census.reaching[i], tally.reaching[i]);
  raise_to_warp_max(census.largest, tally.largest);
  raise_to_warp_max(census.least_negated, tally.least_negated);
  __syncthreads();
  for (int bin = threadIdx.x; bin < kHistogramBins<Real>; bin += kCountingThreads)
    add_count(census.bins()[bin], bins[bin]);
}

}  // namespace

void exponent_histogram(const ExponentHistogramOp& op, Stream stream) {
  StoredTypes::visit(op.source.type, [&]<DType kSource>() {
    constexpr int kCount = vec_elements(kSource, kSource);
    launch(census_kernel<kSource, kCount>, counting_shape(op.count, kCountingThreads * kChunks * kCount, stream),
           stream, op, is_aligned(op.source.data, kCount * size_of(kSource)));
  });
}

}  // namespace mixprec::cuda
