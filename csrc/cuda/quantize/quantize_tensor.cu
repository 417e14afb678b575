// Quantises with one scale for the array, in one cooperative launch: find the amax, cross a grid barrier, and cast.
//
// Each persistent CTA keeps its first tiles in smem (25 MB in all on an H100), so an array that fits there is read
// once. The other tiles are read again in reverse order, so that as many as possible are still in L2. With a history
// that holds an amax, the kernel skips the first pass and the barrier.
#include <cooperative_groups.h>

#include "cuda/quantize/quantize.cuh"
#include "cuda/runtime/context.hpp"
#include "numerics/amax_history.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 512, kVecs = 4, kCtasPerSm = 2;
constexpr int kTileBytes = kThreads * kVecs * 16;
constexpr int kMaxCtas = kQuantizeWorkspaceBytes / sizeof(int32_t);

template <DType kSource, bool kNearest>
__global__ void __launch_bounds__(kThreads, kCtasPerSm)
    quantize_tensor_kernel(const QuantizeOp op, int64_t tiles, int smem_tile_count, bool aligned) {
  using Writer = CodeWriter<kSource, kNearest, true>;
  using Tile = FlatTile<kThreads, kVecs, Writer::kCount>;
  extern __shared__ uint4 smem_tiles[];  // A thread reads back only what it wrote.
  __shared__ int32_t scratch[32];
  const auto slot = [&](int iter, int c) -> uint4& { return smem_tiles[(iter * kVecs + c) * kThreads + threadIdx.x]; };
  SourceVec<kSource> vecs[kVecs];

  RunningAmax<kSource> largest;
  const int iters = (unsigned(tiles) - blockIdx.x + gridDim.x - 1) / gridDim.x;
  const auto tile_of = [&](int iter) { return Tile(blockIdx.x + iter * gridDim.x, op.grid.count()); };
  const auto load = [&](int iter) {
    const Tile tile = tile_of(iter);
    if (aligned && tile.is_whole) {
#pragma unroll
      for (int c = 0; c < kVecs; ++c) vecs[c] = SourceVec<kSource>::load(op.source.data, tile(c).first);
    } else {
      mark_unusual();
      load_vecs(vecs, op.source.data, aligned && tile.whole_vecs, tile);
    }
  };
  int32_t bits = remembered_amax(op.history);
  if (bits) {
    smem_tile_count = 0;
    load(iters - 1);
  } else {
    for (int iter = 0; iter < iters; ++iter) {
      load(iter);
#pragma unroll
      for (int c = 0; c < kVecs; ++c) {
        largest.add(vecs[c]);
        if (iter < smem_tile_count) slot(iter, c) = bit_cast<uint4>(vecs[c]);
      }
    }
    int32_t* cta_amax = reinterpret_cast<int32_t*>(op.workspace);
    bits = thread_group_max(largest.bits(), kThreads, scratch);
    if (threadIdx.x == 0) cta_amax[blockIdx.x] = bits;
    cooperative_groups::this_grid().sync();
    for (int i = threadIdx.x; i < gridDim.x; i += kThreads) bits = max(bits, __ldcg(cta_amax + i));
    bits = thread_group_max(bits, kThreads, scratch);
  }
  const float multiplier = multiplier_for<float>(bits, op.scale_rule);
  if (blockIdx.x == 0 && threadIdx.x == 0) *op.grid.scales = scale_for(multiplier);

  // The next tile loads while this one is cast, or too few bytes would be in flight.
  const Writer aligned_writer(op, true);
  for (int iter = iters - 1; iter >= 0; --iter) {
    SourceVec<kSource> regs[kVecs];
#pragma unroll
    for (int c = 0; c < kVecs; ++c) largest.add(regs[c] = vecs[c]);
    if (iter > smem_tile_count) {
      load(iter - 1);
    } else if (iter > 0) {
#pragma unroll
      for (int c = 0; c < kVecs; ++c) vecs[c] = bit_cast<SourceVec<kSource>>(slot(iter - 1, c));
    }
    const Tile tile = tile_of(iter);
    aligned_writer.aligned_if(aligned && tile.whole_vecs).specialised(tile.is_whole, [&](const Writer& writer) {
#pragma unroll
      for (int c = 0; c < kVecs; ++c) writer.write(regs[c], tile(c), [&](int) { return multiplier; });
    });
  }
  record_amax(op.history, largest.bits(), kThreads);
}

__global__ void __launch_bounds__(kThreads) close_step_kernel(AmaxHistory* history) {
  __shared__ int32_t scratch[32];
  static_assert(HistoryTail::kMaxDepth <= kThreads);
  HistoryTail* tail = HistoryTail::of(history);
  const bool shifts = threadIdx.x < tail->depth, is_stale = tail->is_stale(*history);
  const int32_t shifted = shifts ? tail->shifted(*history, threadIdx.x) : 0;
  // The barrier in this reduction separates the reads above from the writes below.
  const int32_t staying = thread_group_max(history->largest_staying(threadIdx.x, kThreads), kThreads, scratch);
  if (shifts) tail->earlier()[threadIdx.x].largest = shifted;
  if (is_stale) {
    empty_history(history, threadIdx.x, kThreads);
  } else if (threadIdx.x == 0) {
    history->close_step(staying);
  }
}

template <DType kSource, bool kNearest>
void launch_tensor(const QuantizeOp& op, Stream stream) {
  const DeviceInfo& device = device_info(stream.device);
  constexpr int kOverheadBytes = 2048;  // The driver's share of a CTA's smem, and `scratch`.
  int max_smem_tiles = (device.shared_bytes_per_sm / kCtasPerSm - kOverheadBytes) / kTileBytes;
  const int64_t tiles = ceil_div(op.grid.count() * size_of(op.source.type), kTileBytes);

  const auto kernel = quantize_tensor_kernel<kSource, kNearest>;
  const Context context = context_of(stream);
  thread_local PerContext resident_ctas;
  int resident = resident_ctas.get(context, [&] {  // nvcc 13.0 crashes if this is const.
    allow_smem_bytes(kernel, max_smem_tiles * kTileBytes);
    int per_sm;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, kernel, kThreads, max_smem_tiles * kTileBytes),
          "sizing a grid");
    return min(per_sm * context.sms, kMaxCtas);
  });
  const int64_t ctas = min<int64_t>(tiles, resident);
  // The last tile stays in registers.
  const int smem_tile_count = min<int64_t>(max_smem_tiles, ceil_div(tiles, ctas) - 1);
  cudaLaunchAttribute cooperative{cudaLaunchAttributeCooperative};
  cooperative.val.cooperative = 1;
  launch(kernel, {ctas, kThreads, smem_tile_count * kTileBytes, &cooperative, 1}, stream, op, tiles, smem_tile_count,
         starts_aligned(op));
}

}  // namespace

void quantize_tensor(const QuantizeOp& op, Stream stream) {
  visit_quantize(op, [&]<DType kSource, bool kNearest>() { launch_tensor<kSource, kNearest>(op, stream); });
}

void close_step(const CloseStepOp& op, Stream stream) { launch(close_step_kernel, {1, kThreads}, stream, op.history); }

}  // namespace mixprec::cuda
