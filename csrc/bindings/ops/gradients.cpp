// A GradStats crosses as a View of its bytes.
#include "ops/optim/gradients.hpp"

#include "bindings/ops/tensor_list.hpp"
#include "ops/optim/alarms.hpp"
#include "ops/optim/loss_scaler.hpp"
#include "ops/optim/overlap.hpp"

namespace mixprec::bindings {
namespace {

bool can_write_gradients(OpenList& list, bool allows_float64) {
  if (allows_float64)
    ops::check_written_types(list.call, list.gradients, {DType::kFp64, DType::kFp32, DType::kBf16, DType::kFp16});
  else
    ops::check_written_types(list.call, list.gradients);
  return ops::can_write_in_place(list.call, list.gradients) &&
         !ops::any_overlap(list.call, list.weights, list.gradients);
}

View grad_stats_of(OpenList& list, double max_norm, py::handle scale, py::handle scaler, ops::OptimizerAlarm* alarm,
                   int first_number, py::handle other_squares, bool reads_gradients) {
  Call& call = list.call;
  const ops::GradStatsOptions options{
      max_norm,
      scale.is_none() ? nullptr : call.view("the scale", scale).as<float>(),
      scaler.is_none() ? nullptr : ops::scaler_state(call, scaler.ptr()),
      alarm ? alarm->for_kernel(call) : nullptr,
      first_number,
      other_squares.is_none() ? nullptr : call.view("the norm", other_squares).as<double>()};
  const auto entries = reads_gradients ? list.staged->entries_without_targets() : std::vector<TensorEntry>();
  return View(ops::unscale_check_norm(call, entries, options));
}

}  // namespace

void bind_gradients(py::module_& module) {
  using namespace py::literals;
  py::class_<OpenList>(module, "TensorList")
      .def_property_readonly("site", [](OpenList& list) { return list.call.site(); })
      .def("can_write_gradients", can_write_gradients, "allows_float64"_a)
      .def("mark_weights_written", [](OpenList& list) {
        for (const ops::TensorView& view : list.weights.views) list.call.mark_written(view);
      });
  module.def("gradient_list", [](std::string function, const LabelledArrays& gradients) {
    auto list = std::make_unique<OpenList>(function);
    list->gradients = list_input(list->call, gradients);
    ops::check_floats(list->call, list->gradients);
    list->staged.emplace(list->call, list->gradients.views, list->weights.views);
    return list;
  });

  module.def("unscale_check_norm", grad_stats_of, "tensors"_a, "max_norm"_a, py::kw_only(), "scale"_a = py::none(),
             "scaler"_a = py::none(), "alarm"_a = py::none(), "first_number"_a = 0, "other_squares"_a = py::none(),
             "reads_gradients"_a = true);
  module.def("grad_stats_field",
             [](const View& stats, std::string_view name) { return View(ops::grad_stats_field(stats, name)); });

  module.def("clip_grad_norm", [](const LabelledArrays& gradients, double max_norm) {
    Call call("clip_grad_norm");
    return View(ops::clip_grad_norm(call, list_input(call, gradients), max_norm));
  });
  module.def("accumulate", [](const LabelledArrays& totals, const LabelledArrays& gradients, double weight,
                              handle rounding, handle rng) {
    Call call("accumulate");
    if (rounding.is_none() && !rng.is_none())
      call.fail("rng is given but rounding is None; pass rounding='stochastic'");
    const auto mode = rounding.is_none() ? std::nullopt : std::optional(call.rounding(rounding, rng));
    if (py::len(totals.first) == 0) return;
    const ops::ListArgument targets = list_input(call, totals), sources = list_input(call, gradients);
    ops::accumulate(call, targets, sources, weight, mode);
    for (size_t i = 0; i < targets.views.size(); ++i) call.result_of(targets.views[i], sources.views[i]);
  });
  module.def("unscale", [](const LabelledArrays& gradients, py::handle scaler, int first_number) {
    Call call("LossScaler.unscale");
    const ops::ListArgument sources = list_input(call, gradients);
    const auto [unscaled, stats] = ops::unscale(call, sources, scaler.ptr(), first_number);
    py::list arrays;
    for (size_t i = 0; i < unscaled.size(); ++i) arrays.append(call.result_of(unscaled[i], sources.views[i]));
    return std::pair(arrays, View(stats));
  });

  module.def("find_overlap", [](const std::vector<const View*>& views, size_t written_count) {
    Call call("find_overlap");
    const auto [pair, work] =
        ops::find_overlap(call, std::vector<const ops::TensorView*>(views.begin(), views.end()), written_count);
    return std::pair(pair, work);
  });
}

}  // namespace mixprec::bindings
