#include "cpu/rowwise/output.hpp"

#include <sys/mman.h>
#include <unistd.h>

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

constexpr int64_t kPopulateBytes = 128 << 10;  // This is a whole number of pages of any size, and well within L2.

#ifdef MADV_POPULATE_WRITE
bool is_untouched(const char* address) {
  const uintptr_t page = reinterpret_cast<uintptr_t>(address) & -uintptr_t(sysconf(_SC_PAGESIZE));
  unsigned char resident;
  return mincore(reinterpret_cast<void*>(page), 1, &resident) == 0 && !(resident & 1);
}

// Faults pages in without changing their contents. If Linux is too old for this, they fault in one by one as usual.
void populate(char* start, int64_t bytes) { madvise(start, bytes, MADV_POPULATE_WRITE); }
#else
bool is_untouched(const char*) { return false; }
void populate(char*, int64_t) {}
#endif

template <DType kType>
void convert_to(const float* from, char* to, int count, bool streaming) {
  constexpr int kSize = size_of(kType);
  const auto convert_quad = [](const char* quad, QuadWriter writer, int64_t) {
    F32 values[kQuadVectors];
    MIXPREC_UNROLL
    for (int v = 0; v < kQuadVectors; ++v) values[v] = load<F32>(quad + v * kVectorBytes);
    writer.put_values<kType, true>(values, {}, nullptr);
  };
  // Streaming stores must start on a cache line, so the elements before it take ordinary stores.
  const int head = streaming ? min<int>(count, -reinterpret_cast<uintptr_t>(to) % 64 / kSize) : 0;
  const char* source = reinterpret_cast<const char*>(from);
  if (head) map_quads<4, kSize>(source, to, head, false, convert_quad);
  map_quads<4, kSize>(source + 4 * head, to + kSize * head, count - head, streaming, convert_quad);
}

}  // namespace

Output::Output(Elements array, int64_t count)
    : array_(array),
      bytes_(array.data ? count * size_of(array.type) : 0),
      untouched_(bytes_ >= 8 * kPopulateBytes && is_untouched(array.data + bytes_ / 2)),
      streaming_(!untouched_ && is_worth_streaming(count, array.type)) {}

char* Output::prepare(int64_t first, int count) const {
  const int size = size_of(array_.type);
  char* to = array_.data + first * size;
  const int64_t to_boundary = -reinterpret_cast<uintptr_t>(to) % kPopulateBytes;
  if (untouched_ && to_boundary < count * size)
    populate(to + to_boundary, min(kPopulateBytes, bytes_ - first * size - to_boundary));
  return to;
}

QuadWriter Output::direct(int64_t first, int count) const {
  const bool starts_line = reinterpret_cast<uintptr_t>(array_.data + 2 * first) % 64 == 0;
  if (array_.type != DType::kBf16 || count % kQuadElements || (streaming_ && !starts_line)) return {};
  return {prepare(first, count), streaming_};
}

void Output::write(const float* values, int64_t first, int count) const {
  char* to = prepare(first, count);
  WideTypes::visit(array_.type, [&]<DType kType>() { convert_to<kType>(values, to, count, streaming_); });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
