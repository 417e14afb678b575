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
  py::dict schemes;
  for (const QuantFormat& format : kQuantFormats)
    schemes[format.name] =
        py::make_tuple(ops::item_type(format.code).name, bits_of(format.code), mixprec::is_integer(format.code),
                       ops::item_type(format.scale).name, format.has_tensor_scale);
  module.attr("QUANT_FORMATS") = schemes;
  module.attr("SCALE_PITCH_MULTIPLE") = ops::kScalePitchMultiple;
  module.attr("SCALE_BLOCK_K") = kScaleBlockK;
}

}  // namespace mixprec::bindings
