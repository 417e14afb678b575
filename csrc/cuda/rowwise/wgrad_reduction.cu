// Reduces the row kernel's partial sums to dweight and dbias, in a fixed order and with no atomics.
//
// If a channel has many partial sums, a first launch reduces them in splits, and a second reduces the splits.
#include "cuda/common/fast_divmod.cuh"
#include "cuda/rowwise/wgrad_reduction.cuh"

namespace mixprec::cuda {
namespace {

// A CTA takes kAcross channels, and kDown threads stride over one split of each channel's partial sums.
constexpr int kAcross = 8, kDown = 32, kSplitLength = 32 * kDown;

int64_t splits_of(const WgradPartials& shape) { return ceil_div(shape.outer * shape.inner, kSplitLength); }

// Writes split_sums[split][channel] in the first of two launches, and otherwise the gradients.
__global__ void __launch_bounds__(kAcross* kDown)
    reduce_wgrad_kernel(const float2* sums, const WgradPartials shape, int64_t split_length, const FastDivmod by_inner,
                        const FastDivmod by_tiles, float2* split_sums, float* dweight, float* dbias) {
  __shared__ float2 partial[kDown][kAcross];
  const int across = threadIdx.x % kAcross, down = threadIdx.x / kAcross;
  int64_t split = blockIdx.x;
  const int64_t channel = by_tiles.divmod(split) * kAcross + across;
  const int64_t end = channel < shape.channels ? min((split + 1) * split_length, shape.outer * shape.inner) : 0;
  float2 total{};
#pragma unroll 4
  for (int64_t i = split * split_length + down; i < end; i += kDown) {
    int64_t outer = i;
    const int64_t inner = by_inner.divmod(outer);
    const float2 pair = sums[(outer * shape.channels + channel) * shape.inner + inner];
    total.x += pair.x, total.y += pair.y;
  }
  partial[down][across] = total;
  __syncthreads();
  if (down != 0 || channel >= shape.channels) return;
  for (int i = 1; i < kDown; ++i) total.x += partial[i][across].x, total.y += partial[i][across].y;
  if (split_sums) split_sums[split * shape.channels + channel] = total;
  if (dweight) dweight[channel] = total.x;
  if (dbias) dbias[channel] = total.y;
}

}  // namespace

int64_t WgradPartials::split_sum_count() const { return splits_of(*this) > 1 ? splits_of(*this) * channels : 0; }

void WgradPartials::reduce(const float2* sums, float2* split_sums, float* dweight, float* dbias, Stream stream) const {
  const int64_t splits = splits_of(*this), tiles = ceil_div(channels, kAcross);
  WgradPartials last = *this;
  if (splits > 1) {
    launch(reduce_wgrad_kernel, {splits * tiles, kAcross * kDown}, stream, sums, *this, kSplitLength, inner, tiles,
           split_sums, nullptr, nullptr);
    sums = split_sums, last = {splits, channels, 1};
  }
  launch(reduce_wgrad_kernel, {tiles, kAcross * kDown}, stream, sums, last, last.outer * last.inner, last.inner, tiles,
         nullptr, dweight, dbias);
}

}  // namespace mixprec::cuda
