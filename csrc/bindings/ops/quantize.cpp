// A Quantized crosses as a tuple of its codes and its scales.
#include "ops/quantize.hpp"

#include <pybind11/numpy.h>

#include "bindings/ops/options.hpp"
#include "numerics/amax_history.hpp"
#include "ops/amax_history.hpp"

namespace mixprec::bindings {
namespace {

using QuantizedParts = std::optional<std::pair<py::object, py::object>>;
ops::QuantizedOut quantized_out(Call& call, const QuantizedParts& out, ops::Block block, const char* name) {
  if (!out) return std::nullopt;
  return {
      {*call.out(out->first, ops::concat(name, ".data")), *call.out(out->second, ops::concat(name, ".scale")), block}};
}

py::tuple quantized_result(Call& call, const ops::QuantizedView& result, const QuantizedParts& out) {
  return py::make_tuple(call.result(result.codes, out ? out->first : py::none()),
                        call.result(result.scales, out ? out->second : py::none()));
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
  module.def("quantize", [](std::string_view function, py::handle x, const ScalingArguments& scaling, ops::Block block,
                            const RoundingArguments& rounding, const HistoryArguments& history,
                            const QuantizedParts& out, py::handle device) {
    Call call(function);
    const auto source = call.input("x", x);
    call.choose_device(device);
    const auto options = quantize_options(scaling, block, call.rounding(rounding), history);
    return quantized_result(call, ops::quantize(call, source, options, quantized_out(call, out, block, "out")), out);
  });
  module.def("quantize_with_transpose", [](std::string_view function, py::handle x, const ScalingArguments& scaling,
                                           ops::Block block, const RoundingArguments& rounding,
                                           const HistoryArguments& history, const QuantizedParts& out,
                                           const QuantizedParts& transposed_out, py::handle device) {
    Call call(function);
    const auto source = call.input("x", x);
    call.choose_device(device);
    const auto [direct, transposed] = ops::quantize_with_transpose(
        call, source, quantize_options(scaling, block, call.rounding(rounding), history),
        {quantized_out(call, out, block, "out[0]"), quantized_out(call, transposed_out, block, "out[1]")});
    return py::make_tuple(quantized_result(call, direct, out), quantized_result(call, transposed, transposed_out));
  });
  module.def("dequantize", [](py::handle data, py::handle scale, ops::Block block, DType to, py::handle out) {
    Call call("Quantized.dequantize");
    const ops::QuantizedView source{call.input("data", data), call.input("scale", scale), block};
    return call.result(ops::dequantize(call, source, to, call.out(out)), out);
  });

  // The shape of an array's scales, and the sides of its blocks. It raises if the array has too few axes.
  module.def("tiling", [](std::string_view function, std::string_view name, const ops::Dims& shape, ops::Block block) {
    ops::check_block(Call(function), block, name, shape);
    const ops::Tiling tiling(shape, block, shape.size() < 2);
    return std::pair(tiling.scale_shape, std::pair(tiling.grid.block_rows, tiling.grid.block_columns));
  });
  module.def("check_same_place", [](std::string_view function, const View& data, const View& scale) {
    Call call(function);
    call.add_input("data", data);
    call.add_input("scale", scale);
  });
  module.def("check_unchanged",
             [](std::string_view function, std::string_view name, const View& data, const View& scale,
                ops::Block block) { ops::check_unchanged(Call(function), name, {data, scale, block}); });
  bind_history(module);
}

}  // namespace mixprec::bindings
