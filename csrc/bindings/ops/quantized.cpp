// The constructor, views and moves of mixprec.Quantized.
#include "bindings/ops/quantized.hpp"

#include "bindings/views.hpp"
#include "ops/gather.hpp"

namespace mixprec::bindings {
namespace {

using ops::Dims;
using ops::QuantizedView;
using ops::TensorView;
using Parts = std::vector<View>;  // Codes, scales, and the tensor scale if there is one.

// A Quantized that is checked, since its arrays can be resized in place.
struct Source {
  Source(std::string_view function, std::string_view name, handle object)
      : function(function),
        arrays(Quantized::from(object).value()),
        is_partial(Quantized::is_partial_view(object)),
        view(arrays.view([&](const char*, handle array) -> TensorView {
          return parts.emplace_back(view_of(function, name, array));
        })) {
    require_gpu(function, name, view.codes.device);
    ops::check_unchanged(Call(function), name, view);
  }

  // Whether writing into `made`, which are views or copies of some of the parts, would change scales that other codes
  // depend on, or the other way round.
  bool is_partial_with(const Parts& made) const {
    size_t shared = 0;
    bool shares_scale = false;
    for (size_t i = 0; i < parts.size(); ++i) {
      const auto [low, high] = parts[i].span();
      const int64_t offset = made[i].data - parts[i].data;
      const bool shares = made[i].device == parts[i].device && low <= offset && offset < high;
      shared += shares, shares_scale |= shares && i > 0;
    }
    const bool has_common_scale = !view.block || parts.size() > 2 || (made[0].size() == 0 && made[1].size() > 0);
    const bool is_part = is_partial || (has_common_scale && made[0].size() < parts[0].size());
    return (is_part && shares_scale) || (shared % parts.size() && parts[0].size() > 0);
  }

  // The same scheme and block on views or copies of the first parts. The rest keep their arrays.
  py::object on(Parts made, ops::Packing packing) const {
    Quantized result = arrays;
    for (size_t i = 0; i < made.size(); ++i) {
      made[i] = moved(made[i], adapter_of(*made[i].library), made[i].device);
      result.part(i) = derived(function, made[i], parts[i]);
    }
    made.insert(made.end(), parts.begin() + made.size(), parts.end());
    if (view.encoding.format) result.encoding = Quantized::encoding_of(*view.encoding.format, packing);
    return result.to_python(is_partial_with(made));
  }

  const std::string_view function;
  const Quantized arrays;
  const bool is_partial;
  Parts parts;
  const QuantizedView view;
};

// An argument of the constructor, in the dtype of the scheme's scales. Python's numbers go to where the codes are.
py::object scales_from(Call& call, const char* name, handle scale, ScaleType type, const char* scheme,
                       const View& codes) {
  const View given = view_of(call.function(), name, scale);
  const ops::ItemType& item = ops::item_type(type);
  std::optional<View> made;
  if (type == ScaleType::kFp32) {
    if (call.dtype_of(name, given) != DType::kFp32) {
      Call cast(call.function());
      made.emplace(ops::cast(cast, cast.input(name, given), DType::kFp32, {Rounding::kNearest, false}, std::nullopt));
    }
  } else if (*given.item == ops::kByteItem) {
    made.emplace(given).item = &item;
  } else if (*given.item != item) {
    call.fail<ops::TypeError>(name, " has dtype ", *given.item, "; pass ", scheme, " scales as ", item, " or uint8");
  }
  if (PyLong_Check(scale.ptr()) || PyFloat_Check(scale.ptr()) || PyList_Check(scale.ptr()) ||
      PyTuple_Check(scale.ptr()) || py::isinstance(scale, py::module_::import("numpy").attr("generic")))
    made = moved(made.value_or(given), adapter_of(*codes.library), codes.device);
  return made ? derived(call.function(), *made, given) : array_for(given, scale);
}

void initialize(handle self, handle data, handle scale, handle block, handle scheme, handle tensor_scale,
                handle shape) {
  Call call("Quantized");
  const View codes = view_of(call.function(), "data", data);
  std::array<const char*, std::size(kQuantFormats)> names;
  std::ranges::transform(kQuantFormats, names.begin(), &QuantFormat::name);
  const QuantFormat& format = kQuantFormats[scheme.is_none() ? 0 : call.argument("scheme", scheme).index_among(names)];
  const bool has_shape = PyTuple_Check(shape.ptr()) || PyList_Check(shape.ptr());
  if (!shape.is_none() && !(has_shape && std::ranges::all_of(shape, is_integer)))
    call.argument("shape", shape).refuse(false, "a tuple of integers");
  const Dims values = has_shape ? dims_of(shape) : Dims{};

  Quantized made{array_for(codes, data), py::none(), block_of(call, format, block, true)};
  ops::Packing packing;
  if (format.codes_per_byte() > 1) packing = {-1, !values.empty() && values[-1] % 2 == 1};
  if (!format.is_plain_fp8()) made.encoding = Quantized::encoding_of(format, packing);
  if (!scheme.is_none()) ops::check_codes(call, format, codes);
  if (tensor_scale.is_none() == format.has_tensor_scale)
    call.fail(format.has_tensor_scale ? "tensor_scale is None; pass nvfp4's factor, or 1.0"
                                      : "tensor_scale is given; leave it out, or pass scheme='nvfp4'");
  if (has_shape && values != (codes.ndim() ? packing.values_in(codes.shape) : Dims{}))
    call.fail("shape is ", values, " but data has shape ", codes.shape,
              "; pass the shape of its values, or leave it out");
  made.scale = scales_from(call, "scale", scale, format.scale, format.name, codes);
  if (format.has_tensor_scale)
    made.tensor_scale = scales_from(call, "tensor_scale", tensor_scale, ScaleType::kFp32, format.name, codes);

  const QuantizedView view = made.view([&](const char* name, handle array) { return call.view(name, array); });
  ops::check_parts(call, view);
  // A single scale may come in any shape.
  for (int i = 1; i <= 1 + format.has_tensor_scale; ++i) {
    const View given = view_of(call.function(), "scale", made.part(i));
    if (const Dims wanted = i == 1 ? ops::scale_shape_of(view.shape(), view.block) : Dims{}; given.shape != wanted)
      made.part(i) = derived(call.function(), reshaped(given, wanted), given);
  }
  made.store_in(self);
}

py::object gather_rows(handle self, handle rows) {
  Call call("Quantized.__getitem__");
  const QuantizedView source = Quantized::from(self).value().input(call);
  const auto indices = call.integers("the index", rows);
  const QuantizedView result = ops::gather_rows(call, source, indices);
  const ops::Block block = result.block;
  return Quantized::from(call, result, block ? py::object(py::make_tuple(block->rows, block->columns)) : py::none())
      .to_python();
}

// A basic index with its ellipsis written out, so that its last parts are those of the last axes.
py::list spelled_out(handle key, int axes) {
  const py::tuple given =
      PyTuple_Check(key.ptr()) ? py::reinterpret_borrow<py::tuple>(key) : py::tuple(py::make_tuple(key));
  for (const handle part : given) axes -= !part.is_none() && part.ptr() != Py_Ellipsis;
  py::list parts;
  const auto fill = [&] {
    for (; axes > 0; --axes) parts.append(py::slice(py::none(), py::none(), py::none()));
  };
  for (const handle part : given) part.ptr() == Py_Ellipsis ? fill() : parts.append(part);
  fill();
  return parts;
}

py::object get_item(handle self, handle key) {
  if (PyList_Check(key.ptr()) || (!is_integer(key) && py::hasattr(key, "shape"))) return gather_rows(self, key);
  const Source source("Quantized.__getitem__", "self", self);
  QuantizedView chosen = source.view;
  if (!chosen.block) return source.on({indexed(chosen.codes, key)}, {});

  const Dims shape = chosen.shape();
  // This raises for an index that no array takes.
  indexed(chosen.codes.restrided(shape, Dims::zeros(shape.size())), key);
  const py::list parts = spelled_out(key, shape.size());
  const int spanned = ops::spanned_axes(chosen.block);
  py::list leading;
  for (size_t i = 0; i + spanned < parts.size(); ++i) leading.append(parts[i]);
  for (int axis = -spanned; axis < 0; ++axis) {
    const py::object part = parts[parts.size() + axis];
    Py_ssize_t begin = 0, end = 0, step = 0, count = 0;
    if (PySlice_Check(part.ptr()) && !py::slice(part).compute(Py_ssize_t(shape[axis]), &begin, &end, &step, &count))
      throw py::error_already_set();
    if (step != 1 || !chosen.is_block_edge(axis, begin) || !chosen.is_block_edge(axis, end))
      throw py::index_error(ops::concat("Quantized: the index ", std::string(py::repr(key)), " reaches into blocks of ",
                                        *chosen.block, "; index only the first ", shape.size() - spanned,
                                        " axes of shape ", shape,
                                        ", slice the others on block edges, or dequantize first"));
    chosen = chosen.sliced(axis, begin, begin + count);
  }
  const py::tuple rest(leading);
  return source.on({indexed(chosen.codes, rest), indexed(chosen.scales, rest)}, chosen.encoding.packing);
}

py::object reshape(handle self, const py::tuple& arguments) {
  const Source source("Quantized.reshape", "self", self);
  const Call call(source.function);
  const auto& [codes, scales, block, encoding] = source.view;
  const Dims old = source.view.shape(), shape = resolve_shape(source.function, old, arguments);
  const int spanned = ops::spanned_axes(block);
  const auto last = [&](const Dims& dims) { return dims.without_first(std::max(dims.size() - spanned, 0)); };
  if (last(shape) != last(old))
    call.fail("shape is ", shape, ", which would cut blocks of ", *block, "; end it with ", last(old),
              ", or dequantize first");
  const Dims shapes[] = {shape.without_last(spanned) + last(codes.shape), ops::scale_shape_of(shape, block), {}};
  const auto new_codes = codes.reshaped(shapes[0]), new_scales = scales.reshaped(shapes[1]);
  Parts made;
  if (new_codes && new_scales) {
    made.emplace_back(*new_codes);
    if (block) made.emplace_back(*new_scales);
  } else {
    for (const View& part : source.parts) made.push_back(cloned(part, shapes[made.size()]));
  }
  return source.on(made, encoding.packing);
}

py::object transposed(handle self) {
  static const handle kTransposed = interned("mT");
  Quantized turned = Quantized::from(self).value();
  turned.data = attribute(turned.data, kTransposed);
  if (!turned.block.is_none()) {
    const py::tuple sides = turned.block;
    turned.scale = attribute(turned.scale, kTransposed);
    turned.block = py::make_tuple(sides[1], sides[0]);
  }
  if (const ops::Encoding encoding = turned.decoded(); encoding.format)
    turned.encoding = Quantized::encoding_of(*encoding.format, encoding.packing.transposed());
  return turned.to_python(Quantized::is_partial_view(self));
}

py::object move(std::string_view function, std::string_view name, handle self, handle library, int device) {
  const Source source(function, name, self);
  Quantized result = source.arrays;
  Parts made;
  for (size_t i = 0; i < source.parts.size(); ++i) {
    // Scales keep the padding that the GEMMs want between their rows.
    result.part(i) = move_array(function, name, result.part(i), adapter_of(library), device, i > 0);
    made.push_back(view_of(function, name, result.part(i)));
  }
  return result.to_python(source.is_partial_with(made));
}

}  // namespace

py::object block_of(const Call& call, const QuantFormat& format, handle argument, bool may_be_transposed) {
  py::object block = call.argument("block", argument).block();
  if (format.is_plain_fp8()) return block;
  if (block.is_none()) return py::make_tuple(1, format.block_columns);
  ops::check_block(call, format, block.cast<ops::BlockShape>(), may_be_transposed);
  return block;
}

void bind_quantized(py::module_& module) {
  py::module_ methods = module.def_submodule("quantized");
  methods.def("initialize", initialize);
  methods.def("get_item", get_item);
  methods.def("reshape", reshape);
  methods.def("transposed", transposed);
  methods.def("move", move);
  methods.def("shape", [](handle self) {
    static const handle kShape = interned("shape");
    const Quantized parts = Quantized::from(self).value();
    return parts.decoded().packing.values_in(dims_of(attribute(parts.data, kShape)));
  });
  methods.def("spanned_axes", ops::spanned_axes);
  methods.def("with_parts", [](handle self, const py::sequence& arrays) {
    Quantized parts = Quantized::from(self).value();
    for (size_t i = 0; i < arrays.size(); ++i) parts.part(i) = arrays[i];
    return parts.to_python();
  });
  module.def("assemble", [](py::object data, py::object scale, py::object block) {
    return Quantized{data, scale, block}.to_python();
  });
  module.def("parts_of", [](std::string_view function, std::string_view name, handle quantized) {
    return Source(function, name, quantized).parts;
  });
  module.def("scheme_block", [](std::string_view function, handle scheme, handle block) {
    return block_of(Call(function), *find_quant_format(scheme), block, false);
  });
}

}  // namespace mixprec::bindings
