#include "numerics/adamw.hpp"

#include "cpu/kernel_table.hpp"
#include "cpu/optim/multi_tensor_apply.hpp"
#include "cpu/simd/random_bits.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

template <DType kType>
MIXPREC_INLINE void round_group(Group& values) {
  char codes[kQuadElements * size_of(kType)];
  QuadWriter{codes, false}.put_values<kType, true>(values, {}, nullptr);
  MIXPREC_UNROLL
  for (int v = 0; v < kQuadVectors; ++v) values[v] = load_values<kType>(codes + v * kLanes * size_of(kType));
}

// Whether every value lies within `reach` float32 steps of its weight, and none is NaN.
MIXPREC_INLINE bool are_near(const Group& values, const Group& weights, uint32_t reach) {
  U32 farthest{};
  MIXPREC_UNROLL
  for (int v = 0; v < kQuadVectors; ++v) farthest = max(farthest, U32(values[v]) - U32(weights[v]) + reach);
  // A true comparison has every bit set, which is a NaN.
  return !any_nan(F32(farthest > 2 * reach), values[0] + values[1] + (values[2] + values[3]));
}

// Replaces 16-bit weights by the float32 ones that the step starts from.
template <bool kMaster, class Place>
MIXPREC_INLINE void widen_weights(const Parameter& p, Place place, Group& weights) {
  Group extra, values;
  place.load(p.extra, kMaster ? DType::kFp32 : DType::kBf16, extra);
  MIXPREC_UNROLL
  for (int v = 0; v < kQuadVectors; ++v) values[v] = kMaster ? extra[v] : weights[v] + extra[v];
  // Half an ulp of bf16 is 0x8000 steps, so the usual case needs no rounding. A master's tie may round either way.
  if (p.target_type != DType::kBf16 || !are_near(values, weights, kMaster ? 0x7FFF : 0x8000)) {
    MIXPREC_UNROLL
    for (int v = 0; v < kQuadVectors; ++v) values[v] = implied_weight(kMaster, weights[v], extra[v]);
    p.target_type == DType::kBf16 ? round_group<DType::kBf16>(values) : round_group<DType::kFp16>(values);
    MIXPREC_UNROLL
    for (int v = 0; v < kQuadVectors; ++v) values[v] = full_weight(kMaster, weights[v], extra[v], values[v]);
  }
  MIXPREC_UNROLL
  for (int v = 0; v < kQuadVectors; ++v) weights[v] = values[v];
}

// The usual forms, with bf16 weights and gradients, are compiled apart, which spares each group its branches on them.
template <Parameter::Update kUpdate, DType kMoments>
struct UsualForm {
  static bool fits(const Parameter& p) {
    return p.update == kUpdate && p.moment_type == kMoments && p.target_type == DType::kBf16 &&
           p.gradient_type == DType::kBf16;
  }
  static void assume(Parameter& p) {
    p.update = kUpdate, p.moment_type = kMoments, p.target_type = p.gradient_type = DType::kBf16;
  }
};

struct AnyForm {
  static bool fits(const Parameter&) { return true; }
  static void assume(Parameter&) {}
};

template <class Form>
[[gnu::flatten]] void update_tile(const AdamOp& op, const ListTile& tile) {
  // Copies, which no store can alias.
  Parameter p = op.list.tensors[tile.tensor];
  Form::assume(p);
  const AdamCoefficients coefficients = op.coefficients[tile.tensor];
  const GradStats stats = *op.stats;
  const bool stores_gradients = op.stores_gradients;

  const auto buffer = [&](Parameter::Slot slot) {
    return NoiseBuffer(Rounding::kStochastic, op.noise(p, slot, coefficients.step));
  };
  NoiseBuffer buffers[] = {buffer(Parameter::kWeights), buffer(Parameter::kFirstMoment),
                           buffer(Parameter::kSecondMoment)};
  for (int done = 0; done < tile.count; done += kRun) {
    const int count = min(kRun, tile.count - done);
    const uint16_t* noise[3] = {};
    for (int slot = 0; slot < 3; ++slot)
      if (slot == Parameter::kWeights ? p.update == Parameter::kStochastic : p.moment_type != DType::kFp32)
        noise[slot] = buffers[slot].fill(tile.first + done, count);

    for_each_group(tile.first + done, count, [&](auto place, int i) __attribute__((flatten)) {
      const auto noise_of = [&](Parameter::Slot slot) { return noise[slot] ? noise[slot] + i : nullptr; };
      const bool has_master = p.update == Parameter::kMaster;
      Group gradients, weights, first, second, rest;
      place.load(p.target, p.target_type, weights);
      if (has_master) widen_weights<true>(p, place, weights);
      if (p.update == Parameter::kKahan) widen_weights<false>(p, place, weights);
      place.load(p.gradient, p.gradient_type, gradients);
      MIXPREC_UNROLL
      for (F32& gradient : gradients) gradient *= stats.unscale;
      if (stores_gradients) place.store(p.gradient, p.gradient_type, gradients);
      place.load(p.first_moment, p.moment_type, first);
      place.load(p.second_moment, p.moment_type, second);
      MIXPREC_UNROLL
      for (int v = 0; v < kQuadVectors; ++v)
        adamw_update(coefficients, gradients[v] * stats.clip, weights[v], first[v], second[v]);

      place.store(p.first_moment, p.moment_type, first, noise_of(Parameter::kFirstMoment));
      place.store(p.second_moment, p.moment_type, second, noise_of(Parameter::kSecondMoment));
      place.store(p.target, p.target_type, weights, noise_of(Parameter::kWeights));
      if (has_master) place.store(p.extra, DType::kFp32, weights);
      if (p.update == Parameter::kKahan) {
        place.load(p.target, p.target_type, rest);
        MIXPREC_UNROLL
        for (int v = 0; v < kQuadVectors; ++v) rest[v] = weights[v] - rest[v];
        place.store(p.extra, DType::kBf16, rest);
      }
    });
  }
}

template <class... Forms>
void update_in_first_form(const AdamOp& op, const ListTile& tile) {
  ((Forms::fits(op.list.tensors[tile.tensor]) && (update_tile<Forms>(op, tile), true)) || ...);
}

}  // namespace

void adamw(const AdamOp& op) {
  if (op.stats->found) return;
  parallel_for(op.list.count, 1024, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) op.coefficients[i] = op.begin_step(op.list.tensors[i]);
  });
  parallel_tiles(op.list, [&](const ListTile& tile) {
    update_in_first_form<UsualForm<Parameter::kMaster, DType::kFp32>, UsualForm<Parameter::kKahan, DType::kFp32>,
                         UsualForm<Parameter::kStochastic, DType::kBf16>, AnyForm>(op, tile);
  });
}

void store_word(const StoreWordOp& op) { *op.target = op.word; }

}  // namespace mixprec::cpu::MIXPREC_ISA
