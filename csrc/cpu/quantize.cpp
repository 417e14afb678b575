// A strip is measured and then cast while it is still in cache, so memory is read once.
#include "cpu/amax.hpp"
#include "cpu/kernels.hpp"
#include "cpu/noise.hpp"
#include "cpu/strips.hpp"

namespace mixprec::cpu::MIXPREC_LEVEL {
namespace {

template <Type kSource, Type kCodes, bool kNearest>
class Quantizer {
 public:
  explicit Quantizer(const QuantizeOp& op) : op_(op), noise_(op.rounding, op.noise) {}

  void operator()(const Strip& strip) {
    measure(strip);
    for (int64_t block = 0; block < strip.blocks; block += kLanes) {
      const F32 multipliers = multiplier_for<F32>(load<I32>(amax_ + block), op_.scale_rule);
      const F32 scales = scale_for(multipliers);
      store(multipliers_ + block, multipliers);
      for (int i = 0; i < lesser<int64_t>(kLanes, strip.blocks - block); ++i)
        op_.grid.scale(strip.batch, strip.down, strip.across + block + i) = scales[i];
    }
    factors_.spread(multipliers_, strip.blocks, op_.grid.block_columns);
    const bool ends_row = strip.across + strip.blocks == op_.grid.blocks_across();
    const int64_t next_strip = strip.columns + (ends_row ? (strip.rows - 1) * op_.grid.columns : 0);
    for_each_run(op_.grid, strip, [&](int64_t position, int64_t count) { cast_run(position, count, next_strip); });
  }

  // The whole array is one block, so every thread takes part in both passes.
  static void quantize_tensor(const QuantizeOp& op) {
    float largest, multiplier;
    amax({op.source, op.grid.count(), &largest});
    parallel_for(1, 1, [&](int64_t, int64_t) {  // A task, for the default floating-point environment.
      multiplier = multiplier_for<float>(magnitude_bits(largest), op.scale_rule);
      *op.grid.scales = scale_for(multiplier);
    });
    parallel_for(op.grid.count(), kTaskElements, [&](int64_t begin, int64_t end) {
      Quantizer worker(op);
      worker.factors_.spread(&multiplier, 1, kRun);
      for_each_run(op.codes, begin, end,
                   [&](int64_t position, int64_t count) { worker.cast_run(position, count, kRun); });
    });
  }

 private:
  static constexpr int kBytes = size_of(kSource);

  void measure(const Strip& strip) {
    const int64_t width = op_.grid.block_columns;
    memset(amax_, 0, round_up(strip.blocks, kLanes) * sizeof(int32_t));
    for (int64_t row = 0; row < strip.rows; ++row) {
      const char* from = op_.source.data + (strip.position + row * op_.grid.columns) * kBytes;
      if (width == 1) {
        for (int64_t i = 0, left = strip.columns; left > 0; i += kLanes, left -= kLanes) {
          const F32 values = left >= kLanes ? load_values<kSource>(from + i * kBytes)
                                            : load_some_values<kSource>(from + i * kBytes, left);
          store(amax_ + i, greater(load<I32>(amax_ + i), magnitude_bits(values)));
        }
      } else {
        for (int64_t block = 0, i = 0; block < strip.blocks; ++block, i += width)
          amax_[block] =
              greater(amax_[block], largest_magnitude<kSource>(from + i * kBytes, lesser(width, strip.columns - i)));
      }
    }
  }

  // The elements `ahead` of these are fetched meanwhile; memory would otherwise idle until they are measured.
  void cast_run(int64_t position, int64_t count, int64_t ahead) {
    // Every overflow saturates, so toward-zero differs from stochastic only in its noise.
    constexpr RoundingRule kRule{kNearest ? Rounding::kNearest : Rounding::kStochastic, true};
    const auto cast_group = [=, factors = &factors_, noise = noise_.fill(position, count)](
                                const char* from, GroupWriter writer, int64_t i) {
      for (int line = 0; line < kGroup * kBytes; line += 64) __builtin_prefetch(from + ahead * kBytes + line, 0, 2);
      F32 values[kGroupVectors];
      factors->template load_group<kSource>(from, i, values, [](F32 x, F32 multiplier) { return x * multiplier; });
      writer.put_values<kCodes, kNearest>(values, kRule, noise + i);
    };
    map_groups<kBytes, 1>(op_.source.data + position * kBytes, op_.codes.data + position, count, false, cast_group);
  }

  const QuantizeOp& op_;
  NoiseBuffer noise_;
  RunFactors factors_;
  alignas(64) int32_t amax_[kRun];
  alignas(64) float multipliers_[kRun];
};

template <class Worker>
void run(const QuantizeOp& op) {
  op.grid.is_one_block() ? Worker::quantize_tensor(op) : parallel_strips<Worker>(op);
}

}  // namespace

void quantize(const QuantizeOp& op) {
  StoredTypes::visit(op.source.type, [&]<Type kSource>() {
    Fp8Types::visit(op.codes.type, [&]<Type kCodes>() {
      op.rounding == Rounding::kNearest ? run<Quantizer<kSource, kCodes, true>>(op)
                                        : run<Quantizer<kSource, kCodes, false>>(op);
    });
  });
}

}  // namespace mixprec::cpu::MIXPREC_LEVEL
