// Decodes the block and integer formats, a run of a row at a time. numerics/quant_format.hpp has the arithmetic.
#include "cpu/kernel_table.hpp"
#include "cpu/quantize/block_factors.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "ops/params/block_quantize.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

template <Scheme kScheme>
class Dequantizer {
 public:
  explicit Dequantizer(const BlockDequantizeOp& op)
      : stack_(op.source),
        target_(op.target),
        largest_(format_of(op.target.type).max()),
        tensor_scale_(kHasTensorScale<kScheme> ? *stack_.tensor_scale : 1.0f) {}

  void run(int64_t batch, int64_t row, int64_t column, int64_t count) {
    const bool in_range = stays_in_range<kScheme>(load_scales(batch, row, column, count), tensor_scale_, largest_);
    const char* codes = stack_.row_codes(batch, row) + column * bits_of(kCode) / 8;
    if constexpr (bits_of(kCode) == 4) codes = unpacked(reinterpret_cast<const uint8_t*>(codes), count);
    const BlockFactors::Reader scales = factors_.reader(column, count, stack_.block_columns);
    const int64_t position = (batch * stack_.rows + row) * stack_.columns + column;
    WideTypes::visit(dequantized_storage(target_.type), [&]<DType kTarget>() {
      const auto rescale_run = [&](auto rescale) {
        const auto rescale_quad = [scales, rescale](const char* from, QuadWriter writer, int64_t i) {
          F32 values[kQuadVectors];
          MIXPREC_UNROLL
          for (int v = 0; v < kQuadVectors; ++v)
            values[v] = rescale(decode_code<kCode, F32>(load_bytes(from + v * kLanes)), scales.at(i + v * kLanes));
          writer.put_values<kTarget, true>(values, {}, nullptr);
        };
        map_quads<1, size_of(kTarget)>(codes, target_.data + position * size_of(kTarget), count,
                                       is_worth_streaming(stack_.batches * stack_.rows * stack_.columns, kTarget),
                                       rescale_quad);
      };
      const float tensor = tensor_scale_, largest = largest_;
      if (in_range)
        rescale_run([=](F32 code, F32 scale) { return plain_value<kScheme>(code, scale, tensor); });
      else
        rescale_run([=](F32 code, F32 scale) { return narrowed_value<kScheme>(code, scale, tensor, largest); });
    });
  }

 private:
  static constexpr CodeType kCode = kCodeOf<kScheme>;
  static constexpr ScaleType kScale = kScaleOf<kScheme>;

  // Decodes the scales of a run, and returns the largest magnitude among them.
  float load_scales(int64_t batch, int64_t row, int64_t column, int64_t count) {
    const int64_t width = stack_.block_columns, blocks = ceil_div(column % width + count, width);
    const int64_t stride = stack_.column_stride;
    const char* const from = stack_.scale(batch, row / stack_.block_rows, column / width);
    I32 largest{};
    for (int64_t block = 0; block < blocks; block += kLanes) {
      I32 stored{};
      if (stride == size_of(kScale) && block + kLanes <= blocks) {
        stored = size_of(kScale) == 1 ? load_bytes(from + block) : load<I32>(from + block * stride);
      } else {
        for (int i = 0; i < min<int64_t>(kLanes, blocks - block); ++i) {
          const char* const scale = from + (block + i) * stride;
          stored[i] = size_of(kScale) == 1 ? load<uint8_t>(scale) : load<int32_t>(scale);
        }
      }
      const F32 scales = decode_scale<kScale, F32>(stored);
      store(factors_.per_block() + block, scales);
      largest = max(largest, magnitude_bits(scales));
    }
    return bit_cast<float>(max_lane(largest));
  }

  const char* unpacked(const uint8_t* __restrict pairs, int64_t count) {
    for (int64_t i = 0; i < (count + 1) / 2; ++i) unpacked_[i] = (pairs[i] | pairs[i] << 4) & 0x0F0F;
    return reinterpret_cast<const char*>(unpacked_);
  }

  const CodedStack& stack_;
  const Elements target_;
  const float largest_, tensor_scale_;
  BlockFactors factors_;
  alignas(64) uint16_t unpacked_[kRun / 2];
};

}  // namespace

void block_dequantize(const BlockDequantizeOp& op) {
  const CodedStack& stack = op.source;
  const int64_t runs = ceil_div(stack.columns, kRun), grain = 2 * kTaskElements / min<int64_t>(stack.columns, kRun);
  visit_scheme<kFirstBlockScheme>(op.scheme, [&]<Scheme kScheme>() {
    parallel_for(stack.batches * stack.rows * runs, grain, [&](int64_t begin, int64_t end) {
      Dequantizer<kScheme> worker(op);
      for (int64_t index = begin; index < end; ++index) {
        const int64_t line = index / runs, column = index % runs * kRun;
        worker.run(line / stack.rows, line % stack.rows, column, min<int64_t>(kRun, stack.columns - column));
      }
      finish_streaming();
    });
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
