// A ScalerState crosses as an array of int64 words, or as the DeviceState that holds them.
#include "ops/optim/loss_scaler.hpp"

#include <pybind11/numpy.h>

#include "bindings/call.hpp"
#include "ops/optim/alarms.hpp"

namespace mixprec::bindings {
namespace {

void bind_alarms(py::module_& module) {
  module.attr("TENSOR_NUMBERS") = ops::kTensorNumbers;
  module.attr("SKIPS_BEFORE_ALARM") = ScalerState::kLongFall;
  py::enum_<ScalerState::Alarm>(module, "ScalerAlarm")
      .value("loss_not_finite", ScalerState::kLossNotFinite)
      .value("at_floor", ScalerState::kAtFloor)
      .value("falling", ScalerState::kFalling);
  py::class_<ops::ScalerAlarms>(module, "ScalerAlarms")
      .def(py::init())
      .def("reset", &ops::ScalerAlarms::reset)
      .def("poll", [](ops::ScalerAlarms& alarms) -> py::object {
        const auto raised = alarms.poll();
        return raised ? py::object(py::make_tuple(raised->alarm, raised->step, raised->culprit)) : py::none();
      });
  py::class_<ops::OptimizerAlarm>(module, "OptimizerAlarm").def(py::init()).def("poll", &ops::OptimizerAlarm::poll);
}

void bind_scaler_state(py::module_& module) {
  using namespace py::literals;
  using StateWords = py::array_t<int64_t, py::array::c_style>;
  static_assert(sizeof(ScalerState) % sizeof(int64_t) == 0);

  module.attr("OPEN_STEP_FIELDS") = py::dict("culprit"_a = ScalerState::kNobody, "loss_not_finite"_a = 0);
  py::enum_<ScaleChange::Cause>(module, "ScaleChangeCause")
      .value("growth", ScaleChange::kGrowth)
      .value("gradient", ScaleChange::kGradient)
      .value("loss", ScaleChange::kLoss);
  module.def(
      "new_scaler_state",
      [](double scale, double min_scale, double growth_factor, double backoff_factor, int interval, int tracker) {
        StateWords words(sizeof(ScalerState) / sizeof(int64_t));
        new (words.mutable_data())
            ScalerState(ops::new_scaler_state(scale, min_scale, growth_factor, backoff_factor, interval, tracker));
        return words;
      },
      "scale"_a, "min_scale"_a, "growth_factor"_a, "backoff_factor"_a, "growth_interval"_a, "growth_tracker"_a);
  module.def("scaler_field",
             [](const View& state, std::string_view name) { return View(ops::scaler_field(state, name)); });
  module.def("scale_history", [](const StateWords& words) {
    py::list changes;
    for (const ScaleChange& change : ops::scale_history(*reinterpret_cast<const ScalerState*>(words.data())))
      changes.append(py::make_tuple(change.step, change.before, change.after, change.cause, change.culprit));
    return changes;
  });
}

}  // namespace

void bind_loss_scaler(py::module_& module) {
  bind_alarms(module);
  bind_scaler_state(module);
  module.def("scale_loss", [](py::handle loss, py::handle scaler, py::handle out) {
    Call call("LossScaler.scale_loss");
    const auto source = call.input("loss", loss);
    return call.result(ops::scale_loss(call, source, scaler.ptr(), call.out(out)), out);
  });
  // `found` is a bool, or a View of one element on the site's device.
  module.def("update_scale", [](py::handle site, py::handle scaler, ops::ScalerAlarms& alarms, py::handle found) {
    Call call("LossScaler.update");
    call.run_at(site);
    const View* flag = PyBool_Check(found.ptr()) ? nullptr : found.cast<const View*>();
    call.launch(UpdateScaleOp{ops::scaler_state(call, scaler.ptr()), flag ? flag->data : nullptr,
                              flag ? int(flag->item_bytes()) : found.ptr() == Py_True, alarms.for_kernel(call)});
  });
}

}  // namespace mixprec::bindings
