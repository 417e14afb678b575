#include "cuda/common/fast_divmod.cuh"
#include "cuda/rowwise/gradient_sums.cuh"

namespace mixprec::cuda {
namespace {

// A block has kAcross channels. Its threads go kDown at a time through a share of each one's pairs.
constexpr int kAcross = 8, kDown = 32, kShare = 32 * kDown;

int64_t shares_of(const GradientSums& shape) { return ceil_div(shape.outer * shape.inner, kShare); }

// Writes spare[share][channel] if there is a `spare`, else the gradients.
__global__ void __launch_bounds__(kAcross* kDown)
    gradient_sums_kernel(const float2* sums, const GradientSums shape, int64_t share_length, const FastDivmod by_inner,
                         const FastDivmod by_tiles, float2* spare, float* dweight, float* dbias) {
  __shared__ float2 partial[kDown][kAcross];
  const int across = threadIdx.x % kAcross, down = threadIdx.x / kAcross;
  int64_t share = blockIdx.x;
  const int64_t channel = by_tiles.divmod(share) * kAcross + across;
  const int64_t end = channel < shape.channels ? min((share + 1) * share_length, shape.outer * shape.inner) : 0;
  float2 total{};
#pragma unroll 4
  for (int64_t i = share * share_length + down; i < end; i += kDown) {
    int64_t outer = i;
    const int64_t inner = by_inner.divmod(outer);
    const float2 pair = sums[(outer * shape.channels + channel) * shape.inner + inner];
    total.x += pair.x, total.y += pair.y;
  }
  partial[down][across] = total;
  __syncthreads();
  if (down != 0 || channel >= shape.channels) return;
  for (int i = 1; i < kDown; ++i) total.x += partial[i][across].x, total.y += partial[i][across].y;
  if (spare) spare[share * shape.channels + channel] = total;
  if (dweight) dweight[channel] = total.x;
  if (dbias) dbias[channel] = total.y;
}

}  // namespace

int64_t GradientSums::spare_count() const { return shares_of(*this) > 1 ? shares_of(*this) * channels : 0; }

void GradientSums::add_up(const float2* sums, float2* spare, float* dweight, float* dbias, Stream stream) const {
  const int64_t shares = shares_of(*this), tiles = ceil_div(channels, kAcross);
  GradientSums last = *this;
  if (shares > 1) {
    launch(gradient_sums_kernel, {shares * tiles, kAcross * kDown}, stream, sums, *this, kShare, inner, tiles, spare,
           nullptr, nullptr);
    sums = spare, last = {shares, channels, 1};
  }
  launch(gradient_sums_kernel, {tiles, kAcross * kDown}, stream, sums, last, last.outer * last.inner, last.inner, tiles,
         nullptr, dweight, dbias);
}

}  // namespace mixprec::cuda
