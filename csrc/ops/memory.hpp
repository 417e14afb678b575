// Copies of views: on one device with our own kernel, and between devices.
#pragma once

#include "ops/context.hpp"

namespace mixprec::ops {

// Throws std::bad_alloc for a size that no memory could have, as a broadcast input can ask for.
int64_t bytes_of(const Dims& shape, const ItemType& item);

// Between views of one shape, dtype and device, on the current stream of the target's library.
void copy(OpContext& ctx, const TensorView& source, const TensorView& target, CtrlC ctrl_c = CtrlC::kInterrupts);

// From the host to a GPU, or back. The host's memory is ready for use on return.
void copy_bytes(OpContext& ctx, const TensorView& source, const TensorView& target, int64_t bytes);

int64_t host_copy_count();  // For tests, since each such copy may wait for the GPU.

// A contiguous copy in the view's own library, with a new shape of the same size.
TensorView clone(OpContext& ctx, const TensorView& view, const Dims& shape);

// A copy on another device. The order of the axes in memory is kept, so a transposed weight stays fit for a GEMM. With
// `keep_gaps`, the padding between rows is kept too.
TensorView transfer(OpContext& ctx, const TensorView& view, const Library& library, int device, bool keep_gaps = false);

}  // namespace mixprec::ops
