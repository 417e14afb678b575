// Each row of the panel is filled one filter row at a time, by the longest runs that are contiguous in the input.
#include "cpu/runtime/unfold.hpp"

#include <cstring>

#include "cpu/runtime/thread_pool.hpp"

namespace mixprec::cpu {
namespace {

// A call of memcpy would take most of the time for a stem's short runs, so two moves that may overlap copy those.
MIXPREC_INLINE void copy_run(char* to, const char* from, int64_t bytes) {
  const auto copies_ends = [&]<int kBytes>() MIXPREC_INLINE_LAMBDA {
    if (bytes < kBytes || bytes > 2 * kBytes) return false;
    std::memcpy(to, from, kBytes);
    std::memcpy(to + bytes - kBytes, from + bytes - kBytes, kBytes);
    return true;
  };
  if (!copies_ends.template operator()<32>() && !copies_ends.template operator()<16>()) std::memcpy(to, from, bytes);
}

template <int kItemBytes>
void copy_taps(const Windows& windows, const char* image_row, int output, char* to) {
  constexpr int kFewChannels = 4;  // A loop copies so few sooner than a call does.
  const int64_t tap_bytes = int64_t(windows.channels) * kItemBytes;
  for (int tap = 0; tap < windows.x.taps; ++tap, to += tap_bytes) {
    const int column = windows.x.position(output, tap);
    if (!windows.x.contains(column)) {
      std::memset(to, 0, tap_bytes);
      continue;
    }
    const char* const from = image_row + column * windows.strides.column;
    if (windows.channel_stride == kItemBytes && windows.channels > kFewChannels)
      copy_run(to, from, tap_bytes);
    else
      for (int64_t i = 0; i < windows.channels; ++i)
        std::memcpy(to + i * kItemBytes, from + i * windows.channel_stride, kItemBytes);
  }
}

template <int kItemBytes>
void unfold_rows(const UnfoldOp& op, int64_t begin, int64_t end) {
  const Windows windows = op.windows;
  const WindowAxis y = windows.y, x = windows.x;
  const int64_t tap_bytes = int64_t(windows.channels) * kItemBytes, filter_row_bytes = x.taps * tap_bytes;
  const int64_t spare_bytes = op.row_bytes - y.taps * filter_row_bytes;
  const bool taps_adjoin = windows.channel_stride == kItemBytes && x.dilation * windows.strides.column == tap_bytes;
  for (int64_t row = begin; row < end; ++row) {
    const unsigned pixel = op.first_row + row, line = pixel / x.outputs;
    const int image = line / y.outputs, out_y = line % y.outputs, out_x = pixel % x.outputs;
    const int left = x.position(out_x, 0);
    const bool is_one_run = taps_adjoin && x.contains(left) && x.contains(x.position(out_x, x.taps - 1));
    for (int group = 0; group < windows.groups; ++group) {
      const char* const first = windows.first_channel(group);
      char* to = op.panel + (group * op.rows + row) * op.row_bytes;
      for (int tap = 0; tap < y.taps; ++tap, to += filter_row_bytes) {
        const int in_y = y.position(out_y, tap);
        if (!y.contains(in_y))
          std::memset(to, 0, filter_row_bytes);
        else if (is_one_run)
          copy_run(to, first + windows.strides.offset(image, in_y, left), filter_row_bytes);
        else
          copy_taps<kItemBytes>(op.windows, first + windows.strides.offset(image, in_y, 0), out_x, to);
      }
      if (spare_bytes) std::memset(to, 0, spare_bytes);
    }
  }
}

}  // namespace

void unfold(const UnfoldOp& op) {
  const int bytes = op.windows.item_bytes;
  const auto rows = bytes == 2 ? unfold_rows<2> : bytes == 4 ? unfold_rows<4> : unfold_rows<8>;
  parallel_for(op.rows, ceil_div(kTaskElements, op.windows.groups * op.windows.columns()),
               [&](int64_t begin, int64_t end) { rows(op, begin, end); });
}

}  // namespace mixprec::cpu
