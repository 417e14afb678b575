// Device memory for DeviceArray and for state, ordered on the legacy stream.
#include <map>
#include <mutex>
#include <unordered_map>

#include "cuda/runtime/check.hpp"
#include "cuda/runtime/fork_safe_mutex.hpp"
#include "cuda/runtime/ordering.hpp"

namespace mixprec::cuda {
namespace {

// Each allocator keeps up to this much of what was freed, for reuse.
int64_t max_kept_bytes(int device) { return device_info(device).memory_bytes / 16; }

class Allocator {
 public:
  virtual ~Allocator() = default;
  virtual void* allocate(int64_t bytes, Stream stream) = 0;

  // The memory may still be in use on the legacy stream. It stays in `dropped_` while a capture bars that stream.
  void drop(void* data) { dropped_.push_back(data); }

  void free_dropped() {
    if (dropped_.empty() || legacy_stream_is_barred()) return;
    for (void* data : std::exchange(dropped_, {})) free(data);
  }

 private:
  virtual void free(void* data) = 0;

  std::vector<void*> dropped_;
};

// A pool of our own, because the default one gives everything back at each synchronisation, and maps it again at the
// next allocation.
class PoolAllocator : public Allocator {
 public:
  explicit PoolAllocator(int device) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, device};
    uint64_t kept_bytes = max_kept_bytes(device);
    check(cudaMemPoolCreate(&pool_, &properties), "making a memory pool");
    check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &kept_bytes), "making a memory pool");
  }

  void* allocate(int64_t bytes, Stream stream) override {
    void* data;
    check(cudaMallocFromPoolAsync(&data, bytes, pool_, stream.handle), "allocating device memory");
    return data;
  }

 private:
  void free(void* data) override { check(cudaFreeAsync(data, cudaStreamLegacy), "freeing device memory"); }

  cudaMemPool_t pool_;
};

// For a device with no memory pools, such as a fractional vGPU. cudaFree waits for the whole GPU, so a freed block is
// kept for the next request of its size. Only the primary context's blocks are kept: another context may be destroyed,
// and its memory with it.
class CachingAllocator : public Allocator {
 public:
  explicit CachingAllocator(int device) : device_(device) {}

  void* allocate(int64_t bytes, Stream stream) override {
    const bool in_primary = is_primary(context_of(stream));
    // Work on the legacy stream may still be using a kept block, so no other stream can have it.
    const auto kept = in_primary && is_legacy(stream) ? kept_.find(bytes) : kept_.end();
    if (kept != kept_.end()) {
      kept_bytes_ -= bytes;
      return kept_.extract(kept).mapped();
    }
    // cudaFree would invalidate a capture, and arrays may be dropped or state set up during one. So the cache is
    // trimmed only here, where no capture is affected.
    if (is_legacy(stream) && !legacy_stream_is_barred()) trim(max_kept_bytes(device_));
    void* data;
    cudaError_t status = cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation && !legacy_stream_is_barred()) {
      cudaGetLastError();
      trim(0);
      status = cudaMalloc(&data, bytes);
    }
    check(status, "allocating device memory");
    if (in_primary) sizes_[data] = bytes;
    return data;
  }

 private:
  void free(void* data) override {
    const auto size = sizes_.find(data);
    if (size == sizes_.end()) return check(cudaFree(data), "freeing device memory");
    kept_.emplace(size->second, data);
    kept_bytes_ += size->second;
  }

  // Frees the largest blocks first.
  void trim(int64_t max_bytes) {
    while (kept_bytes_ > max_bytes) {
      const auto block = kept_.extract(std::prev(kept_.end()));
      kept_bytes_ -= block.key();
      sizes_.erase(block.mapped());
      check(cudaFree(block.mapped()), "freeing device memory");
    }
  }

  const int device_;
  std::unordered_map<void*, int64_t> sizes_;  // The sizes of the primary context's blocks, in use or kept.
  std::multimap<int64_t, void*> kept_;
  int64_t kept_bytes_ = 0;
};

std::unique_ptr<Allocator> make_allocator(int device) {
  int has_pools;
  check(cudaDeviceGetAttribute(&has_pools, cudaDevAttrMemoryPoolsSupported, device), "asking for memory pools");
  if (has_pools) return std::make_unique<PoolAllocator>(device);
  return std::make_unique<CachingAllocator>(device);
}

// These are never destroyed, since arrays can outlive static objects.
auto& mutex = *new ForkSafeMutex;
auto& allocators = *new std::map<int, std::unique_ptr<Allocator>>;

template <class Body>
auto with_allocator(int device, Body body) {
  const DeviceGuard guard(device);
  const RelaxedCaptureMode relaxed;
  const std::lock_guard lock(mutex);
  std::unique_ptr<Allocator>& allocator = allocators[device];
  if (!allocator) allocator = make_allocator(device);
  return body(*allocator);
}

}  // namespace

void* allocate(int64_t bytes, int device) {
  return with_allocator(device, [&](Allocator& allocator) {
    allocator.free_dropped();
    return bytes ? allocator.allocate(bytes, {device, cudaStreamLegacy}) : nullptr;
  });
}

void* allocate_filled(const void* source, int64_t bytes, int device) {
  return with_allocator(device, [&](Allocator& allocator) {
    cudaStream_t side;
    check(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking), "setting up state");
    const std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> owner(side, cudaStreamDestroy);
    void* data = allocator.allocate(bytes, {device, side});
    check(cudaMemcpyAsync(data, source, bytes, cudaMemcpyHostToDevice, side), "setting up state");
    check(cudaStreamSynchronize(side), "setting up state");
    return data;
  });
}

// Failures are dropped: this runs in destructors, also after CUDA has shut down.
void release(void* data, int device) noexcept {
  if (!data) return;
  try {
    with_allocator(device, [&](Allocator& allocator) {
      allocator.drop(data);
      allocator.free_dropped();
    });
  } catch (const std::runtime_error&) {
  }
}

}  // namespace mixprec::cuda
