// Turns a row of the unfolded input into a pixel, and a column into a tap, with no division.
#pragma once

#include "cuda/common/fast_divmod.cuh"
#include "ops/params/conv.hpp"

namespace mixprec::cuda::conv {

// A place in the input, or the way from a window's first tap to another.
struct Place {
  int y, x;
  int64_t offset;  // In bytes.
};

class WindowIndex {
 public:
  explicit WindowIndex(const Windows& windows)
      : windows_(windows),
        width_(windows.x.outputs),
        height_(windows.y.outputs),
        channels_(windows.channels),
        filter_width_(windows.x.taps) {}

  __device__ __forceinline__ const Windows& windows() const { return windows_; }

  // The first tap of a row's window.
  __device__ __forceinline__ Place corner(int row) const {
    const int x = windows_.x.position(width_.divmod(row), 0), y = windows_.y.position(height_.divmod(row), 0);
    return {y, x, windows_.strides.offset(row, y, x)};
  }

  __device__ __forceinline__ Place tap(int column) const {
    const int channel = channels_.divmod(column);
    const int x = filter_width_.divmod(column) * windows_.x.dilation, y = column * windows_.y.dilation;
    return {y, x, windows_.strides.offset(0, y, x) + channel * windows_.channel_stride};
  }

  // Whether a window's tap lies in the image, and not in its padding.
  __device__ __forceinline__ bool is_inside(const Place& corner, const Place& tap) const {
    return windows_.y.contains(corner.y + tap.y) & windows_.x.contains(corner.x + tap.x);
  }

 private:
  Windows windows_;
  FastDivmod width_, height_, channels_, filter_width_;
};

}  // namespace mixprec::cuda::conv
