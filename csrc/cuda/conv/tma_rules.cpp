// Which convolutions Hopper's kernel takes.
#include <stdexcept>

#include "cuda/arch.hpp"
#include "cuda/conv/conv.hpp"

namespace mixprec::cuda::conv {

#ifdef MIXPREC_WITH_HOPPER

bool suits_tma(const ConvOp& op, int device) {
  // A box spans at most 256 pixels of an axis, and a patch may be 64 long.
  constexpr int kMostStride = 4;
  // TMA pads each tap to a whole stage. That changes no bit if it only adds MMA steps that are all zeros, and moves no
  // promotion. It is worth the waste if half of the first stage is used.
  constexpr int kStepBytes = 32, kStageBytes = 128, kLeastTapBytes = 64;
  const int tap_multiple = op.product.accumulation == Accumulation::kChained ? kStepBytes : kStageBytes;
  const Windows& windows = op.windows;
  const Matrices& out = op.product.out;
  const int64_t tap_bytes = int64_t(windows.channels) * windows.item_bytes;
  const auto [image, row, column] = op.out_strides;
  const uint64_t out_bits =
      reinterpret_cast<uintptr_t>(out.data) | image | row | column | op.product.n * size_of(out.type);
  // Rows are counted in 32 bits, and patches of 64 by 1 pixels need no more than these.
  const int64_t padded_rows = int64_t(windows.images) * windows.y.outputs * round_up(windows.x.outputs, 64);
  return padded_rows < 1 << 30 && arch_of(device_info(device).capability).has_tma && tap_bytes % tap_multiple == 0 &&
         tap_bytes >= kLeastTapBytes && max(windows.y.stride, windows.x.stride) <= kMostStride &&
         out.has_contiguous_rows() && out_bits % 16 == 0 && (image | row | column) >= 0;
}

#else

bool suits_tma(const ConvOp&, int) { return false; }
void multiply_by_tma(const ConvOp&, Stream) { throw std::logic_error("this build of mixprec has no Hopper kernels"); }

#endif

}  // namespace mixprec::cuda::conv
