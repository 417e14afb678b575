#include "ops/context.hpp"

#include <atomic>
#include <cstring>

#include "cpu/cpu.hpp"
#include "cuda/cuda.hpp"
#include "ops/memory.hpp"

namespace mixprec::ops {

void OpContext::run_on(const Library& library, int device) {
  stream_ = stream_of(library, device);
  library_ = &library;
  is_capturing_.reset();
}

cuda::Stream OpContext::stream_of(const Library& library, int device) {
  if (device == kCpu) return {kCpu, nullptr};
  return &library == library_ && device == stream_.device ? stream_
                                                          : cuda::Stream{device, current_stream(library, device)};
}

bool OpContext::is_capturing(cuda::Stream stream) {
  if (!stream.handle) return false;  // The CPU, or the legacy stream, which cannot be captured.
  const bool is_ours = stream.device == stream_.device && stream.handle == stream_.handle;
  if (is_ours && is_capturing_) return *is_capturing_;
  bool found = false;
  with_gpu(stream.device, [&] { found = cuda::is_capturing(stream); });
  if (is_ours) is_capturing_ = found;
  return found;
}

bool OpContext::is_capturing() { return is_capturing(stream_); }

void OpContext::add_input(std::string_view name, const TensorView& view) {
  if (inputs_.empty())
    run_on(*view.library, view.device);
  else
    check_place(name, view);
  inputs_.push_back({std::string(name), view});
}

void OpContext::allow_overlap_with(std::string_view input_name) {
  for (auto& [name, view] : inputs_)
    if (name == input_name) view = view.restrided({0}, {0});
}

void OpContext::check_place(std::string_view name, const TensorView& view) const {
  if (view.device == home().device && view.library == home().library) return;
  const std::string& first = inputs_[0].name;
  const std::string message =
      concat(name, " is a ", view.library->name, " array on ", device_name(view.device), " but ", first, " is a ",
             home().library->name, " array on ", device_name(home().device), "; move it with asarray(", name,
             ", like=", first, ")");
  if (view.device == home().device) fail<TypeError>(message);
  fail(message);
}

DType OpContext::dtype_of(std::string_view name, const TensorView& view) const {
  if (view.item->dtype) return view.dtype();
  std::string stored;
  for (const DTypeTraits& traits : kDTypeTraits)
    if (item_type(traits.dtype).dtype == traits.dtype)
      stored += concat(stored.empty() ? "" : ", ", traits.storage_name);
  fail<TypeError>(name, " has dtype ", *view.item, "; convert it to one of ", stored,
                  " (view it as one, if it holds raw codes)");
}

void OpContext::check_writable(std::string_view name, const TensorView& view) const {
  if (!view.writable) fail(name, " is read-only; pass a writable array in native byte order");
  if (!view.is_disjoint()) fail(name, " has elements that overlap, as a broadcast view does; pass a copy");
}

void OpContext::check_shape(std::string_view name, const TensorView& view, const Dims& shape,
                            std::string_view meaning) const {
  if (view.shape != shape) fail(name, " has shape ", view.shape, "; pass an array of shape ", shape, ", ", meaning);
}

void OpContext::check_min_axes(std::string_view name, const TensorView& view, int count,
                               std::string_view pattern) const {
  if (view.ndim() < count) fail(name, " has shape ", view.shape, "; pass an array of shape ", pattern);
}

TensorView OpContext::output(const Out& out, const Dims& shape, const ItemType& item, std::string_view name) {
  if (!out) return allocate(*home().library, home().device, shape, nullptr, item, bytes_of(shape, item));
  check_place(name, *out);
  if (*out->item != item) fail<TypeError>(name, " has dtype ", *out->item, "; pass an array of dtype ", item);
  if (out->shape != shape) fail(name, " has shape ", out->shape, "; pass an array of shape ", shape);
  check_writable(name, *out);
  before_write(*out);
  for (const auto& [other_name, other] : inputs_)
    if (overlaps(*out, other)) fail(name, " overlaps ", other_name, "; pass an array with memory of its own");
  inputs_.push_back({std::string(name), *out});  // A second output must keep clear of this one.
  return *out;
}

TensorView OpContext::strided_output(const Dims& shape, const Dims& strides, const ItemType& item, int64_t bytes) {
  return allocate(*home().library, home().device, shape, &strides, item, bytes);
}

TensorView OpContext::scratch(const Dims& shape, const ItemType& item) {
  constexpr int64_t kHugePageBytes = 2 << 20;
  const int64_t bytes = bytes_of(shape, item);
  // Large host scratch covers whole huge pages: faulting in the small pages at its ends would take as long as a cast.
  const bool is_huge = !on_gpu() && bytes >= kHugePageBytes;
  const int64_t padded = is_huge ? bytes + 2 * kHugePageBytes : bytes;
  TensorView view = on_gpu() ? gpu_scratch(bytes) : allocate(numpy(), device(), {padded}, nullptr, kByteItem, padded);
  if (is_huge) view.data += -reinterpret_cast<uintptr_t>(view.data) % kHugePageBytes;
  view.item = &item;
  view.shape = shape;
  view.strides = contiguous_strides(shape, item.bytes);
  return view;
}

TensorView OpContext::zeros(const Dims& shape, const ItemType& item) {
  const TensorView zero = scratch({}, item);
  clear(zero);
  return zero.restrided(shape, Dims::zeros(shape.size()));
}

void OpContext::clear(const TensorView& contiguous) {
  const int64_t bytes = contiguous.span().high;
  if (bytes == 0) return;
  if (on_gpu())
    with_gpu(device(), [&] { cuda::fill_zero(contiguous.data, bytes, stream_); });
  else
    std::memset(contiguous.data, 0, bytes);
}

TensorView OpContext::fetch(const TensorView& view) {
  return view.device == device() ? view : transfer(*this, view, *library_, device());
}

TensorView OpContext::pack(const TensorView& fetched) {
  TensorView target = scratch(fetched.shape, *fetched.item);
  copy(*this, fetched, target);
  return target;
}

TensorView OpContext::dense(const TensorView& view) {
  TensorView fetched = fetch(view);
  return fetched.is_dense() ? fetched : pack(fetched);
}

TensorView OpContext::stage(const TensorView& target, bool kernel_can_write_it) {
  return target.device == device() && kernel_can_write_it ? target : scratch(target.shape, *target.item);
}

void OpContext::deliver(const TensorView& staged, const TensorView& target) {
  if ((staged.data == target.data && staged.device == target.device) || target.size() == 0) return;
  if (target.device == device())
    copy(*this, staged, target, CtrlC::kWaits);
  else if (staged.is_contiguous() && target.is_contiguous())
    copy_bytes(*this, staged, target, target.span().high);
  else
    copy(*this, transfer(*this, staged, numpy(), kCpu), target, CtrlC::kWaits);
}

#define MIXPREC_DEFINE_LAUNCH(name, Op)                      \
  static std::atomic<int64_t> name##_launches;               \
  void OpContext::launch(const Op& op, CtrlC ctrl_c) {       \
    name##_launches.fetch_add(1, std::memory_order_relaxed); \
    if (on_gpu())                                            \
      with_gpu(device(), [&] { cuda::name(op, stream_); });  \
    else                                                     \
      unlocked(ctrl_c, [&] { cpu::name(op); });              \
  }
MIXPREC_FOR_EACH_OPERATION(MIXPREC_DEFINE_LAUNCH)

std::vector<std::pair<const char*, int64_t>> launch_counts() {
#define MIXPREC_LAUNCH_COUNT(name, Op) {#name, name##_launches},
  return {MIXPREC_FOR_EACH_OPERATION(MIXPREC_LAUNCH_COUNT)};
}

}  // namespace mixprec::ops
