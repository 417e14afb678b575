// Runs a function over a list of tensors in tiles, and loads and stores quads whose dtype is known only at run time.
#pragma once

#include "cpu/runtime/thread_pool.hpp"
#include "cpu/simd/vec_io.hpp"
#include "numerics/gradients.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

struct TensorTile {
  int64_t number;
  int tensor;
  int64_t first;  // The index of the tile's first element in its tensor.
  int count;
};

template <class Tensor, class Body>
void parallel_tiles(const TensorList<Tensor>& list, Body body) {
  parallel_for(list.tiles(), kTaskElements / kTileElements, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int index = find_tensor(list.tensors, list.count, tile);
      const int64_t first = (tile - list.tensors[index].first_tile) * kTileElements;
      body(TensorTile{tile, index, first, int(min<int64_t>(list.tensors[index].count - first, kTileElements))});
    }
  });
}

using Quad = F32[kQuadVectors];

// The elements of one quad, which are the same in each of a tensor's arrays. A partial quad goes through a buffer, and
// reads as if padded with zeros. The branches on the dtype go the same way for a whole tensor.
template <bool kWhole>
struct QuadRange {
  static_assert(kListIs<WideTypes, DType::kFp32, DType::kBf16, DType::kFp16>);
  int64_t first;
  int count;

  MIXPREC_INLINE void load(const char* data, DType type, Quad& values) const {
    const char* from = data + first * size_of(type);
    char padded[kWhole ? 1 : sizeof values] = {};
    if constexpr (!kWhole) from = static_cast<char*>(memcpy(padded, from, count * size_of(type)));
    MIXPREC_UNROLL
    for (int v = 0; v < kQuadVectors; ++v)
      values[v] = type == DType::kFp32   ? load_values<DType::kFp32>(from + v * kLanes * 4)
                  : type == DType::kBf16 ? load_values<DType::kBf16>(from + v * kLanes * 2)
                                         : load_values<DType::kFp16>(from + v * kLanes * 2);
    if constexpr (kWhole) {
      for (int line = 0; line < kQuadElements * size_of(type); line += 64)
        __builtin_prefetch(from + kPrefetchBytes + line, 0, 2);
    }
  }

  // Rounds by `rule` if `rand_bits` is given, and otherwise to nearest.
  MIXPREC_INLINE void store(char* data, DType type, const Quad& values, const uint16_t* rand_bits = nullptr,
                            RoundingRule rule = {Rounding::kStochastic}) const {
    char padded[kWhole ? 1 : sizeof values];
    char* const to = data + first * size_of(type);
    const QuadWriter writer{kWhole ? to : padded, false};
    if (type == DType::kFp32)
      writer.put_values<DType::kFp32, true>(values, {}, nullptr);
    else if (rand_bits)
      type == DType::kBf16 ? writer.put_values<DType::kBf16, false>(values, rule, rand_bits)
                           : writer.put_values<DType::kFp16, false>(values, rule, rand_bits);
    else
      type == DType::kBf16 ? writer.put_values<DType::kBf16, true>(values, {}, nullptr)
                           : writer.put_values<DType::kFp16, true>(values, {}, nullptr);
    if constexpr (!kWhole) memcpy(to, padded, count * size_of(type));
  }

 private:
  static constexpr int kPrefetchBytes = 2048;
};

// Calls body(range, i) for each quad of [first, first + count), where i is the quad's offset from `first`.
template <class Body>
MIXPREC_INLINE void for_each_quad(int64_t first, int count, Body body) {
  int i = 0;
  for (; i + kQuadElements <= count; i += kQuadElements) body(QuadRange<true>{first + i}, i);
  if (i < count) body(QuadRange<false>{first + i, count - i}, i);
}

}  // namespace mixprec::cpu::MIXPREC_ISA
