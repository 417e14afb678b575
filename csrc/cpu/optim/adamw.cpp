// The fused AdamW step. Each task reads and writes a tile of gradients, weights and moments in one pass.
#include "numerics/adamw.hpp"

#include "cpu/kernel_table.hpp"
#include "cpu/optim/multi_tensor_apply.hpp"
#include "cpu/simd/random_bits.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

template <DType kType>
MIXPREC_INLINE void round_quad(Quad& values) {
  char codes[kQuadElements * size_of(kType)];
  QuadWriter{codes, false}.put_values<kType, true>(values, {}, nullptr);
  MIXPREC_UNROLL
  for (int v = 0; v < kQuadVectors; ++v) values[v] = load_values<kType>(codes + v * kLanes * size_of(kType));
}

// Whether every value lies within `reach` float32 steps of its weight, and none is NaN.
MIXPREC_INLINE bool are_near(const Quad& values, const Quad& weights, uint32_t reach) {
  U32 farthest{};
  MIXPREC_UNROLL
  for (int v = 0; v < kQuadVectors; ++v) farthest = max(farthest, U32(values[v]) - U32(weights[v]) + reach);
  // A true comparison has every bit set, which is a NaN.
  return !any_nan(F32(farthest > 2 * reach), values[0] + values[1] + (values[2] + values[3]));
}

// Replaces 16-bit weights by the float32 ones that the step starts from.
template <bool kMaster, class Range>
MIXPREC_INLINE void widen_weights(const Parameter& p, Range quad, Quad& weights) {
  Quad extra, values;
  quad.load(p.extra, kMaster ? DType::kFp32 : DType::kBf16, extra);
  MIXPREC_UNROLL
  for (int v = 0; v < kQuadVectors; ++v) values[v] = kMaster ? extra[v] : weights[v] + extra[v];
  // Half an ulp of bf16 is 0x8000 float32 steps. A value closer than that rounds to its weight, so the usual case skips
  // the rounding. A master weight that is exactly a tie may round either way, and takes the slow path.
  if (p.target_type != DType::kBf16 || !are_near(values, weights, kMaster ? 0x7FFF : 0x8000)) {
    MIXPREC_UNROLL
    for (int v = 0; v < kQuadVectors; ++v) values[v] = implied_weight(kMaster, weights[v], extra[v]);
    p.target_type == DType::kBf16 ? round_quad<DType::kBf16>(values) : round_quad<DType::kFp16>(values);
    MIXPREC_UNROLL
    for (int v = 0; v < kQuadVectors; ++v) values[v] = full_weight(kMaster, weights[v], extra[v], values[v]);
  }
  MIXPREC_UNROLL
  for (int v = 0; v < kQuadVectors; ++v) weights[v] = values[v];
}

// The usual cases, with bf16 weights and gradients, are compiled separately, so that their loops do not branch on
// dtypes.
template <Parameter::Update kUpdate, DType kMoments>
struct Bf16Variant {
  static bool fits(const Parameter& p) {
    return p.update == kUpdate && p.moment_type == kMoments && p.target_type == DType::kBf16 &&
           p.gradient_type == DType::kBf16;
  }
  static void assume(Parameter& p) {
    p.update = kUpdate, p.moment_type = kMoments, p.target_type = p.gradient_type = DType::kBf16;
  }
};

struct GenericVariant {
  static bool fits(const Parameter&) { return true; }
  static void assume(Parameter&) {}
};

template <class Variant>
[[gnu::flatten]] void update_tile(const AdamOp& op, const TensorTile& tile) {
  // These are local copies, so the compiler knows that no store aliases them.
  Parameter p = op.list.tensors[tile.tensor];
  Variant::assume(p);
  const AdamCoefficients coefficients = op.coefficients[tile.tensor];
  const GradStats stats = *op.stats;
  const bool stores_gradients = op.stores_gradients;

  const auto buffer = [&](Parameter::Slot slot) {
    return RandomBitsBuffer(Rounding::kStochastic, op.philox_state(p, slot, coefficients.step));
  };
  RandomBitsBuffer buffers[] = {buffer(Parameter::kWeights), buffer(Parameter::kFirstMoment),
                                buffer(Parameter::kSecondMoment)};
  for (int done = 0; done < tile.count; done += kRun) {
    const int count = min(kRun, tile.count - done);
    const uint16_t* rand_bits[3] = {};
    for (int slot = 0; slot < 3; ++slot)
      if (slot == Parameter::kWeights ? p.update == Parameter::kStochastic : p.moment_type != DType::kFp32)
        rand_bits[slot] = buffers[slot].fill(tile.first + done, count);

    for_each_quad(tile.first + done, count, [&](auto quad, int i) __attribute__((flatten)) {
      const auto rand_bits_of = [&](Parameter::Slot slot) { return rand_bits[slot] ? rand_bits[slot] + i : nullptr; };
      const bool has_master = p.update == Parameter::kMaster;
      Quad gradients, weights, first, second, rest;
      quad.load(p.target, p.target_type, weights);
      if (has_master) widen_weights<true>(p, quad, weights);
      if (p.update == Parameter::kKahan) widen_weights<false>(p, quad, weights);
      quad.load(p.gradient, p.gradient_type, gradients);
      MIXPREC_UNROLL
      for (F32& gradient : gradients) gradient *= stats.unscale;
      if (stores_gradients) quad.store(p.gradient, p.gradient_type, gradients);
      quad.load(p.first_moment, p.moment_type, first);
      quad.load(p.second_moment, p.moment_type, second);
      MIXPREC_UNROLL
      for (int v = 0; v < kQuadVectors; ++v)
        adamw_update(coefficients, gradients[v] * stats.clip, weights[v], first[v], second[v]);

      quad.store(p.first_moment, p.moment_type, first, rand_bits_of(Parameter::kFirstMoment));
      quad.store(p.second_moment, p.moment_type, second, rand_bits_of(Parameter::kSecondMoment));
      quad.store(p.target, p.target_type, weights, rand_bits_of(Parameter::kWeights));
      if (has_master) quad.store(p.extra, DType::kFp32, weights);
      if (p.update == Parameter::kKahan) {
        quad.load(p.target, p.target_type, rest);
        MIXPREC_UNROLL
        for (int v = 0; v < kQuadVectors; ++v) rest[v] = weights[v] - rest[v];
        quad.store(p.extra, DType::kBf16, rest);
      }
    });
  }
}

template <class... Variants>
void update_with_first_variant(const AdamOp& op, const TensorTile& tile) {
  ((Variants::fits(op.list.tensors[tile.tensor]) && (update_tile<Variants>(op, tile), true)) || ...);
}

}  // namespace

void adamw(const AdamOp& op) {
  if (op.stats->found) return;
  parallel_for(op.list.count, 1024, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) op.coefficients[i] = op.begin_step(op.list.tensors[i]);
  });
  parallel_tiles(op.list, [&](const TensorTile& tile) {
    update_with_first_variant<Bf16Variant<Parameter::kMaster, DType::kFp32>,
                              Bf16Variant<Parameter::kKahan, DType::kFp32>,
                              Bf16Variant<Parameter::kStochastic, DType::kBf16>, GenericVariant>(op, tile);
  });
}

void store_word(const StoreWordOp& op) { *op.target = op.word; }

}  // namespace mixprec::cpu::MIXPREC_ISA
