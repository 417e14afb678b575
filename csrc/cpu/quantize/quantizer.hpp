// The steps of quantising a panel: find its blocks' amaxes, turn them into scales, and cast.
#pragma once

#include "cpu/quantize/panels.hpp"
#include "cpu/simd/random_bits.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

// One thread's buffers for one grid.
class Quantizer {
 public:
  Quantizer(const QuantizeOp& op, const BlockGrid& grid);

  // The amax of each block of a panel. `measure` fills them, or the caller does; `choose_scales` reads them.
  int32_t* amaxes() { return amaxes_; }
  void measure(const Panel& panel) { measure_(*this, panel); }
  void choose_scales(const Panel& panel, bool store_scales = true);

  // Casts a run, and prefetches the elements that lie `ahead` of it. Memory would otherwise be idle during the cast.
  void cast_run(int64_t position, int64_t count, char* codes, int64_t ahead) {
    cast_run_(*this, position, count, codes, ahead);
  }

  // Merges a panel's amax into the amax of the history's current step.
  void record(const Panel& panel);

 private:
  template <DType kSource>
  static void measure_as(Quantizer& self, const Panel& panel);
  template <DType kSource, DType kCodes, bool kNearest>
  static void cast_run_as(Quantizer& self, int64_t position, int64_t count, char* codes, int64_t ahead);

  const QuantizeOp& op_;
  const BlockGrid& grid_;
  void (*measure_)(Quantizer&, const Panel&);
  void (*cast_run_)(Quantizer&, int64_t, int64_t, char*, int64_t);
  RandomBitsBuffer rand_bits_;
  RunFactors factors_;
  alignas(64) int32_t amaxes_[kRun] = {};
};

// The amax for a per-tensor scale. It comes from the history if that holds one, and otherwise from the array.
int32_t tensor_amax(const QuantizeOp& op);

}  // namespace mixprec::cpu::MIXPREC_ISA
