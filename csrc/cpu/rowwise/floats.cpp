#include "cpu/rowwise/floats.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

template <DType kType>
void widen_from(const char* from, int64_t count, float* to) {
  constexpr int kSize = size_of(kType);
  const int64_t whole = count / kLanes * kLanes;
  MIXPREC_UNROLL
  for (int64_t i = 0; i < whole; i += kLanes) store(to + i, load_values<kType>(from + i * kSize));
  if (whole < count) store(to + whole, load_partial_values<kType>(from + whole * kSize, count - whole));
  store(to + count, F32{});
}

}  // namespace

void widen(Elements source, int64_t first, int64_t count, float* to) {
  WideTypes::visit(source.type,
                   [&]<DType kType>() { widen_from<kType>(source.data + first * size_of(kType), count, to); });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
