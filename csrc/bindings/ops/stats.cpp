// The arrays of one call share a library and a device. A dict of them has their names in messages as its keys.
#include "ops/stats.hpp"

#include "bindings/call.hpp"

namespace mixprec::bindings {
namespace {

// The array's name, the array, and the two fields of its HistogramLimits.
using HistogramArguments = std::tuple<std::string, py::object, std::array<int64_t, HistogramLimits::kThresholds>,
                                      std::array<int64_t, HistogramLimits::kCuts>>;

py::list run_exponent_histograms(const std::vector<HistogramArguments>& arguments) {
  using namespace py::literals;
  Call call("analyze");
  std::vector<ops::HistogramInput> inputs;
  for (const auto& [name, x, thresholds, cuts] : arguments) {
    HistogramLimits limits;
    std::ranges::copy(thresholds, limits.thresholds);
    std::ranges::copy(cuts, limits.cuts);
    inputs.push_back({name, call.input(name, x), limits});
  }
  py::list histograms;
  for (const auto& [reaching, smallest, largest, nonfinite, bins] : ops::exponent_histograms(call, inputs))
    histograms.append(py::dict("reaching"_a = reaching, "smallest"_a = smallest, "largest"_a = largest,
                               "nonfinite"_a = nonfinite, "bins"_a = as_numpy(bins)));
  return histograms;
}

// `updates` is a dict in the order of `weights`, or one number. It returns how many are not zero, and how many are
// lost.
std::pair<int64_t, int64_t> run_lost_updates(const py::dict& weights, py::handle updates, ops::ValueFormat format) {
  Call call("lost_updates");
  const auto inputs_of = [&](const py::dict& arrays) {
    ops::ListArgument list{{}, [arrays](size_t i) { return py::list(arrays)[i].cast<std::string>(); }};
    for (const auto [name, array] : arrays) list.views.push_back(call.input(name.cast<std::string>(), array));
    return list;
  };
  const auto stored = inputs_of(weights);
  const UpdateCounts counts = py::isinstance<py::dict>(updates)
                                  ? ops::lost_updates(call, stored, inputs_of(updates.cast<py::dict>()), format)
                                  : ops::lost_updates(call, stored, call.view("updates", updates), format);
  return {counts.nonzero, counts.lost};
}

}  // namespace

void bind_stats(py::module_& module) {
  module.def("exponent_histograms", run_exponent_histograms);
  module.def("lost_updates", run_lost_updates);
  module.def("magnitudes", [](py::handle x) {
    Call call("sum_error_bound");
    return View(ops::magnitudes(call, call.input("x", x)));
  });
}

}  // namespace mixprec::bindings
