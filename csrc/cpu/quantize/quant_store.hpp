// The quantising store: it rounds a quad of scaled values to codes, and writes them. Every quantiser ends in it.
#pragma once

#include "cpu/simd/vec_io.hpp"
#include "numerics/quantize.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

typedef uint16_t BytePairs __attribute__((vector_size(kVectorBytes)));
typedef uint8_t PackedNibbles __attribute__((vector_size(kVectorBytes / 2)));

// With `packs`, 4-bit codes lie two to a byte, and otherwise each code has a byte. `rand_bits` is read only if
// !kNearest.
template <CodeType kCode, bool kNearest>
MIXPREC_INLINE void store_quantized(char* to, const F32 (&scaled)[kQuadVectors], const uint16_t* rand_bits,
                                    bool packs = true) {
  I32 codes[kQuadVectors];
  MIXPREC_UNROLL
  for (int v = 0; v < kQuadVectors; ++v)
    codes[v] = encode_code<kCode, kNearest>(scaled[v], kNearest ? I32{} : load_halves(rand_bits + v * kLanes));
  const BytePairs pairs = BytePairs(pack_bytes(codes[0], codes[1], codes[2], codes[3]));
  if (bits_of(kCode) == 4 && packs)
    store(to, __builtin_convertvector(pairs | pairs >> 4, PackedNibbles));
  else
    store(to, pairs);
}

}  // namespace mixprec::cpu::MIXPREC_ISA
