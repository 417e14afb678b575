// The counting kernels behind analyze, lost_updates and sum_error_bound.
#include "numerics/stats.hpp"

#include <bit>

#include "bindings/run.hpp"

namespace mixprec::bindings {
namespace {

void census(Where where, ElementsTuple source, int64_t count, const std::array<int64_t, 5>& limits, Address result) {
  const CensusOp op{unpack(source), count, std::bit_cast<CensusLimits>(limits), pointer<Census>(result)};
  MIXPREC_RUN(census, where, op);
}

void lost_updates(Where where, ElementsTuple weights, ElementsTuple updates, int64_t count, ValueRuleTuple to,
                  Address counts) {
  const LostUpdatesOp op{unpack(weights), unpack(updates), count, unpack(to), pointer<UpdateCounts>(counts)};
  MIXPREC_RUN(lost_updates, where, op);
}

void absolute(Where where, ElementsTuple source, Address target, int64_t count) {
  const AbsoluteOp op{unpack(source), pointer(target), count};
  MIXPREC_RUN(absolute, where, op);
}

}  // namespace

void bind_diagnosis(py::module_& module) {
  constexpr int kHead = sizeof(Census) / sizeof(int64_t);
  module.attr("CENSUS_WORDS") =
      py::dict(py::arg("float32") = kHead + kCensusBins<float>, py::arg("float64") = kHead + kCensusBins<double>);
  def_launch(module, "census", census);
  def_launch(module, "lost_updates", lost_updates);
  def_launch(module, "absolute", absolute);
}

}  // namespace mixprec::bindings
