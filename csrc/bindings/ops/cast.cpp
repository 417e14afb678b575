#include "ops/cast.hpp"

#include "bindings/call.hpp"

namespace mixprec::bindings {

void bind_cast(py::module_& module) {
  module.def("cast", [](py::handle x, DType to, const RoundingArguments& rounding, bool saturate, py::handle out,
                        py::handle device) {
    Call call("cast");
    const auto source = call.input("x", x);
    call.choose_device(device);
    return call.result(ops::cast(call, source, to, {call.rounding(rounding), saturate}, call.out(out)), out);
  });
  module.def("round_to", [](py::handle x, Format to, const RoundingArguments& rounding, bool saturate, py::handle out) {
    Call call("round_to");
    const auto source = call.input("x", x);
    return call.result(ops::round_to(call, source, to, {call.rounding(rounding), saturate}, call.out(out)), out);
  });
  module.def("ulp", [](py::handle x, Format format, py::handle out) {
    Call call("ulp");
    const auto source = call.input("x", x);
    return call.result(ops::ulp(call, source, format, call.out(out)), out);
  });
}

}  // namespace mixprec::bindings
