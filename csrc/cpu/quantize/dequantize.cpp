// Multiplies fp8 codes by their blocks' scales, a panel at a time. numerics/dequantize.hpp has the rule for overflow.
#include "numerics/dequantize.hpp"
#include "cpu/kernel_table.hpp"
#include "cpu/quantize/panels.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

template <DType kCodes, DType kTarget>
class Dequantizer {
 public:
  explicit Dequantizer(const DequantizeOp& op) : op_(op), largest_(format_of(op.target.type).max()) {}

  void operator()(const Panel& panel) {
    for (int64_t block = 0; block < panel.blocks; ++block)
      scales_[block] = op_.grid.scale(panel.batch, panel.down, panel.across + block);
    take_scales(scales_, panel.blocks, op_.grid.block_columns);
    for_each_run(op_.grid, panel, [&](int64_t position, int64_t count) { rescale_run(position, count); });
  }

  static void dequantize_tensor(const DequantizeOp& op) {
    parallel_for(op.grid.count(), kTaskElements, [&](int64_t begin, int64_t end) {
      Dequantizer worker(op);
      worker.take_scales(op.grid.scales, 1, kRun);
      for_each_run(op.target, begin, end,
                   [&](int64_t position, int64_t count) { worker.rescale_run(position, count); });
    });
  }

 private:
  void take_scales(const float* scales, int64_t blocks, int64_t block_columns) {
    factors_.spread(scales, blocks, block_columns);
    int outside = 0;
    for (int64_t block = 0; block < blocks; ++block) outside |= !stays_in_range(kCodes, scales[block], largest_);
    in_range_ = !outside;
  }

  void rescale_run(int64_t position, int64_t count) {
    if (in_range_)
      map_run(position, count, [](F32 code, F32 scale) { return code * scale; });
    else
      map_run(position, count, [largest = largest_](F32 code, F32 scale) { return dequantized(code, scale, largest); });
  }

  template <class Rescale>
  void map_run(int64_t position, int64_t count, Rescale rescale) {
    const auto rescale_quad = [factors = &factors_, rescale](const char* from, QuadWriter writer, int64_t i) {
      F32 values[kQuadVectors];
      factors->template load_quad<kCodes>(from, i, values, rescale);
      writer.put_values<kTarget, true>(values, {}, nullptr);
    };
    map_quads<1, size_of(kTarget)>(op_.codes.data + position, op_.target.data + position * size_of(kTarget), count,
                                   is_worth_streaming(op_.grid.count(), kTarget), rescale_quad);
  }

  const DequantizeOp& op_;
  const float largest_;
  bool in_range_;
  RunFactors factors_;
  float scales_[kRun];
};

// Rows that are shorter than a vector, and are one block each, are taken as the blocks of one long row.
DequantizeOp with_short_rows_joined(DequantizeOp op) {
  BlockGrid& grid = op.grid;
  if (grid.block_rows == 1 && grid.block_columns == grid.columns && grid.columns < kLanes)
    grid.columns *= grid.rows, grid.column_stride = grid.row_stride, grid.rows = 1;
  return op;
}

}  // namespace

void dequantize(const DequantizeOp& given) {
  const DequantizeOp op = with_short_rows_joined(given);
  Fp8Types::visit(op.codes.type, [&]<DType kCodes>() {
    WideTypes::visit(dequantized_storage(op.target.type), [&]<DType kTarget>() {
      using Worker = Dequantizer<kCodes, kTarget>;
      op.grid.is_one_block() ? Worker::dequantize_tensor(op) : parallel_panels<Worker>(op);
    });
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
