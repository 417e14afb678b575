// An implicit GEMM on the mma.sync mainloop, for every GPU. Only the loader of A differs from the dense kernel's: each
// copy of 16 bytes finds its own place in the input, and cp.async writes zeros for a place in the padding.
#include "cuda/conv/conv.hpp"
#include "cuda/conv/window_index.cuh"
#include "cuda/gemm/heuristics.hpp"
#include "cuda/gemm/sm80/epilogue.cuh"
#include "cuda/ptx/gather_copy.cuh"
#include "cuda/runtime/context.hpp"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda::conv {
namespace {

using namespace gemm;
using sm80::Config;

// The chained ones come largest first.
constexpr Config kConfigs[] = {
    sm80::make_config(AccumMode::kChained, 128, 128, 2, 2, 64, 3),
    sm80::make_config(AccumMode::kChained, 128, 64, 2, 2, 64, 4),
    sm80::make_config(AccumMode::kChained, 64, 32, 2, 2, 128, 4),
    sm80::make_config(AccumMode::kTf32x3, 128, 64, 4, 2, 128, 4),
};
constexpr int kSmallest = 2, kForFloat32 = 3;

// Both operands are K-major, or for the gradient of the weight both are MN-major.
struct ConvInstructions {
  Config config;

  constexpr bool has_mainloop_for(Instruction instruction, bool) const {
    return config.has_mainloop_for(instruction, false) && instruction.a_transposed == instruction.b_transposed;
  }
};

struct Arguments {
  MatmulOp op;
  RasterOrder order;
  int instruction;
  WindowIndex index;
};

// It stands in for sm80::Loader, and shares out a stage among the threads in the same way. Each smem row holds one
// pixel. A K-major tile keeps its pixels and moves through the taps. An MN-major tile keeps its taps and moves through
// the pixels.
template <Config kConfig, Instruction kInstruction>
class WindowLoader {
 public:
  __device__ __forceinline__ WindowLoader(const Matrices&, const WorkTile& tile, int first_row, int rows,
                                          const WindowIndex& index)
      : index_(index),
        data_(index.windows().first_channel(tile.batch_coord.index[kGroupAxis])),
        to_(Dense::Layout::offset(Dense::smem_row(), Dense::byte())),
        k_(tile.range.first + (kTransposed ? Dense::smem_row() : Dense::byte() / kElementBytes)),
        k_end_(tile.range.first + tile.range.size) {
    // Rows past the edge repeat rows that exist. Their outputs are never stored.
    if constexpr (kTransposed) {
      kept_[0] = index.tap(min(first_row + Dense::byte() / kElementBytes, rows - 16 / kElementBytes));
    } else {
#pragma unroll
      for (int i = 0; i < kCopies; ++i)
        kept_[i] = index.corner(min(first_row + Dense::smem_row() + i * Dense::kSmemRowStep, rows - 1));
    }
  }

  __device__ __forceinline__ bool has_whole_vecs() const { return true; }

  template <int kSlices>
  __device__ __forceinline__ void copy_if(bool wanted, SmemAddress stage, int slice) const {
#pragma unroll
    for (int i = slice * kCopies / kSlices; i < (slice + 1) * kCopies / kSlices; ++i) {
      const int k = kTransposed ? k_ + i * Dense::kSmemRowStep : k_;
      const Place corner = kTransposed ? index_.corner(k) : kept_[i], tap = kTransposed ? kept_[0] : index_.tap(k);
      ptx::cp_async_16_or_zeros_if(wanted, stage + Dense::Layout::moved(to_, i * Dense::kSmemRowStep, 0),
                                   data_ + corner.offset + tap.offset, k < k_end_ & index_.is_inside(corner, tap));
    }
  }

  __device__ __forceinline__ void copy_padded(SmemAddress stage, int) const { copy_if<1>(true, stage, 0); }
  __device__ __forceinline__ void advance() { k_ += kConfig.tile_k_bytes / kElementBytes; }

 private:
  static constexpr bool kTransposed = kInstruction.a_transposed;
  static constexpr int kElementBytes = size_of(kInstruction.a);
  using Dense = sm80::Loader<kConfig, kConfig.tile_m, kElementBytes, kTransposed>;
  static constexpr int kCopies = Dense::kCopies;

  const WindowIndex& index_;
  const char* data_;
  uint32_t to_;
  int k_, k_end_;  // This thread's first element of K in the next stage, and the end of the tile's range.
  Place kept_[kTransposed ? 1 : kCopies];
};

template <int kIndex>
__global__ void __launch_bounds__(kConfigs[kIndex].threads())
    gather_conv_kernel(const __grid_constant__ Arguments arguments) {
  constexpr Config kConfig = kConfigs[kIndex];
  extern __shared__ __align__(128) char memory[];
  const SmemAddress smem = ptx::smem_address(memory);
  const MatmulOp& op = arguments.op;
  const WorkTile tile = arguments.order.tile(op, 0, op.m, blockIdx.x, 0);

  sm80::WarpTile<kConfig> acc;
  visit_instruction<ConvInstructions{kConfig}, false>(arguments.instruction, [&]<Instruction kInstruction>() {
    sm80::Mainloop<kConfig, kInstruction, WindowLoader<kConfig, kInstruction>>(op, tile, smem, arguments.index)
        .run(acc);
  });
  __syncthreads();
  sm80::store(op, tile, acc, smem);
}

// Launches the largest tile that wastes little of its width and gives most SMs work, or else the smallest.
template <int kIndex>
void launch_largest(const ConvOp& conv, const Context& context, Stream stream) {
  constexpr Config kConfig = kConfigs[kIndex];
  static_assert(kConfig.smem_bytes() <= sm80::kMaxSmemBytes);
  const MatmulOp& op = conv.product;
  const RasterOrder order = make_order(op, kConfig.tile_m, kConfig.tile_n, {}, context.sms);
  if constexpr (kIndex < kSmallest) {
    const bool is_too_wide = 3 * round_up(op.n, kConfig.tile_n) > 4 * round_up(op.n, kConfigs[kIndex + 1].tile_n);
    if (is_too_wide || order.cluster_tiles < context.sms * 3 / 4)
      return launch_largest<kIndex + 1>(conv, context, stream);
  }
  thread_local PerContext smem_bytes;
  const int bytes = smem_bytes.get(context, [&] {
    allow_smem_bytes(gather_conv_kernel<kIndex>, kConfig.smem_bytes());
    return kConfig.smem_bytes();
  });
  launch(gather_conv_kernel<kIndex>, {order.cluster_tiles, kConfig.threads(), bytes}, stream,
         Arguments{op, order, instruction_of(op), WindowIndex(conv.windows)});
}

}  // namespace

void multiply_by_gather(const ConvOp& op, Stream stream) {
  const auto launch = op.product.a.values.type == DType::kFp32 ? launch_largest<kForFloat32> : launch_largest<0>;
  launch(op, context_of(stream), stream);
}

}  // namespace mixprec::cuda::conv
