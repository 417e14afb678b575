// Strided copies. A transposition goes through squares of 16 bytes a side, which are transposed in registers.
#include <cstring>
#include <utility>

#include "cpu/cpu.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "cpu/simd/transpose.hpp"

namespace mixprec::cpu {
namespace {

// Two axes of the copy; `inner` is the target's fastest.
struct Plane {
  const char* source;
  char* target;
  CopyAxis outer, inner;

  Plane part(int64_t row, int64_t rows, int64_t column, int64_t columns) const {
    return {source + row * outer.source_stride + column * inner.source_stride,
            target + row * outer.target_stride + column * inner.target_stride,
            {std::min(rows, outer.extent - row), outer.source_stride, outer.target_stride},
            {std::min(columns, inner.extent - column), inner.source_stride, inner.target_stride}};
  }
};

template <int kUnit>
void copy_rows(const Plane plane) {
  const CopyAxis inner = plane.inner;
  for (int64_t row = 0; row < plane.outer.extent; ++row) {
    const char* from = plane.source + row * plane.outer.source_stride;
    char* to = plane.target + row * plane.outer.target_stride;
    if (inner.source_stride == kUnit && inner.target_stride == kUnit)
      memcpy(to, from, inner.extent * kUnit);
    else
      for (int64_t i = 0; i < inner.extent; ++i)
        memcpy(to + i * inner.target_stride, from + i * inner.source_stride, kUnit);
  }
}

typedef char Bytes __attribute__((vector_size(16)));

// Alternates the units of a's and b's lower halves, or of their upper halves.
template <int kUnit, int kHalf, size_t... kByte>
Bytes interleave(Bytes a, Bytes b, std::index_sequence<kByte...>) {
  return __builtin_shufflevector(a, b,
                                 (8 * kHalf + kByte / (2 * kUnit) * kUnit + kByte % kUnit + kByte / kUnit % 2 * 16)...);
}

// log2(side) perfect shuffles of the rows transpose a square.
template <int kUnit>
void transpose_square(const char* from, int64_t source_stride, char* to, int64_t target_stride) {
  constexpr int kSide = 16 / kUnit;
  Bytes rows[kSide], shuffled[kSide];
  for (int i = 0; i < kSide; ++i) memcpy(&rows[i], from + i * source_stride, 16);
  for (int done = 1; done < kSide; done *= 2) {
    for (int i = 0; i < kSide / 2; ++i) {
      shuffled[2 * i] = interleave<kUnit, 0>(rows[i], rows[i + kSide / 2], std::make_index_sequence<16>());
      shuffled[2 * i + 1] = interleave<kUnit, 1>(rows[i], rows[i + kSide / 2], std::make_index_sequence<16>());
    }
    std::copy_n(shuffled, kSide, rows);
  }
  for (int i = 0; i < kSide; ++i) memcpy(to + i * target_stride, &rows[i], 16);
}

template <int kUnit>
void transpose(const Plane plane) {
  constexpr int kSide = 16 / kUnit;
  const int64_t rows = plane.outer.extent / kSide * kSide, columns = plane.inner.extent / kSide * kSide;
  for (int64_t row = 0; row < rows; row += kSide)
    for (int64_t column = 0; column < columns; column += kSide) {
      // The target's rows are far apart, and hardware prefetchers do not follow.
      if (column * kUnit % 64 == 0)
        for (int i = 0; i < kSide; ++i)
          __builtin_prefetch(plane.target + (row + i + 32) * plane.outer.target_stride + column * kUnit + 63, 1, 2);
      const Plane square = plane.part(row, kSide, column, kSide);
      transpose_square<kUnit>(square.source, plane.inner.source_stride, square.target, plane.outer.target_stride);
    }
  copy_rows<kUnit>(plane.part(0, rows, columns, kSide));
  copy_rows<kUnit>(plane.part(rows, kSide, 0, plane.inner.extent));
}

template <int kUnit>
void copy_units(const CopyOp& op) {
  std::vector<CopyAxis> axes = op.axes;
  const int transposed = op.transposed_axis();
  if (transposed >= 0) std::swap(axes[transposed], axes[axes.size() - 2]);
  if (axes.size() == 1) axes.insert(axes.begin(), {1, 0, 0});
  const CopyAxis inner = axes.back(), outer = axes[axes.size() - 2];
  axes.resize(axes.size() - 2);

  const int64_t tile_columns = std::min(inner.extent, transposed >= 0 ? 64 : kTaskElements);
  const int64_t tile_rows = std::min(outer.extent, transposed >= 0 ? 256 / kUnit : kTaskElements / tile_columns);
  const int64_t across = ceil_div(inner.extent, tile_columns), down = ceil_div(outer.extent, tile_rows);
  int64_t tiles = across * down;
  for (const CopyAxis& axis : axes) tiles *= axis.extent;

  parallel_for(tiles, ceil_div(kTaskElements, tile_rows * tile_columns), [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      Plane plane{op.source, op.target, outer, inner};
      int64_t rest = tile / across / down;
      for (auto axis = axes.rbegin(); axis != axes.rend(); rest /= axis++->extent) {
        plane.source += rest % axis->extent * axis->source_stride;
        plane.target += rest % axis->extent * axis->target_stride;
      }
      plane = plane.part(tile / across % down * tile_rows, tile_rows, tile % across * tile_columns, tile_columns);
      transposed >= 0 ? transpose<kUnit>(plane) : copy_rows<kUnit>(plane);
    }
  });
}

}  // namespace

void transpose_bytes(const char* source, int64_t source_pitch, char* target, int64_t target_pitch, int64_t rows,
                     int64_t columns) {
  transpose<1>({source, target, {columns, 1, target_pitch}, {rows, source_pitch, 1}});
}

void copy(const CopyOp& op) {
  op.visit_unit([&]<int kUnit>() { copy_units<kUnit>(op); });
}

}  // namespace mixprec::cpu
