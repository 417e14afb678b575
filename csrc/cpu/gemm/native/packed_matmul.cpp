// Cuts a product into tiles. A tile is one task: it sums all of K, and shares nothing that is written with another.
#include "cpu/gemm/native/crosswise.hpp"
#include "cpu/gemm/native/few_rows.hpp"
#include "cpu/gemm/native/many_rows.hpp"
#include "cpu/kernel_table.hpp"
#include "cpu/runtime/openmp_team.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

// Tiles start on whole strips of every kernel.
constexpr int kColumnMultiple = 48, kCrosswiseColumnMultiple = 2 * kPackedStep;
static_assert(kMostTileColumns % kCrosswiseColumnMultiple == 0);
static_assert(kMostTileColumns % kColumnMultiple == 0 && kColumnMultiple % kPanelRows == 0);

struct Schedule {
  int64_t tile_columns, tiles_per_band, tiles_per_task;
};

// Wide tiles load A less often, and narrow ones share the work out more evenly.
Schedule schedule_of(const PackedMatmulOp& op) {
  // Enough multiply-adds to pay for another thread. The pool's threads must be woken, and OpenMP's are spinning.
  const double task_products = OpenMpTeamScope::is_active() ? 3 << 16 : 1 << 21;
  constexpr int kDecodingRows = 3;  // Decoding a weight takes as long as multiplying it by so many rows.
  int64_t rows = 0;
  for (int64_t band = 0; band < op.band_count; ++band) rows += op.bands[band].rows + kDecodingRows;
  const double worthwhile_tasks = max(1.0, double(rows) * op.n * op.k / task_products);
  const int threads = get_num_threads();
  const bool may_be_narrow = !op.is_crosswise && rows <= (kFewRows + kDecodingRows) * op.band_count;
  const int tasks_per_thread = threads == 1 ? 1 : may_be_narrow ? 8 : 2;
  const int64_t tasks = min<double>(worthwhile_tasks, threads * tasks_per_thread);
  int64_t across = max(ceil_div(op.n, kMostTileColumns), ceil_div(tasks, op.band_count));
  if (op.band_count == 1 && across > threads) across = round_up(across, threads);
  const int64_t columns =
      round_up(ceil_div(op.n, across), op.is_crosswise ? kCrosswiseColumnMultiple : kColumnMultiple);
  across = ceil_div(op.n, columns);
  return {columns, across, max<int64_t>(1, op.band_count * across / worthwhile_tasks)};
}

void finish_zeros(const Tile& tile) {
  for (int64_t row = 0; row < tile.band.rows; ++row) {
    float zeros[kMostTileColumns] = {};
    finish_row(tile, row, zeros);
  }
}

template <class Weights>
bool has_scale_that_can_overflow(const Tile& tile) {
  const int64_t blocks = ceil_div(tile.op.k, tile.op.block_k);
  for (int column = 0; column < tile.columns; ++column) {
    const char* const scales = tile.scales(column);
    for (int64_t block = 0; block < blocks; ++block)
      if (Weights::can_overflow(scales + block * tile.op.scale_k_stride, tile.op.tensor_scale)) return true;
  }
  return false;
}

template <class Weights>
bool multiply(const PackedMatmulOp& op) {
  const Scratch<Weights> memory;
  Weights& weights = *memory;
  // As a task, it runs in the default floating-point environment.
  parallel_for(1, 1, [&](int64_t, int64_t) { weights.prepare(op); });
  const Schedule schedule = schedule_of(op);
  bool has_overflowed = false;
  parallel_for(op.band_count * schedule.tiles_per_band, schedule.tiles_per_task, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t first_column = index % schedule.tiles_per_band * schedule.tile_columns;
      const Tile tile{op, op.bands[index / schedule.tiles_per_band], first_column,
                      int(min(schedule.tile_columns, op.n - first_column))};
      if (!tile.band.codes) {
        finish_zeros(tile);
        continue;
      }
      const bool is_finite = op.is_crosswise              ? multiply_crosswise(weights, tile)
                             : tile.band.rows <= kFewRows ? multiply_few_rows(weights, tile)
                                                          : multiply_many_rows(weights, tile);
      if (!is_finite && has_scale_that_can_overflow<Weights>(tile))
        __atomic_store_n(&has_overflowed, true, __ATOMIC_RELAXED);
    }
  });
  return !has_overflowed;
}

}  // namespace

bool packed_matmul(const PackedMatmulOp& op) {
  bool is_done = false;
  if (op.format)
    visit_scheme(op.format->scheme, [&]<Scheme kScheme>() { is_done = multiply<ScaledWeights<kScheme>>(op); });
  else
    DTypeList<DType::kBf16, DType::kFp16>::visit(op.b_type,
                                                 [&]<DType kType>() { is_done = multiply<PlainWeights<kType>>(op); });
  return is_done;
}

}  // namespace mixprec::cpu::MIXPREC_ISA
