// The largest magnitude in an array. Each task reduces its own range, and an atomic maximum combines the tasks.
#include "cpu/quantize/amax.hpp"
#include "cpu/runtime/atomics.hpp"

#include "cpu/kernel_table.hpp"
#include "cpu/runtime/thread_pool.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

void amax(const AmaxOp& op) {
  int32_t largest = 0;
  StoredTypes::visit(op.source.type, [&]<DType kSource>() {
    parallel_for(op.count, kTaskElements, [&](int64_t begin, int64_t end) {
      atomic_max(largest, largest_magnitude<kSource>(op.source.data + begin * size_of(kSource), end - begin));
    });
  });
  *op.result = canonicalize_nan(bit_cast<float>(largest));
}

}  // namespace mixprec::cpu::MIXPREC_ISA
