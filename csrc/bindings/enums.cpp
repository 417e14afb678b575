// The enums and tables that several operators share with Python.
#include "bindings/bindings.hpp"
#include "ops/blocks.hpp"

namespace mixprec::bindings {

void bind_enums(py::module_& module) {
  py::enum_<DType> dtypes(module, "DType");
  py::list rows;
  for (const auto& traits : kDTypeTraits) {
    dtypes.value(traits.name, traits.dtype);
    const Format& format = traits.format;
    rows.append(py::make_tuple(traits.dtype, traits.storage_name, format.exponent_bits, format.mantissa_bits,
                               format.has_infinity));
  }
  module.attr("DTYPE_TRAITS") = rows;
  module.attr("SCALE_PITCH_MULTIPLE") = ops::kScalePitchMultiple;
  module.attr("SCALE_BLOCK_K") = kScaleBlockK;
}

}  // namespace mixprec::bindings
