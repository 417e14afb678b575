// Buffers that are too large for a stack, which may have as little as 128 KB. The build refuses frames over 32 KB.
#pragma once

#include <cstddef>

namespace mixprec::cpu {

// Each thread keeps its buffers for reuse. They must be given back in the reverse of the order in which they were
// taken.
[[gnu::malloc, gnu::assume_aligned(64)]] void* take_scratch(size_t bytes);
void give_back_scratch() noexcept;

// Room for a T, which is not initialised, until the end of the scope.
template <class T>
class Scratch {
 public:
  // Inlined, since code for one instruction set must not be shared with another.
  [[gnu::always_inline]] Scratch() : memory_(static_cast<T*>(take_scratch(sizeof(T)))) {}
  Scratch(const Scratch&) = delete;
  [[gnu::always_inline]] ~Scratch() { give_back_scratch(); }

  [[gnu::always_inline]] T& operator*() const { return *memory_; }

 private:
  T* const memory_;
};

}  // namespace mixprec::cpu
