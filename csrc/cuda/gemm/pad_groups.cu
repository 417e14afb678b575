// Copies a matrix into or out of the padded layout of KGroups. A CTA takes one block of some rows, and each thread
// moves 16 bytes of the padded matrix at a time.
#include "cuda/common/groups.cuh"
#include "cuda/gemm/pad_groups.hpp"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256, kCtaRows = 128, kUnitBytes = 16;

// Loads 16 bytes at any address, from the two aligned units around them. Up to 16 bytes on either side are read too.
__device__ __forceinline__ uint4 load_shifted(const char* from) {
  const unsigned skipped = reinterpret_cast<uintptr_t>(from) % kUnitBytes;
  const uint4* const units = reinterpret_cast<const uint4*>(from - skipped);
  const uint4 low = units[0], high = units[1];
  uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  // Whole words are dropped by selection, since an index that is not constant would put them in local memory.
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = skipped & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = skipped & 4 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], skipped % 4 * 8); };
  return {word(0), word(1), word(2), word(3)};
}

// Loads `bytes` bytes, followed by zeros.
__device__ __forceinline__ uint4 load_bytes(const char* from, int bytes) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kUnitBytes; ++i)
    if (i < bytes) words[i / 4] |= uint32_t(uint8_t(from[i])) << i % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

__global__ void __launch_bounds__(kThreads, 4) pad_groups_kernel(const __grid_constant__ PadGroupsOp op) {
  const unsigned blocks = op.blocks(), index = blockIdx.x % blocks, units = op.block_bytes() / kUnitBytes;
  const PaddedBlock block = find_block(op.groups, index);
  const int offset = threadIdx.x % units * kUnitBytes, bytes = block.size * op.item_bytes - offset;
  const int64_t in_row = int64_t(block.first) * op.item_bytes + offset;
  const bool is_inner = bytes >= kUnitBytes && in_row >= kUnitBytes &&
                        in_row + 2 * kUnitBytes <= int64_t(op.groups.length) * op.item_bytes;
  const int64_t first_row = int64_t(blockIdx.x / blocks) * kCtaRows, row_end = min(first_row + kCtaRows, op.rows);
#pragma unroll 4
  for (int64_t row = first_row + threadIdx.x / units; row < row_end; row += kThreads / units) {
    char *const plain = op.plain_at(row, block) + offset, *const padded = op.padded_at(row, index) + offset;
    if (!op.unpads) {
      *reinterpret_cast<uint4*>(padded) = is_inner ? load_shifted(plain) : load_bytes(plain, bytes);
      continue;
    }
    // Only float32 and 16-bit values leave the layout.
    for (int i = 0; i < min(bytes, kUnitBytes); i += 2)
      *reinterpret_cast<uint16_t*>(plain + i) = *reinterpret_cast<const uint16_t*>(padded + i);
  }
}

}  // namespace

void pad_groups(const PadGroupsOp& op, Stream stream) {
  launch(pad_groups_kernel, {op.blocks() * ceil_div(op.rows, kCtaRows), kThreads}, stream, op);
}

}  // namespace mixprec::cuda
