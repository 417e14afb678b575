// The random bits of stochastic rounding: Philox4x32-7 (Salmon et al., SC11), 16 bits for each element.
#pragma once

#include "numerics/lanes.hpp"

namespace mixprec {

// Element i, in C order, takes half-word i % 8 of Philox's output for the counter (i / 8, draw).
constexpr int kElementsPerCounter = 8;
constexpr int kCallBits = 40;

// The Philox key and offset for one call that uses a Generator.
struct PhiloxState {
  uint64_t seed = 0, subsequence = 0, call = 0;
  // If not null, it replaces `call`, so that each graph replay gets a new offset.
  const uint64_t* call_on_device = nullptr;

  // The counter's high 64 bits.
  MIXPREC_INLINE uint64_t draw() const {
    return subsequence << kCallBits | ((call_on_device ? *call_on_device : call) & ((1ull << kCallBits) - 1));
  }
};

// Turns a counter into four random words. `multiply` gives the 64-bit product of a word's low 32
// bits and a constant. `Word` may be wider than 32 bits; whatever lies above them is junk.
template <class Word, class Multiply>
MIXPREC_INLINE void philox(Word (&words)[4], uint64_t seed, Multiply multiply) {
  uint32_t key_low = uint32_t(seed), key_high = uint32_t(seed >> 32);
#ifdef __CUDA_ARCH__
#pragma unroll
#elif !defined(__CUDACC__)
#pragma GCC unroll 7
#endif
  for (int round = 0; round < 7; ++round) {
    const auto first = multiply(words[0], 0xD2511F53u), second = multiply(words[2], 0xCD9E8D57u);
    words[0] = Word(second >> 32) ^ (words[1] ^ key_low);
    words[1] = Word(second);
    words[2] = Word(first >> 32) ^ (words[3] ^ key_high);
    words[3] = Word(first);
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
}

}  // namespace mixprec
