#include "ops/quantize.hpp"

#include <pybind11/numpy.h>

#include "bindings/ops/options.hpp"
#include "bindings/ops/quantized.hpp"
#include "numerics/amax_history.hpp"
#include "ops/amax_history.hpp"

namespace mixprec::bindings {
namespace {

// For delayed scaling: the DeviceState, the length of its history, the margin, and how many steps ago.
using Delayed = std::optional<std::tuple<py::object, int, int, int>>;

ops::QuantizeOptions quantize_options(Call& call, handle fmt, handle checked_block, handle rounding, handle rng,
                                      handle power_of_two, handle amax_floor, const Delayed& delayed) {
  const auto [state, length, margin, steps_ago] = delayed.value_or(Delayed::value_type());
  const DType dtype = call.argument("fmt", fmt).dtype(kDTypesIn<Fp8Types>);
  const double floor = call.argument("amax_floor", amax_floor).number(0);
  const ScaleRule rule = scale_rule(dtype, margin, floor, call.argument("power_of_two", power_of_two).flag());
  return {dtype, checked_block.cast<ops::Block>(), rule, call.rounding(rounding, rng), state.ptr(), steps_ago, length};
}

ops::QuantizedOut quantized_out(Call& call, handle out, handle block, const char* name) {
  if (out.is_none()) return std::nullopt;
  const std::optional<Quantized> parts = Quantized::from(out);
  if (!parts) call.argument(name, out).refuse_type("a Quantized, such as an earlier result");
  if (!parts->block.equal(block))
    call.fail(name, " has block ", call.repr(parts->block.ptr()), " but block is ", call.repr(block.ptr()),
              "; pass the same block");
  if (out.attr("_is_partial_view").cast<bool>())
    call.fail(name,
              " is a view that shares a scale with values outside it, which would change too; write into the whole "
              "Quantized, or make it with a scale for each row, as block=(1, -1) does");
  return {{*call.out(parts->data, ops::concat(name, ".data")), *call.out(parts->scale, ops::concat(name, ".scale")),
           block.cast<ops::Block>()}};
}

py::object quantized_result(Call& call, const ops::QuantizedView& result, const py::object& block, handle out) {
  if (out.is_none()) return Quantized{call.result(result.codes), call.result(result.scales), block}.to_python();
  const Quantized parts = *Quantized::from(out);
  call.result(result.codes, parts.data);
  call.result(result.scales, parts.scale);
  return py::reinterpret_borrow<py::object>(out);
}

py::object run_quantize(std::string_view function, handle x, handle fmt, handle block_argument, handle rounding,
                        handle rng, handle power_of_two, handle amax_floor, handle out, handle device,
                        const Delayed& delayed) {
  Call call(function);
  const py::object block = call.argument("block", block_argument).block();
  const auto options = quantize_options(call, fmt, block, rounding, rng, power_of_two, amax_floor, delayed);
  const auto source = call.input("x", x);
  call.choose_device(device);
  const ops::QuantizedOut target = quantized_out(call, out, block, "out");
  return quantized_result(call, ops::quantize(call, source, options, target), block, out);
}

py::tuple run_quantize_with_transpose(std::string_view function, handle x, handle fmt, handle block_argument,
                                      handle rounding, handle rng, handle power_of_two, handle amax_floor, handle out,
                                      handle device, const Delayed& delayed) {
  Call call(function);
  const py::object block = call.argument("block", block_argument).block();
  const auto options = quantize_options(call, fmt, block, rounding, rng, power_of_two, amax_floor, delayed);
  if (!out.is_none() && !((PyTuple_Check(out.ptr()) || PyList_Check(out.ptr())) && py::len(out) == 2))
    call.argument("out", out).refuse(false, "a pair of Quantized, such as an earlier result");
  const auto [first, second] = out.is_none() ? std::pair<py::object, py::object>(py::none(), py::none())
                                             : out.cast<std::pair<py::object, py::object>>();
  const auto source = call.input("x", x);
  call.choose_device(device);
  const auto [direct, transposed] = ops::quantize_with_transpose(
      call, source, options,
      {quantized_out(call, first, block, "out[0]"), quantized_out(call, second, block, "out[1]")});
  return py::make_tuple(quantized_result(call, direct, block, first),
                        quantized_result(call, transposed, block, second));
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
  module.def("dequantize", [](handle self, handle dtype, handle out) {
    Call call("Quantized.dequantize");
    const DType to = Argument{"dequantize", "dtype", dtype}.dtype(kDTypesIn<WideTypes>);
    const auto [data, scale, block] = Quantized::from(self).value();
    const ops::QuantizedView source{call.input("data", data), call.input("scale", scale), block.cast<ops::Block>()};
    return call.result(ops::dequantize(call, source, to, call.out(out)), out);
  });

  // The shape of an array's scales, and the sides of its blocks. It raises if the array has too few axes.
  module.def("tiling", [](std::string_view function, std::string_view name, const ops::Dims& shape, ops::Block block) {
    ops::check_block(Call(function), block, name, shape);
    const ops::Tiling tiling(shape, block, shape.size() < 2);
    return std::pair(tiling.scale_shape, std::pair(tiling.grid.block_rows, tiling.grid.block_columns));
  });
  // For Quantized's constructor. It returns the shape that the scales must be given.
  module.def("check_parts", [](const View& data, const View& scale, ops::Block block) {
    Call call("Quantized");
    ops::check_parts(call, {data, scale, block});
    return ops::scale_shape_of(data.shape, block);
  });
  module.def("check_unchanged",
             [](std::string_view function, std::string_view name, const View& data, const View& scale,
                ops::Block block) { ops::check_unchanged(Call(function), name, {data, scale, block}); });
  bind_history(module);
}

}  // namespace mixprec::bindings
