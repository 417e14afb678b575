// A convolution as a GEMM whose A is the unfolded input, and the index arithmetic that every back end shares.
#pragma once

#include "ops/params/matmul.hpp"

namespace mixprec {

// How a filter slides along the height or the width of an image.
struct WindowAxis {
  int length;  // Of the image. A position outside it holds zero.
  int outputs, taps;
  int stride = 1, dilation = 1;  // The gradient of the input has a negative dilation.
  int origin = 0;                // The position of the first output's first tap.

  MIXPREC_INLINE int position(int output, int tap) const { return origin + output * stride + tap * dilation; }
  MIXPREC_INLINE bool contains(int position) const { return unsigned(position) < unsigned(length); }
  MIXPREC_INLINE bool is_identity() const {
    return taps == 1 && outputs == length && origin == 0 && (stride == 1 || length == 1);
  }
};

// The distances in bytes from one pixel to the next, along each axis of a batch of images.
struct PixelStrides {
  int64_t image, row, column;

  MIXPREC_INLINE int64_t offset(int n, int y, int x) const { return n * image + y * row + x * column; }
};

// The unfolded input: one matrix for each group of channels. It has a row for each pixel of the output, in the order of
// image, row and column. Its columns run by filter row, then filter column, then channel.
struct Windows {
  const char* data;
  int item_bytes;
  int images, groups, channels;  // `channels` counts those of one group.
  WindowAxis y, x;
  PixelStrides strides;
  int64_t channel_stride;

  MIXPREC_INLINE int64_t pixels() const { return int64_t(images) * y.outputs * x.outputs; }
  MIXPREC_INLINE int64_t columns() const { return int64_t(y.taps) * x.taps * channels; }
  MIXPREC_INLINE bool is_pointwise() const { return y.is_identity() && x.is_identity(); }
  MIXPREC_INLINE const char* first_channel(int group) const { return data + group * (channels * channel_stride); }
};

// Copies a run of rows of the unfolded input into a contiguous panel of (groups, rows, row_bytes). Zeros follow each
// row's last column. On a GPU, the panel's rows start on 16 bytes.
struct UnfoldOp {
  Windows windows;
  int64_t first_row, rows;
  char* panel;
  int64_t row_bytes;
};

// An implicit GEMM: `product`, with the windows as its A. Of product.a, only the type and the layout count. The groups
// lie along kGroupAxis. The channels are contiguous, and each group of them starts and ends on 16 bytes.
//
// For the gradient of the weight, A is the windows transposed. K then runs over the pixels, and each split of it has a
// result of its own along kSplitAxis.
struct ConvOp {
  Windows windows;
  MatmulOp product;
  PixelStrides out_strides;  // Only Hopper's kernel reads these. The other needs one stride, product.out.row_stride.
};

}  // namespace mixprec
