#include "bindings/call.hpp"

#include <map>

#include "bindings/keepalive.hpp"
#include "cuda/runtime/ordering.hpp"

namespace mixprec::bindings {

using ops::TensorView;

int64_t Call::integer(std::string_view name, ops::Handle value, int64_t low, int64_t high) const {
  return argument(name, static_cast<PyObject*>(value)).integer(low, high);
}

Rounding Call::rounding(py::handle rounding, py::handle rng) {
  constexpr Named<Rounding> kModes[] = {
      {"nearest", Rounding::kNearest}, {"stochastic", Rounding::kStochastic}, {"toward_zero", Rounding::kTowardZero}};
  const Rounding mode = argument("rounding", rounding).choice(kModes);
  generator_ = rng.is_none() ? hooks().default_generator : rng;
  if (!is_instance(generator_, py::type::handle_of(hooks().default_generator)))
    argument("rng", rng)
        .refuse_type("a mixprec.Generator(seed), made once outside the loop so that each call gets fresh random bits");
  if (!rng.is_none() && mode != Rounding::kStochastic)
    fail("rng is given but rounding is ", repr(rounding.ptr()), "; pass rounding='stochastic'");
  return mode;
}

std::optional<DType> Call::autocast_type() const {
  if (PyList_GET_SIZE(hooks().open_regions.ptr()) == 0) return std::nullopt;
  return called(hooks().autocast_type, py::str(function())).cast<std::optional<DType>>();
}

TensorView Call::keep(View view) {
  constexpr size_t kUsualArrays = 12;
  kept_.reserve(std::max(kUsualArrays, kept_.capacity()));
  kept_.push_back(std::move(view.keeper));
  return std::move(view);
}

TensorView Call::keep_input(View view) {
  if (view.is_recorded) recorded_inputs_.push_back(view.keeper);
  return keep(std::move(view));
}

TensorView Call::input(std::string_view name, py::handle array) {
  return input(name, view_of(function(), name, array));
}

TensorView Call::input(std::string_view name, View found) {
  if (inputs_.empty() || found.device != device()) require_gpu(function(), name, found.device);
  add_input(name, found);
  return keep_input(std::move(found));
}

std::optional<TensorView> Call::optional_input(std::string_view name, py::handle array_or_none) {
  return array_or_none.is_none() ? std::nullopt : std::optional(input(name, array_or_none));
}

ops::Out Call::out(py::handle array_or_none, std::string_view name) {
  if (array_or_none.is_none()) return std::nullopt;
  View found = view_of(function(), name, array_or_none);
  has_recorded_output_ |= found.is_recorded;
  return keep(std::move(found));
}

void Call::choose_device(py::handle device_or_none) {
  if (device_or_none.is_none()) return;
  const int asked = called(hooks().named_device, py::str(function()), device_or_none).cast<int>();
  if (asked == device()) return;
  if (!on_gpu()) return run_on(device_array_adapter(), asked);
  if (py::str(device_or_none).attr("lower")().equal(py::str("cuda"))) return;  // Without a number, any GPU will do.
  const std::string& first = inputs_[0].name;
  fail("device is ", std::string(py::repr(device_or_none)), " but ", first, " is on ", ops::device_name(device()),
       "; leave device out, or move ", first, " with to_host or to_device");
}

void Call::run_at(py::handle site) { run_on(adapter_of(site.attr("library")), site.attr("device").cast<int>()); }

void Call::run_on(const ops::Library& library, int device) {
  OpContext::run_on(library, device);
  // Freeing GPU memory can spoil a capture, and a forked child, which stays on the CPU, must not touch CUDA.
  if (on_gpu() && has_deferred_frees() && !is_capturing()) poll_frees(stream());
}

py::list Call::recorded_inputs() const {
  py::list arrays;
  for (const py::handle array : recorded_inputs_) arrays.append(array);
  return arrays;
}

void Call::before_write(const TensorView& out) {
  if (!recorded_inputs_.empty())
    called(adapter_of(*out.library).self.attr("check_recordable"), py::str(function()), owner_of(out));
}

void Call::mark_written(const TensorView& view) {
  if (view.library != &numpy()) called(adapter_of(*view.library).self.attr("mark_written"), owner_of(view));
}

py::object Call::result(const TensorView& output, py::handle out) {
  if (!out.is_none()) mark_written(output);
  if (!recorded_inputs_.empty() || has_recorded_output_)
    called(adapter_of(*output.library).self.attr("refuse_backward"), py::str(function()), owner_of(output),
           recorded_inputs());
  return py::reinterpret_borrow<py::object>(out.is_none() ? owner_of(output) : out);
}

py::object Call::result_of(const TensorView& output, const TensorView& input) {
  if (std::ranges::count(recorded_inputs_, input.owner, [](handle array) -> void* { return array.ptr(); }))
    called(adapter_of(*output.library).self.attr("refuse_backward"), py::str(function()), owner_of(output),
           py::make_tuple(owner_of(input)));
  return py::reinterpret_borrow<py::object>(owner_of(output));
}

py::object Call::site() {
  return called(hooks().call_site, py::str(function()), adapter_of(*library_).self, py::int_(device()),
                py::cast(stream()), py::bool_(is_capturing()));
}

char* Call::address_of(ops::Handle state) {
  return pointer(called(py::handle(static_cast<PyObject*>(state)).attr("address"), site()).cast<Address>());
}

TensorView Call::allocate(const ops::Library& library, int device, const ops::Dims& shape, const ops::Dims* strides,
                          const ops::ItemType& item, int64_t bytes) {
  const Adapter& adapter = adapter_of(library);
  if (!adapter.reuses_captured_memory || !is_capturing(stream_of(library, device)))
    return keep(bindings::allocate(adapter, device, shape, strides, item, bytes));
  // Each replay of a graph will write this memory, even if its array has been dropped by then.
  View made = [&] {
    // A pool may have to grow.
    [[maybe_unused]] std::conditional_t<ops::kHasCuda, cuda::RelaxedCaptureMode, std::monostate> relaxed;
    return bindings::allocate(adapter, device, shape, strides, item, bytes);
  }();
  deferred_free(stream_of(library, device), made.keeper);
  return keep(std::move(made));
}

TensorView Call::gpu_scratch(int64_t bytes) {
  const auto allocate_bytes = [&] { return allocate(library(), device(), {bytes}, nullptr, ops::kByteItem, bytes); };
  if constexpr (ops::kHasCuda) {
    if (!adapter_of(library()).reuses_captured_memory || !is_capturing()) return allocate_bytes();
    // The graph keeps such scratch for its whole life, so the calls that it takes from one stream share it. A block's
    // lease is a Python object that `kept_` holds for as long as the block is in use.
    struct Block {
      TensorView view;
      std::weak_ptr<char> lease;
    };
    thread_local uint64_t capture = 0;
    thread_local std::multimap<std::pair<CUstream_st*, int64_t>, Block> blocks;  // By stream, and then by size.
    if (const uint64_t current = cuda::capture_of(stream()); std::exchange(capture, current) != current) blocks.clear();
    const auto end = blocks.upper_bound({stream().handle, INT64_MAX});
    auto found = std::find_if(blocks.lower_bound({stream().handle, bytes}), end,
                              [](const auto& entry) { return entry.second.lease.expired(); });
    if (found == end) found = blocks.insert({{stream().handle, bytes}, {allocate_bytes(), {}}});
    auto* const lease = new std::shared_ptr<char>(std::make_shared<char>());
    found->second.lease = *lease;
    kept_.push_back(py::capsule(lease, [](void* held) { delete static_cast<std::shared_ptr<char>*>(held); }));
    return found->second.view;
  }
  return allocate_bytes();
}

void Call::run_unlocked(void (*body)(void*), void* argument) {
  ReleasedGil released;
  const ReleasedGil* const outer = std::exchange(released_, &released);  // Allocating a workspace may call in here.
  body(argument);
  released_ = outer;
}

char* Call::workspace_while_unlocked(int64_t bytes) {
  return released_->retaken([&] { return workspace(bytes); });
}

CUstream_st* Call::current_stream(const ops::Library& library, int device) {
  return pointer<CUstream_st>(called(adapter_of(library).stream, py::int_(device)).cast<Address>());
}

bool Call::shares_memory(const TensorView& a, const TensorView& b) { return bindings::shares_memory(a, b); }

PhiloxState Call::next_philox_state() {
  const auto [seed, subsequence, offset] =
      called(generator_.attr("_draw"), site()).cast<std::tuple<uint64_t, uint64_t, py::object>>();
  if (PyLong_Check(offset.ptr())) return {seed, subsequence, offset.cast<uint64_t>()};
  return {seed, subsequence, 0, keep(offset.cast<View>()).as<uint64_t>()};
}

}  // namespace mixprec::bindings
