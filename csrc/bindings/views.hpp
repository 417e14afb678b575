// Views under other shapes and indices, in other libraries and on other devices.
#pragma once

#include "bindings/arrays.hpp"

namespace mixprec::bindings {

// NumPy's basic indexing.
View indexed(const ops::TensorView& view, handle key);

// The arguments of a reshape method as a shape of the same size as `old`, with its -1 worked out.
ops::Dims resolve_shape(std::string_view function, const ops::Dims& old, const py::tuple& arguments);

View cloned(const ops::TensorView& view, const ops::Dims& shape);
View reshaped(const View& view, const ops::Dims& shape);  // It is copied if its strides do not allow that shape.

// The view, ready for `library` to wrap on `device`, on its current stream. It is copied only if it must be.
View moved(View view, const Adapter& library, int device, bool keep_gaps = false);

// The array of a view or a copy of `source`. If autograd is recording the source, backward will raise.
py::object derived(std::string_view function, const View& view, const View& source);

// `array` itself if the view is its own, or else a new array on the view's memory.
py::object array_for(const View& view, handle array);

// An argument of `to_host`, `to_device` or `asarray`, in that library and on that device.
py::object move_array(std::string_view function, std::string_view name, handle array, const Adapter& library,
                      int device, bool keep_gaps = false);

// Work that is queued on `later` from now on waits for the work that `earlier` has now.
void join_streams(cuda::Stream earlier, cuda::Stream later);

}  // namespace mixprec::bindings
