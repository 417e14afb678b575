#include "numerics/adamw.hpp"

#include "cpu/kernels.hpp"
#include "cpu/lists.hpp"
#include "cpu/noise.hpp"

namespace mixprec::cpu::MIXPREC_LEVEL {
namespace {

void update_tile(const AdamOp& op, const ListTile& tile) {
  // Copies, which no store can alias.
  const Parameter p = op.list.tensors[tile.tensor];
  const AdamCoefficients coefficients = op.coefficients[tile.tensor];
  const Verdict verdict = *op.verdict;

  const auto buffer = [&](Parameter::Slot slot) {
    return NoiseBuffer(Rounding::kStochastic, op.noise(p, slot, coefficients.step));
  };
  NoiseBuffer buffers[] = {buffer(Parameter::kWeights), buffer(Parameter::kFirstMoment),
                           buffer(Parameter::kSecondMoment)};
  for (int done = 0; done < tile.count; done += kRun) {
    const int count = lesser(kRun, tile.count - done);
    const uint16_t* noise[3] = {};
    for (int slot = 0; slot < 3; ++slot)
      if (slot == Parameter::kWeights ? p.update == Parameter::kStochastic : p.moment_type != Type::kFp32)
        noise[slot] = buffers[slot].fill(tile.first + done, count);

    for_each_group(tile.first + done, count, [&](auto place, int i) __attribute__((flatten)) {
      const auto noise_of = [&](Parameter::Slot slot) { return noise[slot] ? noise[slot] + i : nullptr; };
      const bool has_master = p.update == Parameter::kMaster;
      Group gradients, weights, first, second, rest;
      place.load(p.gradient, p.gradient_type, gradients);
      place.load(has_master ? p.extra : p.target, has_master ? Type::kFp32 : p.target_type, weights);
      place.load(p.first_moment, p.moment_type, first);
      place.load(p.second_moment, p.moment_type, second);
      if (p.update == Parameter::kKahan) {
        place.load(p.extra, Type::kBf16, rest);
        MIXPREC_UNROLL
        for (int v = 0; v < kGroupVectors; ++v) weights[v] += rest[v];
      }
      MIXPREC_UNROLL
      for (int v = 0; v < kGroupVectors; ++v)
        adamw_update(coefficients, gradients[v] * verdict.unscale * verdict.clip, weights[v], first[v], second[v]);

      place.store(p.first_moment, p.moment_type, first, noise_of(Parameter::kFirstMoment));
      place.store(p.second_moment, p.moment_type, second, noise_of(Parameter::kSecondMoment));
      place.store(p.target, p.target_type, weights, noise_of(Parameter::kWeights));
      if (has_master) place.store(p.extra, Type::kFp32, weights);
      if (p.update == Parameter::kKahan) {
        place.load(p.target, p.target_type, rest);
        MIXPREC_UNROLL
        for (int v = 0; v < kGroupVectors; ++v) rest[v] = weights[v] - rest[v];
        place.store(p.extra, Type::kBf16, rest);
      }
    });
  }
}

}  // namespace

void adamw(const AdamOp& op) {
  if (op.verdict->found) return;
  parallel_for(op.list.count, 1024, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) op.coefficients[i] = op.begin_step(op.list.tensors[i]);
  });
  parallel_tiles(op.list, [&](const ListTile& tile) { update_tile(op, tile); });
}

void store_word(const StoreWordOp& op) { *op.target = op.word; }

}  // namespace mixprec::cpu::MIXPREC_LEVEL
