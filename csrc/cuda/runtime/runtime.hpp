// Devices, streams and memory. This header needs no CUDA toolkit. Every failure is a std::runtime_error.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

struct CUstream_st;

namespace mixprec::cuda {

// Where work goes. The handle is the caller's as given: 0 or 1 legacy, 2 per thread.
struct Stream {
  int device;
  CUstream_st* handle;
};

struct DeviceInfo {
  std::string name;
  int capability;  // 90 for an H100.
  int sms;
  int shared_bytes_per_sm;
  int64_t memory_bytes;
};

// Zero without a driver or a GPU; `reason` then says which.
int device_count(std::string& reason);
int current_device();
const DeviceInfo& device_info(int device);

// Makes a device current for its lifetime. Everything below expects the stream's device to be.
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

// A flag that turns true when the work now in the stream has run or, during a capture, when the
// graph and everything instantiated from it are gone. Null if a capture on another stream bars this one for now.
std::shared_ptr<std::atomic<bool>> watch(Stream stream);

// As `allocate`, filled from the host before it returns. That happens outside any capture under way, so no replay
// resets the memory, and it waits for no other work.
void* allocate_filled(const void* source, int64_t bytes, int device);

// A few words of host memory that any device can write. They are never freed, since a graph may outlive their owner.
void* allocate_pinned(int bytes);

}  // namespace mixprec::cuda
