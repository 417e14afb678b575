#include "ops/cast.hpp"

#include "bindings/call.hpp"

namespace mixprec::bindings {

void bind_cast(py::module_& module) {
  module.def("cast", [](handle x, handle fmt, handle rounding, handle saturate, handle rng, handle out, handle device) {
    Call call("cast");
    const DType to = call.argument("fmt", fmt).dtype(kDTypesIn<CastTargets>);
    const RoundingRule rule{call.rounding(rounding, rng), call.argument("saturate", saturate).flag()};
    const auto source = call.input("x", x);
    call.choose_device(device);
    return call.result(ops::cast(call, source, to, rule, call.out(out)), out);
  });
  module.def("round_to", [](handle x, handle fmt, handle rounding, handle saturate, handle rng, handle out) {
    Call call("round_to");
    const ops::ValueFormat to = call.argument("fmt", fmt).format();
    const RoundingRule rule{call.rounding(rounding, rng), call.argument("saturate", saturate).flag()};
    const auto source = call.input("x", x);
    return call.result(ops::round_to(call, source, to, rule, call.out(out)), out);
  });
  module.def("ulp", [](handle x, handle fmt, handle out) {
    Call call("ulp");
    const Format format = call.argument("fmt", fmt).format();
    const auto source = call.input("x", x);
    return call.result(ops::ulp(call, source, format, call.out(out)), out);
  });
}

}  // namespace mixprec::bindings
