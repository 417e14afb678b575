#include "cpu/quantize/quantizer.hpp"
#include "cpu/runtime/atomics.hpp"

#include "cpu/kernel_table.hpp"
#include "cpu/quantize/amax.hpp"
#include "cpu/quantize/quant_store.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

Quantizer::Quantizer(const QuantizeOp& op, const BlockGrid& grid)
    : op_(op), grid_(grid), rand_bits_(op.rounding, op.philox) {
  StoredTypes::visit(op.source.type, [&]<DType kSource>() {
    measure_ = measure_as<kSource>;
    Fp8Types::visit(op.codes.type, [&]<DType kCodes>() {
      cast_run_ =
          op.rounding == Rounding::kNearest ? cast_run_as<kSource, kCodes, true> : cast_run_as<kSource, kCodes, false>;
    });
  });
}

template <DType kSource>
void Quantizer::measure_as(Quantizer& self, const Panel& panel) {
  constexpr int kBytes = size_of(kSource);
  const int64_t width = self.grid_.block_columns;
  int32_t* const amaxes = self.amaxes_;
  memset(amaxes, 0, round_up(panel.blocks, kLanes) * sizeof(int32_t));
  for (int64_t row = 0; row < panel.rows; ++row) {
    poll_interrupt_in_round(row);
    const char* from = self.op_.source.data + (panel.position + row * self.grid_.columns) * kBytes;
    if (width == 1) {
      for (int64_t i = 0, left = panel.columns; left > 0; i += kLanes, left -= kLanes) {
        const F32 values = left >= kLanes ? load_values<kSource>(from + i * kBytes)
                                          : load_partial_values<kSource>(from + i * kBytes, left);
        store(amaxes + i, max(load<I32>(amaxes + i), magnitude_bits(values)));
      }
    } else if (width > kTaskElements) {  // The panel is one block, which can be as large as the array.
      for (int64_t i = 0; i < panel.columns; i += kTaskElements) {
        poll_interrupt();
        const int64_t count = min(kTaskElements, panel.columns - i);
        amaxes[0] = max(amaxes[0], largest_magnitude<kSource>(from + i * kBytes, count));
      }
    } else {
      for (int64_t block = 0, i = 0; block < panel.blocks; ++block, i += width)
        amaxes[block] =
            max(amaxes[block], largest_magnitude<kSource>(from + i * kBytes, min(width, panel.columns - i)));
    }
  }
}

void Quantizer::choose_scales(const Panel& panel, bool store_scales) {
  alignas(64) float all[kRun];
  for (int64_t block = 0; block < panel.blocks; block += kLanes) {
    const F32 multipliers = multiplier_for<F32>(load<I32>(amaxes_ + block), op_.scale_rule);
    store(all + block, multipliers);
    if (!store_scales) continue;
    const F32 scales = scale_for(multipliers);
    for (int i = 0; i < min<int64_t>(kLanes, panel.blocks - block); ++i)
      grid_.scale(panel.batch, panel.down, panel.across + block + i) = scales[i];
  }
  factors_.spread(all, panel.blocks, grid_.block_columns);
}

template <DType kSource, DType kCodes, bool kNearest>
void Quantizer::cast_run_as(Quantizer& self, int64_t position, int64_t count, char* codes, int64_t ahead) {
  constexpr int kBytes = size_of(kSource);
  constexpr CodeType kCode = kCodes == DType::kE4m3 ? CodeType::kE4m3 : CodeType::kE5m2;
  const auto cast_quad = [=, factors = &self.factors_, rand_bits = self.rand_bits_.fill(position, count)](
                             const char* from, QuadWriter writer, int64_t i) {
    for (int line = 0; line < kQuadElements * kBytes; line += 64)
      __builtin_prefetch(from + ahead * kBytes + line, 0, 2);
    F32 values[kQuadVectors];
    factors->template load_quad<kSource>(from, i, values,
                                         [](F32 x, F32 multiplier) { return unless_non_finite(x * multiplier, x); });
    store_quantized<kCode, kNearest>(writer.to, values, rand_bits + i);
  };
  map_quads<kBytes, 1>(self.op_.source.data + position * kBytes, codes, count, false, cast_quad);
}

void Quantizer::record(const Panel& panel) {
  if (!op_.history) return;
  measure(panel);
  atomic_max(op_.history->current, amaxes_[0]);
}

int32_t tensor_amax(const QuantizeOp& op) {
  if (const int32_t remembered = remembered_amax(op.history)) return remembered;
  float largest;
  amax({op.source, op.grid.count(), &largest});
  return magnitude_bits(largest);
}

}  // namespace mixprec::cpu::MIXPREC_ISA
