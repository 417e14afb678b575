#include "ops/optim/adamw.hpp"

#include "bindings/ops/tensor_list.hpp"
#include "ops/memory.hpp"
#include "ops/optim/alarms.hpp"
#include "ops/optim/gradients.hpp"
#include "ops/optim/loss_scaler.hpp"

namespace mixprec::bindings {
namespace {

// From the settings, the parameter's number, and a list of addresses: those of its step count, its two moments, and its
// master or remainder if it has one.
ops::ParameterState parameter_state(py::handle item) {
  const auto [settings, number, addresses] = item.cast<std::tuple<const ops::AdamSettings*, int64_t, py::list>>();
  std::array<char*, 4> arrays{};
  size_t count = 0;
  for (const py::handle address : addresses) arrays.at(count++) = pointer(Address(saturated_integer(address)));
  return {settings, number, reinterpret_cast<int64_t*>(arrays[0]), arrays[1], arrays[2], arrays[3]};
}

ops::ListArgument checked_weights(Call& call, const LabelledArrays& weights, const py::list& originals) {
  ops::ListArgument list = list_input(call, weights);
  std::vector<ops::TensorView> views;
  for (const py::handle view : originals) views.push_back(view.cast<const View&>());
  ops::check_weights(call, list, views);
  return list;
}

// A list, the state of each of its parameters, and the GradStats of the whole step on that list's device.
using UpdateArguments = std::tuple<OpenList*, py::list, const View*>;

// `scaler` is a DeviceState to update after the first list, with its alarms, or None.
void run_adamw(const std::vector<UpdateArguments>& lists, uint64_t seed, bool stores_gradients, py::handle scaler,
               ops::ScalerAlarms* alarms) {
  std::vector<ops::AdamUpdate> updates;
  for (const auto& [list, items, stats] : lists) {
    std::vector<ops::ParameterState> states;
    for (const py::handle item : items) states.push_back(parameter_state(item));
    updates.emplace_back(*list->staged, states, *stats);
  }
  Call& call = std::get<OpenList*>(lists.at(0))->call;
  std::optional<UpdateScaleOp> update_scale;
  if (!scaler.is_none())
    update_scale = {ops::scaler_state(call, scaler.ptr()),
                    ops::grad_stats_field(*std::get<const View*>(lists[0]), "found").data, sizeof(bool),
                    alarms->for_kernel(call)};

  // No Python code runs from here on, so Ctrl-C waits for the whole step.
  for (const ops::AdamUpdate& update : updates) update.run(seed, stores_gradients);
  if (update_scale) call.launch(*update_scale, ops::CtrlC::kWaits);
}

void bind_adam_settings(py::module_& module) {
  using namespace py::literals;
  py::enum_<Parameter::Update>(module, "WeightUpdate")
      .value("nearest", Parameter::kNearest)
      .value("master", Parameter::kMaster)
      .value("stochastic", Parameter::kStochastic)
      .value("kahan", Parameter::kKahan);
  py::class_<ops::AdamSettings>(module, "AdamSettings")
      .def(py::init([](double lr, double beta1, double beta2, double eps, double weight_decay, Parameter::Update update,
                       DType moments, Address lr_address, Address beta1_address, Address beta2_address) {
             return ops::AdamSettings{lr,
                                      beta1,
                                      beta2,
                                      eps,
                                      weight_decay,
                                      pointer<double>(lr_address),
                                      pointer<double>(beta1_address),
                                      pointer<double>(beta2_address),
                                      update,
                                      moments};
           }),
           "lr"_a, "beta1"_a, "beta2"_a, "eps"_a, "weight_decay"_a, "update"_a, "moments"_a, "lr_address"_a = 0,
           "beta1_address"_a = 0, "beta2_address"_a = 0);
}

}  // namespace

void bind_adamw(py::module_& module) {
  bind_adam_settings(module);
  module.attr("MOST_PARAMETERS") = ops::kMostParameters;
  module.attr("REMAINDER_FACTOR") = implied_weight(false, 0.0f, 1.0f);
  module.def("check_weights", [](std::string_view function, const LabelledArrays& weights) {
    Call call(function);
    ops::check_apart(call, checked_weights(call, weights, py::list()));
  });
  module.def("parameter_list", [](std::string function, const LabelledArrays& weights, const LabelledArrays& gradients,
                                  const py::list& originals, std::string_view tie_hint) {
    auto list = std::make_unique<OpenList>(function);
    list->weights = checked_weights(list->call, weights, originals);
    list->gradients = list_input(list->call, gradients);
    list->staged.emplace(ops::stage_parameters(list->call, list->weights, list->gradients, tie_hint));
    return list;
  });
  module.def("adamw", run_adamw);
  module.def("sync_masters",
             [](const LabelledArrays& weights, const py::list& originals, const std::vector<const View*>& extras) {
               Call call("AdamW.sync_master");
               const ops::ListArgument list = checked_weights(call, weights, originals);
               for (size_t i = 0; i < extras.size(); ++i)
                 if (extras[i]) ops::reset_extra(call, list.views.at(i), *extras[i]);
             });
  module.def("zeros", [](py::handle site, const ops::Dims& shape, DType dtype) {
    Call call("zeros");
    call.run_at(site);
    const ops::ItemType& item = ops::item_type(dtype);
    const auto view = call.allocate(call.library(), call.device(), shape, nullptr, item, ops::bytes_of(shape, item));
    call.clear(view);
    return View(view);
  });
  module.def("store_word", [](py::handle site, Address target, uint64_t word) {
    Call call("store_word");
    call.run_at(site);
    call.launch(StoreWordOp{pointer<uint64_t>(target), word});
  });
}

}  // namespace mixprec::bindings
