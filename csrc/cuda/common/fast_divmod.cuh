#pragma once

#include <bit>
#include <cstdint>

namespace mixprec::cuda {

// Divides a non-negative number by a fixed divisor with a multiplication and a shift (Granlund and Montgomery, 1994).
// The 32-bit form takes a quarter of the instructions, and needs a divisor that fits 32 bits too.
class FastDivmod {
 public:
  FastDivmod(int64_t value = 1) : value_(value), shift_(std::bit_width(uint64_t(value) - 1)) {
    fraction_ = uint64_t((((unsigned __int128)((1ull << shift_) - value)) << 64) / value);
  }

  __device__ int64_t quotient(int64_t n) const { return (__umul64hi(n, fraction_ + 1) + n) >> shift_; }
  __device__ int32_t quotient(int32_t n) const { return (__umulhi(n, uint32_t(fraction_ >> 32) + 1) + n) >> shift_; }

  // Returns n % value, and leaves n / value in n.
  template <class Index>
  __device__ Index divmod(Index& n) const {
    const Index whole = n;
    n = quotient(whole);
    return whole - n * Index(value_);
  }

 private:
  int64_t value_;
  uint64_t fraction_;
  int shift_;
};

}  // namespace mixprec::cuda
