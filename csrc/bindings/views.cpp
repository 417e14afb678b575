#include "bindings/views.hpp"

#include "bindings/call.hpp"
#include "bindings/dlpack.hpp"
#include "bindings/keepalive.hpp"
#include "cuda/runtime/ordering.hpp"
#include "ops/memory.hpp"

namespace mixprec::bindings {
namespace {

py::object wrapped(const View& view) { return called(adapter_of(*view.library).self.attr("wrap"), py::cast(view)); }

}  // namespace

View indexed(const ops::TensorView& view, handle key) {
  py::list parts =
      PyTuple_Check(key.ptr()) ? py::list(py::reinterpret_borrow<py::tuple>(key)) : py::list(py::make_tuple(key));
  bool has_ellipsis = false;
  for (const handle part : parts) {
    has_ellipsis |= part.ptr() == Py_Ellipsis;
    if (!(PySlice_Check(part.ptr()) || part.is_none() || part.ptr() == Py_Ellipsis || is_integer(part)))
      throw ops::TypeError(ops::concat("the index is a ", type_name(part), "; pass integers, slices, None or ..."));
  }
  if (!has_ellipsis) parts.append(py::ellipsis());  // With one, NumPy never fetches an element.
  const py::object whole = as_numpy(view);
  const View chosen = view_of("", "", whole[py::tuple(parts)]);
  return View(
      view.restrided(chosen.shape, chosen.strides, chosen.size() ? chosen.data - view_of("", "", whole).data : 0));
}

ops::Dims resolve_shape(std::string_view function, const ops::Dims& old, const py::tuple& arguments) {
  const py::object lengths = arguments.size() == 1 ? py::object(arguments[0]) : py::object(arguments);
  try {
    const py::object values = called(py::module_::import("numpy").attr("broadcast_to"), py::int_(0), tuple_of(old));
    return dims_of(called(values.attr("reshape"), lengths).attr("shape"));
  } catch (const py::error_already_set& error) {
    const std::string message = ops::concat(function, ": shape is ", std::string(py::str(lengths)),
                                            "; pass integer lengths that multiply to ", old.product());
    if (error.matches(PyExc_TypeError)) throw ops::TypeError(message);
    if (error.matches(PyExc_ValueError)) throw ops::ValueError(message);
    throw;
  }
}

View cloned(const ops::TensorView& view, const ops::Dims& shape) {
  Call call("clone");
  return View(ops::clone(call, view, shape));
}

View reshaped(const View& view, const ops::Dims& shape) {
  const std::optional<ops::TensorView> in_place = view.reshaped(shape);
  return in_place ? View(*in_place) : cloned(view, shape);
}

View moved(View view, const Adapter& library, int device, bool keep_gaps) {
  Call call("transfer");
  if (view.device != device) return View(ops::transfer(call, view, library, device, keep_gaps));
  if (!called(library.self.attr("can_wrap"), py::cast(view)).cast<bool>()) view = cloned(view, view.shape);
  if (view.library == &library) return view;
  py::object owner = view.keeper;
  const cuda::Stream before = call.stream_of(*view.library, device), after = call.stream_of(library, device);
  if (before.handle != after.handle) {
    join_streams(before, after);
    owner = kept_for_stream(after, owner, called(library.self.attr("stream_owner"), py::int_(device)));
  }
  return View({view.data, view.item, view.shape, view.strides, device, view.writable, &library, owner.ptr()});
}

py::object derived(std::string_view function, const View& view, const View& source) {
  const py::object array = wrapped(view);
  if (!source.is_recorded) return array;
  return called(adapter_of(*source.library).self.attr("tied_alias"), py::str(function), array, source.keeper);
}

py::object array_for(const View& view, handle array) {
  return called(adapter_of(*view.library).self.attr("array_for"), py::cast(view), array);
}

py::object move_array(std::string_view function, std::string_view name, handle array, const Adapter& library,
                      int device, bool keep_gaps) {
  const View view = view_of(function, name, array);
  if (!is_movable(*view.item))
    throw ops::TypeError(
        ops::concat(function, ": ", name, " has dtype ", *view.item, "; convert it to a plain number type"));
  if (view.library == &library && view.device == device) return array_for(view, array);
  return derived(function, moved(view, library, device, keep_gaps), view);
}

void join_streams([[maybe_unused]] cuda::Stream earlier, [[maybe_unused]] cuda::Stream later) {
  Call("join_streams").with_gpu(earlier.device, [&] { cuda::order_streams(earlier, later); });
}

void bind_views(py::module_& module) {
  module.def("indexed", [](const View& view, handle key) { return indexed(view, key); });
  module.def("reshaped", [](std::string_view function, const View& view, const py::tuple& arguments) {
    return reshaped(view, resolve_shape(function, view.shape, arguments));
  });
  module.def("clone", [](const View& view, const ops::Dims& shape) { return cloned(view, shape); });
  module.def("moved",
             [](const View& view, handle library, int device) { return moved(view, adapter_of(library), device); });
  module.def("move_array", [](std::string_view function, std::string_view name, handle array, handle library,
                              int device) { return move_array(function, name, array, adapter_of(library), device); });
}

}  // namespace mixprec::bindings
