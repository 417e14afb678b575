// The context that a stream's work runs in. This header needs no CUDA toolkit.
//
// It is usually the device's primary context. A green context has only some of the device's SMs, and a context that
// the program made for itself has its own copy of each kernel, with its own attributes.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "cuda/runtime/runtime.hpp"

struct CUctx_st;

namespace mixprec::cuda {

struct Context {
  CUctx_st* handle;
  uint64_t id;  // A destroyed context's handle can be used again, but not its id. Zero for a primary context.
  int device;
  int sms;

  bool operator==(const Context&) const = default;
};

// The default streams belong to the current context. These two may be called during a capture.
Context context_of(Stream stream);
inline int sms_of(Stream stream) { return context_of(stream).sms; }

// Starts the context if it is not running.
Context primary_context(int device);
bool is_primary(const Context& context);
inline bool is_partition(const Context& context) { return context.sms < device_info(context.device).sms; }

// The device whose kernels can use this address, if there is one.
std::optional<int> device_of(const void* address);

// Makes a context current for its lifetime.
class ContextGuard {
 public:
  explicit ContextGuard(const Context& context);
  ~ContextGuard();
  ContextGuard(const ContextGuard&) = delete;

 private:
  CUctx_st* previous_;
};

// A number that is worked out once in each context, such as a kernel's occupancy. It has no lock, so make it
// thread_local. `compute` runs with the context current, and is the place to set a kernel's attributes.
class PerContext {
 public:
  template <class Compute>
  int get(const Context& context, Compute compute) {
    for (const auto& [known, value] : values_)
      if (known == context) return value;
    if (values_.size() == kCapacity) values_.clear();
    const ContextGuard guard(context);
    return values_.emplace_back(context, compute()).second;
  }

 private:
  static constexpr size_t kCapacity = 64;
  std::vector<std::pair<Context, int>> values_;
};

}  // namespace mixprec::cuda
