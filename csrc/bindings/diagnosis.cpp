// The counting kernels behind analyze, lost_updates and sum_error_bound.
#include "numerics/stats.hpp"

#include <bit>

#include "bindings/run.hpp"

namespace mixprec::bindings {
namespace {

void exponent_histogram(Where where, ElementsTuple source, int64_t count, const std::array<int64_t, 5>& limits,
                        Address result) {
  const ExponentHistogramOp op{unpack(source), count, std::bit_cast<HistogramLimits>(limits),
                               pointer<ExponentHistogram>(result)};
  MIXPREC_RUN(exponent_histogram, where, op);
}

void lost_updates(Where where, ElementsTuple weights, ElementsTuple updates, int64_t count, ValueRuleTuple to,
                  Address counts) {
  const LostUpdatesOp op{unpack(weights), unpack(updates), count, unpack(to), pointer<UpdateCounts>(counts)};
  MIXPREC_RUN(lost_updates, where, op);
}

void elementwise_abs(Where where, ElementsTuple source, Address target, int64_t count) {
  const AbsOp op{unpack(source), pointer(target), count};
  MIXPREC_RUN(elementwise_abs, where, op);
}

}  // namespace

void bind_diagnosis(py::module_& module) {
  constexpr int kHead = sizeof(ExponentHistogram) / sizeof(int64_t);
  module.attr("HISTOGRAM_WORDS") =
      py::dict(py::arg("float32") = kHead + kHistogramBins<float>, py::arg("float64") = kHead + kHistogramBins<double>);
  def_launch(module, "exponent_histogram", exponent_histogram);
  def_launch(module, "lost_updates", lost_updates);
  def_launch(module, "elementwise_abs", elementwise_abs);
}

}  // namespace mixprec::bindings
