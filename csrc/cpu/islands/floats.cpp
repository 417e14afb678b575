#include "cpu/islands/floats.hpp"

namespace mixprec::cpu::MIXPREC_LEVEL {
namespace {

template <Type kType>
void widen_from(const char* from, int64_t count, float* to) {
  constexpr int kSize = size_of(kType);
  const int64_t whole = count / kLanes * kLanes;
  MIXPREC_UNROLL
  for (int64_t i = 0; i < whole; i += kLanes) store(to + i, load_values<kType>(from + i * kSize));
  if (whole < count) {
    char last[kLanes * kSize] = {};
    memcpy(last, from + whole * kSize, (count - whole) * kSize);
    store(to + whole, load_values<kType>(last));
  }
  store(to + count, F32{});
}

// encode's bits in half its instructions: with no saturation to allow for, the carry may run into the exponent.
MIXPREC_INLINE I32 nearest_bf16(F32 x) {
  const U32 bits = U32(x), rounded = (bits & 0x1'0000) != 0 ? bits + 0x8000 : bits + 0x7FFF;
  return x == x ? I32(rounded >> 16) : splat<I32>(format_of(Type::kBf16).nan_code());
}

template <Type kType>
void narrow_to(const float* from, char* to, int count, bool streaming) {
  constexpr int kSize = size_of(kType);
  const auto narrow_group = [](const char* group, GroupWriter writer, int64_t) {
    F32 values[kGroupVectors];
    MIXPREC_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) values[v] = load<F32>(group + v * kVectorBytes);
    if constexpr (kType == Type::kBf16)
      writer.put_codes<kType>(
          {nearest_bf16(values[0]), nearest_bf16(values[1]), nearest_bf16(values[2]), nearest_bf16(values[3])});
    else
      writer.put_values<kType, true>(values, {}, nullptr);
  };
  // Streaming starts with a cache line.
  const int head = streaming ? lesser<int>(count, -reinterpret_cast<uintptr_t>(to) % 64 / kSize) : 0;
  const char* source = reinterpret_cast<const char*>(from);
  if (head) map_groups<4, kSize>(source, to, head, false, narrow_group);
  map_groups<4, kSize>(source + 4 * head, to + kSize * head, count - head, streaming, narrow_group);
}

}  // namespace

void widen(Elements source, int64_t first, int64_t count, float* to) {
  WideTypes::visit(source.type,
                   [&]<Type kType>() { widen_from<kType>(source.data + first * size_of(kType), count, to); });
}

void narrow(const float* from, Elements target, int64_t first, int count, bool streaming) {
  WideTypes::visit(target.type, [&]<Type kType>() {
    narrow_to<kType>(from, target.data + first * size_of(kType), count, streaming);
  });
}

}  // namespace mixprec::cpu::MIXPREC_LEVEL
