// The passes over gradients that come before an optimiser step, and the loss scaler's updates. The norm is summed in
// the order that numerics/gradients.hpp defines, so it has the GPU's bits.
#include "cpu/kernel_table.hpp"
#include "cpu/optim/multi_tensor_apply.hpp"
#include "cpu/simd/random_bits.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

constexpr int kWidth = kLanes / 2;

// Returns the pairwise sum of `count` lanes, and overwrites them. `count` is a power of two.
double pairwise_total(double* lanes, int count) {
  for (; count > kWidth; count /= 2)
    for (int i = 0; i < count; i += 2 * kWidth) {
      const F64 a = load<F64>(lanes + i), b = load<F64>(lanes + i + kWidth);
      store(lanes + i / 2, shuffle<even_lane>(a, b) + shuffle<odd_lane>(a, b));
    }
  for (; count > 1; count /= 2)
    for (int i = 0; i < count; i += 2) lanes[i / 2] = lanes[i] + lanes[i + 1];
  return lanes[0];
}

}  // namespace

void unscale_check_norm(const UnscaleCheckNormOp& op) {
  parallel_tiles(op.list, [&](const TensorTile& tile) {
    const TensorEntry tensor = op.list.tensors[tile.tensor];
    const float unscale = op.unscale();
    const int lane_count = kNormLaneBytes / size_of(tensor.gradient_type);
    alignas(64) double lanes[kNormLaneBytes / 2];
    // A short tile leaves lanes of zeros, which add nothing.
    const int used = min(lane_count, max(1 << ceil_log2(tile.count), kQuadElements));
    memset(lanes, 0, used * sizeof(double));
    for_each_quad(tile.first, tile.count, [&](auto quad, int i) {
      Quad values;
      quad.load(tensor.gradient, tensor.gradient_type, values);
      double* to = lanes + (i & (lane_count - 1));
      MIXPREC_UNROLL
      for (F32& value : values) {
        value *= unscale;
        const F64 low = widen<0>(value), high = widen<1>(value);
        store(to, load<F64>(to) + low * low);
        store(to + kWidth, load<F64>(to + kWidth) + high * high);
        to += kLanes;
      }
      if (tensor.target) quad.store(tensor.target, DType::kFp32, values);
    });
    op.put_tile(tile.number, tile.tensor, pairwise_total(lanes, used));
  });

  // This is a task so that it runs in the default floating-point environment.
  parallel_for(1, 1, [&](int64_t, int64_t) {
    alignas(64) double lanes[kNormLanes] = {};
    memset(op.stats->flags(), 0, op.list.count * sizeof(int32_t));
    for (int64_t tile = 0, tiles = op.list.tiles(); tile < tiles; ++tile)
      op.take_tile(op.tile_squares[tile], lanes[tile % kNormLanes]);
    op.finalize(pairwise_total(lanes, kNormLanes));
  });
}

void multi_tensor_scale(const MultiTensorScaleOp& op) {
  if (op.stats && bit_cast<int32_t>(op.stats->clip) == bit_cast<int32_t>(1.0f)) return;
  const float factor = op.stats ? op.stats->clip : op.weight;
  parallel_tiles(op.list, [&](const TensorTile& tile) {
    const TensorEntry tensor = op.list.tensors[tile.tensor];
    const auto scale = [&](int64_t first, int count, const uint16_t* rand_bits) {
      for_each_quad(first, count, [=, adds = !op.stats, rule = RoundingRule{op.rounding}](auto quad, int i) {
        Quad values, totals = {};
        quad.load(tensor.gradient, tensor.gradient_type, values);
        if (adds) quad.load(tensor.target, tensor.target_type, totals);
        MIXPREC_UNROLL
        for (int v = 0; v < kQuadVectors; ++v) values[v] = adds ? totals[v] + values[v] * factor : values[v] * factor;
        quad.store(tensor.target, tensor.target_type, values, rand_bits ? rand_bits + i : nullptr, rule);
      });
    };
    if (op.rounding == Rounding::kNearest || tensor.target_type == DType::kFp32)
      return scale(tile.first, tile.count, nullptr);
    RandomBitsBuffer buffer(op.rounding, op.philox[tile.tensor]);
    for (int done = 0; done < tile.count; done += kRun) {
      const int count = min<int>(tile.count - done, kRun);
      scale(tile.first + done, count, buffer.fill(tile.first + done, count));
    }
  });
}

void update_scale(const UpdateScaleOp& op) {
  parallel_for(1, 1, [&](int64_t, int64_t) { op.run(); });
}

void scale_loss(const ScaleLossOp& op) {
  parallel_for(op.count, kTaskElements, [&](int64_t begin, int64_t end) {
    bool finite = true;
    for (int64_t i = begin; i < end; ++i) finite &= op.run(i);
    if (!finite) __atomic_store_n(&op.state->loss_not_finite, 1, __ATOMIC_RELAXED);
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
