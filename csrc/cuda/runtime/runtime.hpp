// Devices, streams and memory. This header needs no CUDA toolkit. Every failure is a std::runtime_error.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

struct CUstream_st;

namespace mixprec::cuda {

// A device and one of its streams. The handle is as the caller gave it: 0 or 1 is the legacy stream, and 2 the
// per-thread stream.
struct Stream {
  int device;
  CUstream_st* handle;
};

// Gives device memory from the caller's allocator, for work that is queued on the call's stream before the call
// returns. It may run Python code, so no lock may be held. During a capture, two requests may get the same memory.
using Workspace = std::function<char*(int64_t bytes)>;

struct DeviceInfo {
  std::string name;
  int capability;  // 90 for an H100.
  int sms;
  int shared_bytes_per_sm;
  int64_t memory_bytes;
};

// Returns zero if there is no driver or no GPU, and `reason` then says which.
int device_count(std::string& reason);
int current_device();
const DeviceInfo& device_info(int device);

// Makes a device current for its lifetime. Every function below expects the stream's device to be current.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  std::function<void()> restore_;
};

// Memory for DeviceArray, ordered on the legacy stream.
void* allocate(int64_t bytes, int device);
void release(void* data, int device) noexcept;

// `upload` returns once the host memory may be reused, `download` once it is filled.
void upload(void* target, const void* source, int64_t bytes, Stream stream);
void download(void* target, const void* source, int64_t bytes, Stream stream);
void fill_zero(void* target, int64_t bytes, Stream stream);
void synchronize_device();

// Work that `later` is given from now on waits for what `earlier` has been given so far.
void order_streams(Stream earlier, Stream later);
bool is_capturing(Stream stream);
uint64_t capture_of(Stream stream);  // A number that no other capture has, or zero if the stream is not being captured.

// Returns a flag that turns true when the work now in the stream has run. During a capture it turns true when the graph
// and everything instantiated from it are destroyed. The result is null while a capture on another stream bars this
// one.
std::shared_ptr<std::atomic<bool>> watch(Stream stream);

// Like `allocate`, but copies `source` from the host before it returns. The copy is outside any capture under way, so
// no replay resets the memory, and it waits for no other work.
void* allocate_filled(const void* source, int64_t bytes, int device);

// Allocates a few words of pinned host memory that any device can write. They are never freed, since a graph may
// outlive their owner.
void* allocate_pinned(int bytes);

}  // namespace mixprec::cuda
