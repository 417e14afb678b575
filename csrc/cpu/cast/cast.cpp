// Casts between dtypes. Each task converts its elements a quad at a time, with the rounding of numerics/rounding.hpp.
#include "cpu/kernel_table.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "cpu/simd/random_bits.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

// float64 is rounded in its own width: going through float32 would round twice.
template <DType kTarget, bool kNearest>
MIXPREC_INLINE I32 encode_doubles(const char* from, RoundingRule rule, const uint16_t* rand_bits) {
  const I64 low_rand_bits = kNearest ? I64{} : load_wide_rand_bits(rand_bits);
  const I64 high_rand_bits = kNearest ? I64{} : load_wide_rand_bits(rand_bits + kLanes / 2);
  return pack_words(encode<kNearest>(load<F64>(from), format_of(kTarget), rule, low_rand_bits),
                    encode<kNearest>(load<F64>(from + kVectorBytes), format_of(kTarget), rule, high_rand_bits));
}

template <DType kSource, DType kTarget, bool kNearest>
void cast_range(const CastOp& op, int64_t begin, int64_t end) {
  constexpr int kSourceBytes = size_of(kSource), kTargetBytes = size_of(kTarget);
  RandomBitsBuffer buffer(kNearest ? Rounding::kNearest : op.rule.rounding, op.philox);
  for_each_run(op.target, begin, end, [&](int64_t first, int64_t count) {
    const auto cast_quad = [=, rule = op.rule, rand_bits = buffer.fill(first, count)](const char* from,
                                                                                      QuadWriter writer, int64_t i) {
      if constexpr (kSource == DType::kFp64) {
        I32 codes[kQuadVectors];
        MIXPREC_UNROLL
        for (int v = 0; v < kQuadVectors; ++v)
          codes[v] =
              encode_doubles<kTarget, kNearest>(from + v * kLanes * kSourceBytes, rule, rand_bits + i + v * kLanes);
        writer.put_codes<kTarget>(codes);
      } else {
        F32 values[kQuadVectors];
        MIXPREC_UNROLL
        for (int v = 0; v < kQuadVectors; ++v) values[v] = load_values<kSource>(from + v * kLanes * kSourceBytes);
        writer.put_values<kTarget, kNearest>(values, rule, rand_bits + i);
      }
    };
    map_quads<kSourceBytes, kTargetBytes>(op.source.data + first * kSourceBytes, op.target.data + first * kTargetBytes,
                                          count, is_worth_streaming(op.count, kTarget), cast_quad);
  });
}

}  // namespace

void cast(const CastOp& op) {
  void (*kernel)(const CastOp&, int64_t, int64_t) = nullptr;
  StoredTypes::visit(op.source.type, [&]<DType kSource>() {
    CastTargets::visit(op.target.type, [&]<DType kTarget>() {
      kernel = op.rule.rounding == Rounding::kNearest ? cast_range<kSource, kTarget, true>
                                                      : cast_range<kSource, kTarget, is_exact(kSource, kTarget)>;
    });
  });
  parallel_for(op.count, kTaskElements, [&](int64_t begin, int64_t end) { kernel(op, begin, end); });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
