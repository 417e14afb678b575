// Rounding float32 results into an output array, by the kind of store that suits its memory.
#pragma once

#include "cpu/simd/vec_io.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

// A large array that is in memory is streamed to. One that has never been touched is not: the system clears each page
// as it hands it over, which leaves the page in the cache. Such pages are asked for many at a time, which costs
// far less than a fault for each.
class Output {
 public:
  Output(Elements array, int64_t count);

  // To nearest even. Call finish_streaming before the task ends.
  void write(const float* values, int64_t first, int count) const;

  // Lets the caller write those elements itself, as whole groups of bf16. The address is null if it must use `write`.
  QuadWriter direct(int64_t first, int count) const;

 private:
  // The address of those elements, after asking for their pages.
  char* prepare(int64_t first, int count) const;

  Elements array_;
  int64_t bytes_;
  bool untouched_, streaming_;
};

}  // namespace mixprec::cpu::MIXPREC_ISA
