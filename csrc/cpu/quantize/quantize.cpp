// Quantises to fp8. A panel's amaxes are found and it is then cast while it is still in cache, so memory is read once.
#include "cpu/kernel_table.hpp"
#include "cpu/quantize/quantizer.hpp"
#include "numerics/amax_history.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

struct PanelWorker {
  const QuantizeOp& op;
  Quantizer quantizer{op, op.grid};

  void operator()(const Panel& panel) {
    quantizer.measure(panel);
    quantizer.choose_scales(panel);
    const bool ends_row = panel.across + panel.blocks == op.grid.blocks_across();
    const int64_t next_panel = panel.columns + (ends_row ? (panel.rows - 1) * op.grid.columns : 0);
    for_each_run(op.grid, panel, [&](int64_t position, int64_t count) {
      quantizer.cast_run(position, count, op.codes.data + position, next_panel);
    });
  }
};

// The whole array is one block, so every thread takes part in both passes.
void quantize_tensor(const QuantizeOp& op) {
  const int32_t largest = tensor_amax(op);
  BlockGrid flat = op.grid;
  flat.block_columns = kRun;
  parallel_for(op.grid.count(), kTaskElements, [&](int64_t begin, int64_t end) {
    Quantizer quantizer(op, flat);
    quantizer.amaxes()[0] = largest;
    quantizer.choose_scales({.blocks = 1}, begin == 0);
    for_each_run(op.codes, begin, end, [&](int64_t position, int64_t count) {
      quantizer.cast_run(position, count, op.codes.data + position, kRun);
      quantizer.record({.blocks = 1, .position = position, .rows = 1, .columns = count});
    });
  });
}

}  // namespace

void quantize(const QuantizeOp& op) { op.grid.is_one_block() ? quantize_tensor(op) : parallel_panels<PanelWorker>(op); }

void close_step(const CloseStepOp& op) {
  AmaxHistory* history = op.history;
  HistoryTail* tail = HistoryTail::of(history);
  for (int i = tail->depth - 1; i >= 0; --i) tail->earlier()[i].largest = tail->shifted(*history, i);
  if (tail->is_stale(*history)) {
    empty_history(history, 0, 1);
  } else {
    history->close_step(history->largest_staying(0, 1));
  }
}

}  // namespace mixprec::cpu::MIXPREC_ISA
