#include "ops/memory.hpp"

#include <atomic>
#include <new>

#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"
#include "cuda/runtime/ordering.hpp"

namespace mixprec::ops {

int64_t bytes_of(const Dims& shape, const ItemType& item) {
  constexpr int64_t kMostBytes = int64_t(1) << 60;
  if (std::ranges::count(shape, 0)) return 0;
  int64_t bytes = item.bytes;
  for (const int64_t length : shape)
    if (__builtin_mul_overflow(bytes, length, &bytes) || bytes > kMostBytes) throw std::bad_alloc();
  return bytes;
}

void copy(OpContext& ctx, const TensorView& source, const TensorView& target, CtrlC ctrl_c) {
  if (source.size() == 0) return;
  std::vector<CopyAxis> axes;
  for (int axis = 0; axis < source.ndim(); ++axis)
    axes.push_back({source.shape[axis], source.strides[axis], target.strides[axis]});
  const CopyOp op = plan_copy(source.data, target.data, source.item_bytes(), std::move(axes));
  if (target.device != kCpu) {
    const cuda::Stream stream = ctx.stream_of(*target.library, target.device);
    return ctx.with_gpu(stream.device, [&] { cuda::copy(op, stream); });
  }
  ctx.unlocked(ctrl_c, [&] { cpu::copy(op); });
}

static std::atomic<int64_t> host_copies;
int64_t host_copy_count() { return host_copies; }

void copy_bytes(OpContext& ctx, const TensorView& source, const TensorView& target, int64_t bytes) {
  ++host_copies;
  const TensorView& on_gpu = source.device == kCpu ? target : source;
  const cuda::Stream stream = ctx.stream_of(*on_gpu.library, on_gpu.device);
  ctx.with_gpu(stream.device, [&] {
    const cuda::RelaxedCaptureMode relaxed;
    (source.device == kCpu ? cuda::upload : cuda::download)(target.data, source.data, bytes, stream);
  });
}

TensorView clone(OpContext& ctx, const TensorView& view, const Dims& shape) {
  TensorView target = ctx.allocate(*view.library, view.device, shape, nullptr, *view.item, bytes_of(shape, *view.item));
  copy(ctx, view, target.restrided(view.shape, contiguous_strides(view.shape, view.item_bytes())));
  return target;
}

TensorView transfer(OpContext& ctx, const TensorView& view, const Library& library, int device, bool keep_gaps) {
  if (view.device != kCpu && device != kCpu)
    return transfer(ctx, transfer(ctx, view, ctx.numpy(), kCpu, keep_gaps), library, device, keep_gaps);
  if (ctx.is_capturing(device == kCpu ? ctx.stream_of(*view.library, view.device) : ctx.stream_of(library, device)))
    throw ValueError(
        "a CUDA graph is being captured, and cannot copy to or from the host; pass arrays made on the GPU beforehand "
        "in "
        "place of lists, numbers and host arrays, and read results after a replay");
  const bool ascends = view.size() > 0 && view.is_disjoint() && view.is_aligned() &&
                       std::ranges::all_of(view.strides, [](int64_t stride) { return stride >= 0; });
  const bool is_one_run = ascends && (keep_gaps || view.span().high == view.size() * view.item_bytes());
  const TensorView source = is_one_run ? view : clone(ctx, view, view.shape);
  const int64_t bytes = source.span().high;
  const TensorView target = ctx.allocate(library, device, {bytes / view.item_bytes()}, nullptr, *view.item, bytes);
  if (bytes) copy_bytes(ctx, source, target, bytes);
  return target.restrided(source.shape, source.strides);
}

}  // namespace mixprec::ops
