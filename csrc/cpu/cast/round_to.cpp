// Rounds values to any format, and stores them in their original dtype.
#include "cpu/kernel_table.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "cpu/simd/random_bits.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

template <DType kType, bool kNearest>
void round_range(const RoundOp& op, int64_t begin, int64_t end) {
  constexpr int kBytes = size_of(kType);
  RandomBitsBuffer buffer(op.to.rule.rounding, op.philox);
  for_each_run({op.target, kType}, begin, end, [&](int64_t first, int64_t count) {
    const auto round_quad = [=, to = op.to, rand_bits = buffer.fill(first, count)](const char* from, QuadWriter writer,
                                                                                   int64_t i) {
      if constexpr (kType == DType::kFp64) {
        MIXPREC_UNROLL
        for (int v = 0; v < 2 * kQuadVectors; ++v) {
          const I64 lanes = kNearest ? I64{} : load_wide_rand_bits(rand_bits + i + v * kLanes / 2);
          writer.put(v, I32(round_value<kNearest>(load<F64>(from + v * kVectorBytes), to, lanes)));
        }
      } else {
        F32 values[kQuadVectors];
        I32 highest{};
        MIXPREC_UNROLL
        for (int v = 0; v < kQuadVectors; ++v) {
          values[v] = load_values<kType>(from + v * kLanes * kBytes);
          highest = max(highest, magnitude_bits(values[v]));
        }
        const auto round_all = [&]<bool kInRange>() {
          MIXPREC_UNROLL
          for (int v = 0; v < kQuadVectors; ++v)
            values[v] = round_value<kNearest, kInRange>(values[v], to,
                                                        kNearest ? I32{} : load_halves(rand_bits + i + v * kLanes));
        };
        // Most quads can skip the handling of overflow and NaN. Rounding to nearest is limited by memory even with it.
        if (!kNearest && max_lane(highest) <= bit_cast<int32_t>(float(to.largest)))
          round_all.template operator()<true>();
        else
          round_all.template operator()<false>();
        writer.put_values<kType, true>(values, {}, nullptr);
      }
    };
    map_quads<kBytes, kBytes>(op.source.data + first * kBytes, op.target + first * kBytes, count,
                              is_worth_streaming(op.count, kType), round_quad);
  });
}

}  // namespace

void round_to(const RoundOp& op) {
  StoredTypes::visit(op.source.type, [&]<DType kType>() {
    const auto kernel =
        op.to.rule.rounding == Rounding::kNearest ? round_range<kType, true> : round_range<kType, false>;
    parallel_for(op.count, kTaskElements, [&](int64_t begin, int64_t end) { kernel(op, begin, end); });
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
