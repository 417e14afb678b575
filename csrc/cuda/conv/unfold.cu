// im2col, for the convolutions that run in panels and for padding an image's channels. Each thread writes 16 bytes of
// the panel, which it reads in units as wide as the input allows.
#include "cuda/common/vec.cuh"
#include "cuda/conv/conv.hpp"
#include "cuda/conv/window_index.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda::conv {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  WindowIndex index;
  FastDivmod row_vecs, rows;
  int first_row, columns;
  int64_t vecs;
  char* panel;
};

template <int kUnit>
__global__ void __launch_bounds__(kThreads) unfold_kernel(const __grid_constant__ Arguments arguments) {
  const WindowIndex& index = arguments.index;
  const int64_t vec = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (vec >= arguments.vecs) return;
  int64_t group = vec;
  const int unit_items = kUnit / index.windows().item_bytes;
  int column = arguments.row_vecs.divmod(group) * (16 / kUnit) * unit_items;
  const Place corner = index.corner(arguments.first_row + arguments.rows.divmod(group));
  const char* const window = index.windows().first_channel(group) + corner.offset;

  struct {
    Unit<kUnit> units[16 / kUnit];
  } gathered{};
#pragma unroll
  for (Unit<kUnit>& unit : gathered.units) {
    if (column >= arguments.columns) break;
    if (const Place tap = index.tap(column); index.is_inside(corner, tap))
      unit = *reinterpret_cast<const Unit<kUnit>*>(window + tap.offset);
    column += unit_items;
  }
  reinterpret_cast<Unit<16>*>(arguments.panel)[vec] = bit_cast<Unit<16>>(gathered);
}

}  // namespace

void unfold(const UnfoldOp& op, Stream stream) {
  const Windows& windows = op.windows;
  const auto [image, row, column] = windows.strides;
  const uint64_t low_bits =
      reinterpret_cast<uintptr_t>(windows.data) | image | row | column | int64_t(windows.channels) * windows.item_bytes;
  const bool has_whole_vecs = windows.channel_stride == windows.item_bytes && low_bits % 16 == 0;
  const auto kernel = has_whole_vecs            ? unfold_kernel<16>
                      : windows.item_bytes == 2 ? unfold_kernel<2>
                                                : unfold_kernel<4>;
  const int64_t row_vecs = op.row_bytes / 16, vecs = windows.groups * op.rows * row_vecs;
  launch(kernel, {ceil_div(vecs, kThreads), kThreads}, stream,
         Arguments{WindowIndex(windows), row_vecs, op.rows, int(op.first_row), int(windows.columns()), vecs, op.panel});
}

}  // namespace mixprec::cuda::conv
