// Runs a program of numerics/rowwise/row.hpp on every row.
//
// Short rows are widened to float32 a tile of rows at a time, and stay in L1 through all their passes. A long row is
// cut into pieces of at most kRun columns, which each pass widens again, from L2 after the first pass. If long rows are
// few, threads share each pass. Either way a piece is reduced in float32, and the pieces are then reduced in order, in
// float64.
//
// Widening into a buffer leaves memory idle. bf16 widens with one shift, so it is read in place, without a buffer,
// wherever that is worth a second copy of the code: in long rows, and in programs with little arithmetic. For the same
// reason a long row that is read in place is also rounded straight into a bf16 output.
#pragma once

#include "cpu/rowwise/output.hpp"
#include "cpu/rowwise/weights.hpp"
#include "cpu/runtime/scratch.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

constexpr int kTile = 4096;  // The longest row that counts as short.
// The longest row for which sum_and_keep stores its values. Longer rows recompute them.
constexpr int kMaxKept = 1 << 18;
constexpr int kMaxTerms = 4;

template <DType kType>
struct Values {
  const char* data;

  MIXPREC_INLINE Values(const void* array, int64_t first)
      : data(static_cast<const char*>(array) + first * size_of(kType)) {}
  MIXPREC_INLINE F32 operator[](int64_t i) const { return load_values<kType>(data + i * size_of(kType)); }
};

MIXPREC_INLINE bool reads_bf16(const RowwiseOp& op) { return op.x.type == DType::kBf16 && op.dy.type == DType::kBf16; }

// The addresses of one piece's inputs and outputs.
template <DType kType>
struct PieceData {
  Values<kType> x, dy;        // `dy` is arbitrary in a program that does not read it.
  float *kept, *out;          // `kept` may be null. Any two of x, kept and out may be the same.
  Lookahead next_x, next_dy;  // x is prefetched while summing and dy while writing, to spread the load.
  QuadWriter direct = {};     // If its address is not null, results go through it and not to `out`.

  static constexpr bool kIsInPlace = kType == DType::kBf16;
};

template <class ReduceOp, int kSize>
class PieceTotals {
 public:
  MIXPREC_INLINE PieceTotals() {
    for (double& total : totals_) total = ReduceOp::kIdentity;
  }

  MIXPREC_INLINE void add(const float* piece) {
    for (int t = 0; t < kSize; ++t) totals_[t] = ReduceOp::combine(totals_[t], double(piece[t]));
  }

  MIXPREC_INLINE Terms<float, kSize> result() const {
    Terms<float, kSize> rounded;
    for (int t = 0; t < kSize; ++t) rounded[t] = totals_[t];
    return rounded;
  }

 private:
  double totals_[kSize];
};

// Which inputs a pass over a long row must load, and whether it has results to store.
struct PassNeeds {
  bool x, dy, out, takes_direct = false;
};

// The pieces of a short row, which is already in L1.
template <class Weights, DType kType>
struct ShortPieces {
  static constexpr bool kAlwaysKeeps = true;

  const Weights& weights;
  int64_t first;  // The flat index of the row's first element.
  Values<kType> x, dy;
  float* out;
  const RowwiseOp& op;

  template <class ReduceOp, class Body>
  MIXPREC_INLINE auto pass(PassNeeds, Body body) const {
    const auto visit = [&](int64_t i) {
      const Piece piece = weights.piece(i);
      const int64_t at = piece.first, next = first + at + kTile;
      return body(i, piece,
                  PieceData<kType>{{x.data, at}, {dy.data, at}, out + at, out + at, {op.x, next}, {op.dy, next}});
    };
    PieceTotals<ReduceOp, decltype(visit(0))::kSize> totals;
    for (int64_t i = 0;; ++i) {
      const auto result = visit(i);
      if (weights.pieces() == 1) return result;
      totals.add(result.values);
      if (i + 1 == weights.pieces()) return totals.result();
    }
  }
};

template <class Weights>
struct LongPieces {
  static constexpr bool kAlwaysKeeps = false;

  const Weights& weights;
  int64_t first;
  float* kept;     // Room for the row's kept values, or null.
  float* results;  // Room for kMaxTerms results per piece if threads share the row, and otherwise null.
  const RowwiseOp& op;
  const Output& output;

  template <class ReduceOp, class Body>
  MIXPREC_INLINE auto pass(PassNeeds needs, Body body) const {
    const auto visit = [&](int64_t i) __attribute__((noinline, flatten)) {
      const Body local = body;  // Stores of floats could alias what `body` captured, but not this copy.
      const Piece piece = weights.piece(i);
      const int64_t at = first + piece.first, next = at + (results || op.columns > kMaxKept ? kTile : op.columns);
      FloatBuffer<kRun> x, dy;
      const bool in_place = needs.x && reads_bf16(op) && piece.count % kLanes == 0;
      const QuadWriter direct = in_place && needs.takes_direct ? output.direct(at, piece.count) : QuadWriter{};
      const auto run = [&]<DType kType>(Values<kType> xs, Values<kType> dys) {
        float* kept_piece = kept ? kept + piece.first : nullptr;
        return local(i, piece, PieceData<kType>{xs, dys, kept_piece, x.values, {op.x, next}, {op.dy, next}, direct});
      };
      const auto result = [&] {
        if (in_place) return run(Values<DType::kBf16>(op.x.data, at), {needs.dy ? op.dy.data : op.x.data, at});
        if (needs.x) widen(op.x, at, piece.count, x.values);
        if (needs.dy) widen(op.dy, at, piece.count, dy.values);
        return run(Values<DType::kFp32>(x.values, 0), {dy.values, 0});
      }();
      if (needs.out && !direct.to) output.write(x.values, at, piece.count);
      return result;
    };
    constexpr int kSize = decltype(visit(0))::kSize;
    static_assert(kSize <= kMaxTerms);
    if (results) {
      parallel_for(weights.pieces(), kTaskElements / kRun, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) memcpy(results + i * kSize, visit(i).values, kSize * sizeof(float));
        finish_streaming();
      });
    }
    PieceTotals<ReduceOp, kSize> totals;
    for (int64_t i = 0; i < weights.pieces(); ++i) {
      poll_interrupt_in_round(i);
      totals.add(results ? results + i * kSize : visit(i).values);
    }
    return totals.result();
  }
};

template <class Program, class Pieces>
class Row {
 public:
  MIXPREC_INLINE Row(const Pieces& pieces, int64_t task, int64_t index) : pieces_(pieces), task_(task), index_(index) {}

  MIXPREC_INLINE int64_t index() const { return index_; }
  MIXPREC_INLINE bool is_leader() const { return true; }
  MIXPREC_INLINE bool any(bool vote) const { return vote; }
  MIXPREC_INLINE void mark(int64_t column) { marked_ = column; }

  MIXPREC_INLINE float max() const {
    return pass<Max>({true, false, false}, [](int count, const auto&, auto, auto cell_at) {
      return reduce<Max>(count, [&](int i) { return terms(cell_at(i).x); });
    })[0];
  }

  template <class F>
  MIXPREC_INLINE auto sum(F f) const {
    return pass<Sum>({true, Program::kReadsDy, false}, [f](int count, const auto& data, auto, auto cell_at) {
      return reduce<Sum>(count, [&](int i) { return f(cell_at(i)); }, data.next_x);
    });
  }

  template <class F>
  MIXPREC_INLINE float sum_and_keep(F f) const {
    return pass<Sum>({true, Program::kReadsDy, false}, [f](int count, const auto& data, auto, auto cell_at) {
      const auto keep = [&, to = data.kept ? data.kept : data.out](int i) {
        const F32 value = f(cell_at(i));
        store(to + i, value);
        return terms(value);
      };
      return reduce<Sum>(count, keep, data.next_x);
    })[0];
  }

  template <class F>
  MIXPREC_INLINE void write(F f) const {
    pass<Sum>({true, Program::kReadsDy, true, true}, [f](int count, const auto& data, auto, auto cell_at) {
      int i = 0;
      for (; data.kIsInPlace && i + kQuadElements <= count; i += kQuadElements) {
        F32 values[kQuadVectors];
        MIXPREC_UNROLL
        for (int v = 0; v < kQuadVectors; ++v) {
          if (Program::kReadsDy && v * kLanes % 32 == 0) data.next_dy.fetch(i + v * kLanes);
          values[v] = f(cell_at(i + v * kLanes));
        }
        if (const QuadWriter writer = data.direct; writer.to) {
          QuadWriter{writer.to + 2 * i, writer.streaming}.put_values<DType::kBf16, true>(values, {}, nullptr);
        } else {
          MIXPREC_UNROLL
          for (int v = 0; v < kQuadVectors; ++v) store(data.out + i + v * kLanes, values[v]);
        }
      }
      for (; i < count; i += kLanes) {
        if (Program::kReadsDy) data.next_dy.fetch(i);
        store(data.out + i, f(cell_at(i)));
      }
      return terms(0.0f);
    });
  }

  template <class F, class G>
  MIXPREC_INLINE void write_kept(F f, G g) const {
    if constexpr (!Pieces::kAlwaysKeeps)
      if (!pieces_.kept) return write([f, g](Cell<F32> cell) { return g(cell, f(cell)); });
    pass<Sum>({false, false, true}, [g](int count, const auto& data, auto, auto cell_at) {
      for (int i = 0; i < count; i += kLanes) store(data.out + i, g(cell_at(i), load<F32>(data.kept + i)));
      return terms(0.0f);
    });
  }

  template <class F>
  MIXPREC_INLINE void write_with_wgrad(F f) const {
    pass<Sum>({true, true, true}, [f](int count, const auto& data, auto part, auto cell_at) {
      part.accumulate_wgrad(count, [&](int i) {
        data.next_dy.fetch(i);
        const Cell<F32> cell = cell_at(i);
        const auto results = f(cell);
        store(data.out + i, results[0]);
        return terms(cell.dy * results[1], cell.dy);
      });
      return terms(0.0f);
    });
  }

 private:
  // Calls body(count, data, part, cell_at) for each piece, and reduces the results. `part` is the piece's weights.
  template <class ReduceOp, class Body>
  MIXPREC_INLINE auto pass(PassNeeds needs, Body body) const {
    return pieces_.template pass<ReduceOp>(needs, [this, body](int64_t number, Piece piece, auto data) {
      const auto part = pieces_.weights.part(task_, index_, number);
      const I32 to_mark =
          int32_t(mixprec::max<int64_t>(-1, min<int64_t>(marked_ - piece.first, kRun))) - lane_indices();
      return body(piece.count, data, part, [&](int i) {
        Cell<F32> cell{data.x[i], Program::kReadsDy ? data.dy[i] : F32{}, {}, {}, to_mark == i};
        part.fill(cell, i);
        return cell;
      });
    });
  }

  Pieces pieces_;
  int64_t task_, index_, marked_ = -1;
};

// With a kType of bf16, rows are read in place, and must consist of whole vectors.
template <class Program, DType kType, class Weights>
[[gnu::noinline, gnu::flatten]] void run_short_rows(const RowwiseOp& op, const Weights& weights, const Output& output,
                                                    int64_t begin, int64_t end) {
  const int64_t tile_rows = max<int64_t>(1, kRun / op.columns), task = begin / weights.task_rows();
  const Scratch<FloatBuffer<kTile>[3]> scratch;
  auto &x = (*scratch)[0], &dy = (*scratch)[1], &spare = (*scratch)[2];
  // Results overwrite x, which saves room in L1, unless a piece's last vector would run into the next piece.
  float* out = weights.has_whole_vectors() || (tile_rows == 1 && op.norm.spatial <= 1) ? x.values : spare.values;
  for (int64_t row = begin, tiles = 0; row < end;) {
    poll_interrupt_in_round(tiles++);
    const int64_t first = row * op.columns, count = min(tile_rows, end - row) * op.columns;
    Values<kType> xs(x.values, 0), dys(dy.values, 0);
    if constexpr (kType == DType::kBf16) {
      xs = {op.x.data, first}, dys = {op.dy.data, first};
    } else {
      widen(op.x, first, count, x.values);
      if (Program::kReadsDy) widen(op.dy, first, count, dy.values);
    }
    for (int64_t at = 0; at < count; at += op.columns, ++row) {
      Row<Program, ShortPieces<Weights, kType>> view({weights, first + at, {xs.data, at}, {dys.data, at}, out + at, op},
                                                     task, row);
      Program::run(op, view);
    }
    if (Program::kWrites) output.write(out, first, count);
  }
}

template <class Program, class Weights>
[[gnu::noinline]] void run_long_rows(const RowwiseOp& op, const Weights& weights, const Output& output, int64_t begin,
                                     int64_t end, float* results) {
  const Scratch<FloatBuffer<Program::kKeeps ? kMaxKept : 0>> scratch;
  float* kept = Program::kKeeps && op.columns <= kMaxKept ? (*scratch).values : nullptr;
  for (int64_t row = begin; row < end; ++row) {
    if ((row - begin) % 16 == 15) poll_interrupt();
    Row<Program, LongPieces<Weights>> view({weights, row * op.columns, kept, results, op, output},
                                           row / weights.task_rows(), row);
    Program::run(op, view);
  }
}

template <class Program, class Weights = NoWeights>
void run_rows(const RowwiseOp& op) {
  const Weights weights(op, Program::kComputesWgrad);
  const Output output(op.out, op.rows * op.columns);
  // Sharing a row wakes the threads for every pass. That pays only if there are too few rows to keep them busy.
  const int64_t tasks = ceil_div(op.rows, weights.task_rows());
  const bool shares_rows = tasks < 2 * get_num_threads() && op.columns > 2 * kTaskElements * tasks;
  const HeapArray<float> results(shares_rows ? kMaxTerms * weights.pieces() : 0);
  parallel_for(op.rows, shares_rows ? op.rows : weights.task_rows(), [&](int64_t begin, int64_t end) {
    constexpr bool kDoesLittle = Program::kReadsDy && !Program::kHasWeights;
    if (op.columns > kTile)
      run_long_rows<Program>(op, weights, output, begin, end, results.data());
    else if (reads_bf16(op) && weights.has_whole_vectors())
      run_short_rows<Program, kDoesLittle ? DType::kBf16 : DType::kFp32>(op, weights, output, begin, end);
    else
      run_short_rows<Program, DType::kFp32>(op, weights, output, begin, end);
    finish_streaming();
  });
  if constexpr (Program::kComputesWgrad) weights.write_gradients();
}

}  // namespace mixprec::cpu::MIXPREC_ISA
