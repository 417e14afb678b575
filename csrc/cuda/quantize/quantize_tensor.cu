// One scale for the array, in one cooperative launch: measure, cross a grid barrier, cast.
//
// Each block keeps its first tiles in shared memory (25 MB in all on an H100), so an array that
// fits there is read once. The rest is read again newest first, to find as much as possible in L2.
// A history that holds an amax skips the first pass and the barrier.
#include <cooperative_groups.h>

#include "cuda/quantize/quantize.cuh"
#include "cuda/runtime/context.hpp"
#include "numerics/amax_history.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 512, kChunks = 4, kBlocksPerSm = 2;
constexpr int kTileBytes = kThreads * kChunks * 16;
constexpr int kMostBlocks = kQuantizeWorkspaceBytes / sizeof(int32_t);

template <DType kSource, bool kNearest>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    quantize_tensor_kernel(const QuantizeOp op, int64_t tiles, int kept_tiles, bool aligned) {
  using Writer = CodeWriter<kSource, kNearest, true>;
  using Tile = FlatTile<kThreads, kChunks, Writer::kCount>;
  extern __shared__ uint4 kept[];  // A thread reads back only what it wrote.
  __shared__ int32_t scratch[32];
  const auto slot = [&](int turn, int c) -> uint4& { return kept[(turn * kChunks + c) * kThreads + threadIdx.x]; };
  SourceChunk<kSource> chunks[kChunks];

  RunningAmax<kSource> largest;
  const int turns = (unsigned(tiles) - blockIdx.x + gridDim.x - 1) / gridDim.x;
  const auto tile_of = [&](int turn) { return Tile(blockIdx.x + turn * gridDim.x, op.grid.count()); };
  const auto load = [&](int turn) {
    const Tile tile = tile_of(turn);
    if (aligned && tile.is_whole) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) chunks[c] = SourceChunk<kSource>::load(op.source.data, tile(c).first);
    } else {
      mark_unusual();
      load_vecs(chunks, op.source.data, aligned && tile.whole_chunks, tile);
    }
  };
  int32_t bits = remembered_amax(op.history);
  if (bits) {
    kept_tiles = 0;
    load(turns - 1);
  } else {
    for (int turn = 0; turn < turns; ++turn) {
      load(turn);
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        largest.add(chunks[c]);
        if (turn < kept_tiles) slot(turn, c) = bit_cast<uint4>(chunks[c]);
      }
    }
    int32_t* block_amax = reinterpret_cast<int32_t*>(op.workspace);
    bits = group_max(largest.bits(), kThreads, scratch);
    if (threadIdx.x == 0) block_amax[blockIdx.x] = bits;
    cooperative_groups::this_grid().sync();
    for (int i = threadIdx.x; i < gridDim.x; i += kThreads) bits = max(bits, __ldcg(block_amax + i));
    bits = group_max(bits, kThreads, scratch);
  }
  const float multiplier = multiplier_for<float>(bits, op.scale_rule);
  if (blockIdx.x == 0 && threadIdx.x == 0) *op.grid.scales = scale_for(multiplier);

  // The next tile loads while this one is cast, or too few bytes would be in flight.
  const Writer aligned_writer(op, true);
  for (int turn = turns - 1; turn >= 0; --turn) {
    SourceChunk<kSource> held[kChunks];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) largest.add(held[c] = chunks[c]);
    if (turn > kept_tiles) {
      load(turn - 1);
    } else if (turn > 0) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) chunks[c] = bit_cast<SourceChunk<kSource>>(slot(turn - 1, c));
    }
    const Tile tile = tile_of(turn);
    aligned_writer.aligned_if(aligned && tile.whole_chunks).specialised(tile.is_whole, [&](const Writer& writer) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) writer.write(held[c], tile(c), [&](int) { return multiplier; });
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
  // Its barrier parts the reads above from the writes below.
  const int32_t staying = group_max(history->largest_staying(threadIdx.x, kThreads), kThreads, scratch);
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
  constexpr int kOverheadBytes = 2048;  // The driver's share of a block's memory, and `scratch`.
  int room = (device.shared_bytes_per_sm / kBlocksPerSm - kOverheadBytes) / kTileBytes;
  const int64_t tiles = ceil_div(op.grid.count() * size_of(op.source.type), kTileBytes);

  const auto kernel = quantize_tensor_kernel<kSource, kNearest>;
  const Context context = context_of(stream);
  thread_local PerContext resident_blocks;
  int resident = resident_blocks.get(context, [&] {  // nvcc 13.0 crashes if this is const.
    allow_smem_bytes(kernel, room * kTileBytes);
    int per_sm;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, kernel, kThreads, room * kTileBytes), "sizing a grid");
    return min(per_sm * context.sms, kMostBlocks);
  });
  const int64_t blocks = min<int64_t>(tiles, resident);
  const int kept_tiles = min<int64_t>(room, ceil_div(tiles, blocks) - 1);  // The last stays in registers.
  cudaLaunchAttribute cooperative{cudaLaunchAttributeCooperative};
  cooperative.val.cooperative = 1;
  launch(kernel, {blocks, kThreads, kept_tiles * kTileBytes, &cooperative, 1}, stream, op, tiles, kept_tiles,
         starts_aligned(op));
}

}  // namespace

void quantize_tensor(const QuantizeOp& op, Stream stream) {
  visit_quantize(op, [&]<DType kSource, bool kNearest>() { launch_tensor<kSource, kNearest>(op, stream); });
}

void close_step(const CloseStepOp& op, Stream stream) { launch(close_step_kernel, {1, kThreads}, stream, op.history); }

}  // namespace mixprec::cuda
