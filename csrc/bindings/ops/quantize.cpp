#include "ops/quantize.hpp"

#include <pybind11/numpy.h>

#include "bindings/ops/grouped_quantized.hpp"
#include "bindings/ops/options.hpp"
#include "numerics/amax_history.hpp"
#include "ops/amax_history.hpp"
#include "ops/hadamard.hpp"

namespace mixprec::bindings {
namespace {

// For delayed scaling: the DeviceState, the length of its history, the margin, and how many steps ago.
using Delayed = std::optional<std::tuple<py::object, int, int, int>>;

// Null for plain fp8, which is then in `dtype`.
const QuantFormat* quant_format_of(const Argument& fmt, DType& dtype) {
  const std::optional<DType> found = fmt.find_dtype();
  dtype = found.value_or(DType::kE4m3);
  if (found && is_fp8(dtype)) return nullptr;
  if (const QuantFormat* format = find_quant_format(fmt.value)) return format;
  std::string names;
  for (const QuantFormat& format : kQuantFormats)
    if (!format.is_plain_fp8()) names += ops::concat(names.empty() ? "'" : ", '", format.name, "'");
  fmt.refuse(found || PyUnicode_Check(fmt.value.ptr()) || fmt.is_format(),
             "'e4m3' or 'e5m2', or the dtype, or one of " + names);
}

// The arguments that quantize and quantize_with_transpose share.
struct QuantizeArguments {
  QuantizeArguments(Call& call, handle fmt, handle block_argument, handle rounding, handle rng, handle power_of_two,
                    handle amax_floor, const Delayed& delayed, handle mx_rule) {
    const auto [state, length, margin, steps_ago] = delayed.value_or(Delayed::value_type());
    DType dtype;
    const QuantFormat* const format = quant_format_of(call.argument("fmt", fmt), dtype);
    block = block_of(call, format ? *format : kQuantFormats[int(Scheme::kE4m3)], block_argument, false);
    const double floor = call.argument("amax_floor", amax_floor).number(0);
    const ScaleRule rule = scale_rule(dtype, margin, floor, call.argument("power_of_two", power_of_two).flag());
    options = {dtype, block.cast<ops::Block>(), rule, call.rounding(rounding, rng), state.ptr(), steps_ago, length,
               format};
    if (format) options.scale_rule.largest = amax_target(format->code);
    if (format && format->scale != ScaleType::kFp32 && (rule.power_of_two || floor))
      call.fail(rule.power_of_two ? "power_of_two" : "amax_floor", " is for float32 scales, which ", format->name,
                " does not have; leave it out");
    if (mx_rule.is_none()) return;
    constexpr Named<MxRule> kRules[] = {{"up", MxRule::kUp}, {"floor", MxRule::kFloor}, {"even", MxRule::kEven}};
    options.mx_rule = call.argument("scale_rule", mx_rule).choice(kRules);
    if (!format || format->scale != ScaleType::kE8m0)
      call.fail("scale_rule is for 'mxfp8' and 'mxfp4', but fmt is ", call.repr(fmt.ptr()), "; leave it out");
  }

  py::object block;
  ops::QuantizeOptions options;
};

ops::QuantizedOut quantized_out(Call& call, handle out, const QuantizeArguments& arguments, const char* name) {
  if (out.is_none()) return std::nullopt;
  const std::optional<Quantized> parts = Quantized::from(out);
  if (!parts) call.argument(name, out).refuse_type("a Quantized, such as an earlier result");
  const ops::QuantizedView view = parts->view(
      [&](const char* attribute, handle array) { return *call.out(array, ops::concat(name, ".", attribute)); });
  const auto& [block, options] = arguments;
  if (view.encoding.format != options.format)
    call.fail<ops::TypeError>(name, " has the scheme ", call.repr(py::object(out.attr("scheme")).ptr()),
                              "; pass a Quantized of '",
                              options.format ? options.format->name : ops::name_of(options.dtype), "'");
  if (!parts->block.equal(block))
    call.fail(name, " has block ", call.repr(parts->block.ptr()), " but block is ", call.repr(block.ptr()),
              "; pass the same block");
  if (Quantized::is_partial_view(out))
    call.fail(name,
              " is a view that shares a scale with values outside it, which would change too; write into the whole "
              "Quantized, or make it with a scale for each row, as block=(1, -1) does");
  return view;
}

py::object quantized_result(Call& call, const ops::QuantizedView& result, const py::object& block, handle out) {
  if (out.is_none()) return Quantized::from(call, result, block).to_python();
  const Quantized parts = *Quantized::from(out);
  call.result(result.codes, parts.data);
  call.result(result.scales, parts.scale);
  if (result.encoding.tensor_scale) call.result(*result.encoding.tensor_scale, parts.tensor_scale);
  return py::reinterpret_borrow<py::object>(out);
}

py::object run_quantize(std::string_view function, handle x, handle fmt, handle block, handle rounding, handle rng,
                        handle power_of_two, handle amax_floor, handle out, handle device, const Delayed& delayed,
                        handle mx_rule) {
  Call call(function);
  const QuantizeArguments arguments(call, fmt, block, rounding, rng, power_of_two, amax_floor, delayed, mx_rule);
  const auto source = call.input("x", x);
  call.choose_device(device);
  const ops::QuantizedOut target = quantized_out(call, out, arguments, "out");
  return quantized_result(call, ops::quantize(call, source, arguments.options, target), arguments.block, out);
}

std::pair<py::object, py::object> pair_out(const Call& call, handle out) {
  if (out.is_none()) return {py::none(), py::none()};
  if (!(PyTuple_Check(out.ptr()) || PyList_Check(out.ptr())) || py::len(out) != 2)
    call.argument("out", out).refuse(false, "a pair of Quantized, such as an earlier result");
  return out.cast<std::pair<py::object, py::object>>();
}

py::tuple run_quantize_with_transpose(std::string_view function, handle x, handle fmt, handle block, handle rounding,
                                      handle rng, handle power_of_two, handle amax_floor, handle out, handle device,
                                      const Delayed& delayed, handle mx_rule) {
  Call call(function);
  const QuantizeArguments arguments(call, fmt, block, rounding, rng, power_of_two, amax_floor, delayed, mx_rule);
  const auto [first, second] = pair_out(call, out);
  const auto source = call.input("x", x);
  call.choose_device(device);
  const auto [direct, transposed] = ops::quantize_with_transpose(
      call, source, arguments.options,
      {quantized_out(call, first, arguments, "out[0]"), quantized_out(call, second, arguments, "out[1]")});
  return py::make_tuple(quantized_result(call, direct, arguments.block, first),
                        quantized_result(call, transposed, arguments.block, second));
}

// Without `copies_offsets`, the second result holds the caller's array of offsets, which must then stay as it is.
py::tuple run_quantize_groups(std::string_view function, handle x, handle fmt, handle block, handle rounding,
                              handle rng, handle power_of_two, handle amax_floor, handle out, handle device,
                              handle offsets, handle mx_rule, bool copies_offsets) {
  Call call(function);
  const QuantizeArguments arguments(call, fmt, block, rounding, rng, power_of_two, amax_floor, {}, mx_rule);
  const auto [first, second] = pair_out(call, out);
  const auto source = call.input("x", x), ends = call.integers("offsets", offsets);
  call.choose_device(device);

  QuantizeArguments stored = arguments;
  if (const ops::Block asked = arguments.options.block) {
    const auto [rows, columns] = ops::Grouping{ends, {}, *asked}.stored_block();
    stored.block = py::make_tuple(rows, columns);
  }
  py::object padded = py::none(), kept = py::none();
  if (!out.is_none()) {
    if (!is_grouped(second))
      call.argument("out[1]", second).refuse_type("a GroupedQuantized, such as an earlier result");
    if (!arguments.block.equal(second.attr("block")) || source.ndim() != 2 ||
        dims_of(second.attr("shape")) != source.transposed().shape)
      call.fail("out[1] is ", call.repr(second.ptr()), "; pass an earlier result for x's shape and the same block");
    padded = padded_of(call, "out[1]", second), kept = second.attr("offsets");
  }
  ops::Out kept_ends;
  if (copies_offsets)
    kept_ends = call.output(call.out(kept, "out[1].offsets"), ends.shape, *ends.item, "out[1].offsets");
  const auto [direct, transposed] = ops::quantize_groups(
      call, source, ends, arguments.options,
      {quantized_out(call, first, arguments, "out[0]"), quantized_out(call, padded, stored, "out[1]")}, kept_ends);

  const py::object whole = quantized_result(call, direct, arguments.block, first);
  padded = quantized_result(call, transposed, stored.block, padded);
  kept = kept_ends ? call.result(*kept_ends, kept) : py::reinterpret_borrow<py::object>(offsets);
  if (!out.is_none()) return py::make_tuple(whole, second);
  return py::make_tuple(
      whole, called(hooks().grouped_class, padded, kept, py::cast(source.transposed().shape), arguments.block));
}

void bind_history(py::module_& module) {
  using Words = py::array_t<int32_t, py::array::c_style>;
  module.attr("MOST_EARLIER_STEPS") = HistoryTail::kMaxDepth;
  module.def("pack_history", [](const Words& amaxes, std::optional<int32_t> current, float stale_ratio, int depth) {
    const auto words = ops::pack_history({{amaxes.data(), amaxes.data() + amaxes.size()}, current}, stale_ratio, depth);
    return Words(words.size(), words.data());
  });
  module.def("unpack_history", [](Words words) {
    const auto [amaxes, current] = ops::unpack_history({words.mutable_data(), size_t(words.size())});
    return std::pair(Words(amaxes.size(), amaxes.data()), current);
  });
  module.def("close_step", [](py::handle site, py::handle state) {
    Call call("DelayedScaling.update");
    call.run_at(site);
    call.launch(CloseStepOp{ops::history_of(call, state.ptr(), 0, 0)});
  });
}

}  // namespace

void bind_quantize(py::module_& module) {
  module.def("amax", [](py::handle x, py::handle out) {
    Call call("amax");
    const auto source = call.input("x", x);
    return call.result(ops::amax(call, source, call.out(out)), out);
  });
  module.def("quantize", run_quantize);
  module.def("quantize_with_transpose", run_quantize_with_transpose);
  module.def("hadamard_transpose", [](std::string_view function, handle x) {
    Call call(function);
    return call.result(ops::hadamard_transpose(call, call.input("x", x)));
  });
  module.def("quantize_groups", run_quantize_groups);
  module.def("dequantize_groups", [](handle self, handle dtype, handle out) {
    Call call("GroupedQuantized.dequantize");
    const DType to = Argument{"dequantize", "dtype", dtype}.dtype(kDTypesIn<WideTypes>);
    const ops::QuantizedView source = Quantized::from(padded_of(call, "self", self))->input(call);
    return call.result(ops::dequantize_groups(call, source, grouping_of(call, "self", self), to, call.out(out)), out);
  });
  module.def("dequantize", [](handle self, handle dtype, handle out) {
    Call call("Quantized.dequantize");
    const DType to = Argument{"dequantize", "dtype", dtype}.dtype(kDTypesIn<WideTypes>);
    const ops::QuantizedView source = Quantized::from(self).value().input(call);
    return call.result(ops::dequantize(call, source, to, call.out(out)), out);
  });

  // The shape of an array's scales, and the sides of its blocks. It raises if the array has too few axes.
  module.def("tiling", [](std::string_view function, std::string_view name, const ops::Dims& shape, ops::Block block) {
    ops::check_block(Call(function), block, name, shape);
    const ops::Tiling tiling(shape, block, shape.size() < 2);
    return std::pair(tiling.scale_shape, std::pair(tiling.grid.block_rows, tiling.grid.block_columns));
  });
  bind_history(module);
}

}  // namespace mixprec::bindings
