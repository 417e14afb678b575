// The OpContext of a call from Python. A binding makes one, takes its arguments through it, runs the operator, and
// returns `result`.
#pragma once

#include "bindings/arguments.hpp"
#include "bindings/lists.hpp"

namespace mixprec::bindings {

class Call final : public ops::OpContext {
 public:
  using OpContext::OpContext;

  Argument argument(std::string_view name, py::handle value) const { return {function(), name, value}; }
  int64_t integer(std::string_view name, ops::Handle value, int64_t low, int64_t high) const override;
  Rounding rounding(py::handle rounding, py::handle rng);  // The call will draw its random bits from `rng`.
  std::optional<DType> autocast_type() const;              // What the current region gives this function.

  // An array, or a View, that takes part in the call. The first one decides where the call runs.
  ops::TensorView input(std::string_view name, py::handle array);
  ops::TensorView input(std::string_view name, View view);
  std::optional<ops::TensorView> optional_input(std::string_view name, py::handle array_or_none);
  // One of many inputs. `label()` gives its name, and is called only for the call's first input or for an error.
  template <class Label>
  ops::TensorView listed_input(py::handle array, Label label) {
    if (!inputs_.empty()) try {
        View found = view_of(function(), "", array);
        if (found.library == library_ && found.device == device()) return keep_input(std::move(found));
      } catch (const ops::TypeError&) {  // `input` raises it again, with the name.
      }
    return input(label(), array);
  }
  // An input of integers. They may also be listed, and then go with arrays of any library.
  ops::TensorView integers(std::string_view name, py::handle value) {
    const bool is_on_host = is_listed(value) || is_integer(value);
    return is_on_host ? keep(listed_integers(function(), name, value)) : input(name, value);
  }
  // An array that may be in any library and on any device.
  ops::TensorView view(std::string_view name, py::handle array) { return keep(view_of(function(), name, array)); }
  ops::Out out(py::handle array_or_none, std::string_view name = "out");

  // The `device` argument, which can send host arrays through a GPU. Take it after the inputs.
  void choose_device(py::handle device_or_none);
  // For a call that has no input: it runs where a CallSite says.
  void run_at(py::handle site);

  // The array of an output: `out` if that is not None. It tells the library of the write, and autograd of the call.
  py::object result(const ops::TensorView& output, py::handle out = py::none());
  // The same, for an output of a list that depends on one input alone.
  py::object result_of(const ops::TensorView& output, const ops::TensorView& input);
  void mark_written(const ops::TensorView& view) override;
  py::object site();  // A CallSite, for Python's stateful objects.

  std::string repr(ops::Handle object) const override { return py::repr(static_cast<PyObject*>(object)); }
  char* workspace_while_unlocked(int64_t bytes) override;
  char* address_of(ops::Handle state) override;
  ops::TensorView allocate(const ops::Library& library, int device, const ops::Dims& shape, const ops::Dims* strides,
                           const ops::ItemType& item, int64_t bytes) override;
  const ops::Library& numpy() const override { return numpy_adapter(); }

 private:
  ops::TensorView keep(View view);
  ops::TensorView keep_input(View view);
  py::list recorded_inputs() const;

  void run_on(const ops::Library& library, int device) override;
  void run_unlocked(void (*body)(void*), void* argument) override;
  CUstream_st* current_stream(const ops::Library& library, int device) override;
  bool shares_memory(const ops::TensorView& a, const ops::TensorView& b) override;
  void before_write(const ops::TensorView& out) override;
  PhiloxState next_philox_state() override;
  ops::TensorView gpu_scratch(int64_t bytes) override;
  size_t kept_count() const override { return kept_.size(); }
  void release_after(size_t count) override { kept_.resize(count); }

  std::vector<py::object> kept_;
  std::vector<py::handle> recorded_inputs_;
  bool has_recorded_output_ = false;
  py::handle generator_;
  const ReleasedGil* released_ = nullptr;  // It is valid only inside run_unlocked.
};

}  // namespace mixprec::bindings
