// exp, log, pow and the squared error. Inputs are widened to float32 in L1 a segment at a time, and results are rounded
// once as they are stored.
#include "cpu/kernel_table.hpp"
#include "cpu/rowwise/floats.hpp"
#include "cpu/rowwise/output.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "numerics/rowwise/squared_error.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

// A segment is short enough that the loads, arithmetic and stores of neighbouring segments overlap.
constexpr int kSegment = 512;

// The inputs of one segment, as float32.
template <int kInputs>
class Inputs {
 public:
  MIXPREC_INLINE Inputs(const ElementwiseOp& op, int64_t first, int count)
      : ahead_{{op.x, first + kRun}, {op.target, first + kRun}} {
    widen(op.x, first, count, buffers_[0].values);
    if constexpr (kInputs > 1) widen(op.target, first, count, buffers_[1].values);
    if constexpr (kInputs > 2) widen(op.dloss.as_elements(), first, count, buffers_[2].values);
  }

  MIXPREC_INLINE float* first() { return buffers_[0].values; }

  MIXPREC_INLINE void fetch(int i) const {
    ahead_[0].fetch(i);
    if (kInputs > 1) ahead_[1].fetch(i);
  }

  template <class F>
  MIXPREC_INLINE F32 apply(const F& f, int i) const {
    return [&]<int... kIndex>(LaneIndices<kIndex...>) {
      return f(load<F32>(buffers_[kIndex].values + i)...);
    }(MakeLaneIndices<kInputs>{});
  }

 private:
  Lookahead ahead_[2];
  FloatBuffer<kSegment> buffers_[kInputs];
};

template <int kInputs = 1, class F>
void map_each(const ElementwiseOp& op, F function) {
  const Output output(op.out, op.count);
  parallel_for(op.count, kTaskElements, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    const F f = function;  // Stores of floats could alias what `function` captured, but not this copy.
    for_each_run(op.out, begin, end, [&](int64_t run, int64_t run_count) {
      for (int64_t first = run; first < run + run_count; first += kSegment) {
        const int count = min<int64_t>(kSegment, run + run_count - first);
        Inputs<kInputs> inputs(op, first, count);
        float* out = inputs.first();
        for (int i = 0; i < count; i += kLanes) {
          inputs.fetch(i);
          store(out + i, inputs.apply(f, i));
        }
        output.write(out, first, count);
      }
    });
  });
}

void power(const ElementwiseOp& op) {
  const Power p(op.exponent);
  switch (p.form()) {
    case Power::Form::kWhole: return map_each(op, [p](F32 x) { return p.whole(x); });
    case Power::Form::kRoot: return map_each(op, [p](F32 x) { return p.root(x); });
    case Power::Form::kGeneral: return map_each(op, [p](F32 x) { return p.general(x); });
  }
}

void total_squared_error(const ElementwiseOp& op) {
  const int64_t tasks = ceil_div(op.count, kTaskElements);
  const HeapArray<double> sums(tasks);
  parallel_for(op.count, kTaskElements, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    double sum = 0;
    for (int64_t first = begin; first < end; first += kSegment) {
      const int count = min<int64_t>(kSegment, end - first);
      const Inputs<2> inputs(op, first, count);
      const auto error = [](F32 x, F32 target) { return squared_error(x, target); };
      sum += reduce<Sum>(count, [&](int i) { return terms(inputs.apply(error, i)); }, inputs)[0];
    }
    sums[begin / kTaskElements] = sum;
  });
  // This is a task so that it runs in the default floating-point environment.
  parallel_for(1, 1, [&](int64_t, int64_t) {
    double total = 0;
    for (int64_t task = 0; task < tasks; ++task) total += sums[task];
    store(op.out.data, canonicalize_nan(float(op.reduction == Reduction::kMean ? total / op.count : total)));
  });
}

void squared_error_backward(const ElementwiseOp& op) {
  const float slope = squared_error_slope(op);
  if (op.dloss.each)
    return map_each<3>(op,
                       [=](F32 x, F32 target, F32 dloss) { return squared_error_gradient(x, target, dloss, slope); });
  map_each<2>(
      op, [=, dloss = op.dloss.at(0)](F32 x, F32 target) { return squared_error_gradient(x, target, dloss, slope); });
}

void to_float64(const ElementwiseOp& op) {
  const float* from = reinterpret_cast<const float*>(op.x.data);
  double* to = reinterpret_cast<double*>(op.out.data);
  parallel_for(op.count, kTaskElements, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) to[i] = canonicalize_nan<double>(from[i]);
  });
}

}  // namespace

void elementwise(const ElementwiseOp& op) {
  switch (op.function) {
    case ElementwiseFunction::kExp:
      if (is_half(op.out.type)) return map_each(op, [](F32 x) { return coarse_exponential(x); });
      return map_each(op, [](F32 x) { return exponential(x); });
    case ElementwiseFunction::kLog: return map_each(op, [](F32 x) { return logarithm(x); });
    case ElementwiseFunction::kPow: return power(op);
    case ElementwiseFunction::kSquaredError:
      if (op.reduction != Reduction::kNone) return total_squared_error(op);
      return map_each<2>(op, [](F32 x, F32 target) { return squared_error(x, target); });
    case ElementwiseFunction::kSquaredErrorBackward: return squared_error_backward(op);
    case ElementwiseFunction::kToFloat64: return to_float64(op);
  }
}

}  // namespace mixprec::cpu::MIXPREC_ISA
