#include "cpu/amax.hpp"

#include "cpu/kernels.hpp"
#include "cpu/thread_pool.hpp"

namespace mixprec::cpu::MIXPREC_LEVEL {

void amax(const AmaxOp& op) {
  int32_t largest = 0;
  StoredTypes::visit(op.source.type, [&]<Type kSource>() {
    parallel_for(op.count, kTaskElements, [&](int64_t begin, int64_t end) {
      const int32_t mine = largest_magnitude<kSource>(op.source.data + begin * size_of(kSource), end - begin);
      int32_t seen = 0;
      while (seen < mine &&
             !__atomic_compare_exchange_n(&largest, &seen, mine, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
      }
    });
  });
  *op.result = settle_nan(bit_cast<float>(largest));
}

}  // namespace mixprec::cpu::MIXPREC_LEVEL
