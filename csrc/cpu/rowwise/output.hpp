// Rounding float32 results into an output array, by the kind of store that suits its memory.
#pragma once

#include "cpu/simd/vec_io.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

// A large array whose pages are resident gets streaming stores. An array that has never been touched gets ordinary
// ones, because the system zeroes each new page, which leaves that page in the cache. New pages are requested many at a
// time, which costs far less than a fault for each.
class Output {
 public:
  Output(Elements array, int64_t count);

  // Rounds to nearest even and stores. Call finish_streaming before the task ends.
  void write(const float* values, int64_t first, int count) const;

  // Returns a writer with which the caller can store those elements itself, as whole quads of bf16. The writer's
  // address is null if the caller must use `write`.
  QuadWriter direct(int64_t first, int count) const;

 private:
  // Requests the pages of those elements, and returns their address.
  char* prepare(int64_t first, int count) const;

  Elements array_;
  int64_t bytes_;
  bool untouched_, streaming_;
};

}  // namespace mixprec::cpu::MIXPREC_ISA
