// Kernels report skipped steps by writing to host memory, which the host polls without waiting for the GPU.
#pragma once

#include <array>
#include <utility>

#include "numerics/loss_scale.hpp"
#include "ops/context.hpp"

namespace mixprec::ops {

// A zeroed T that kernels on any device can write. It moves to pinned memory when a GPU first needs it.
template <class T>
class HostMemory {
 public:
  T* for_kernel(OpContext& ctx) {
    if (ctx.on_gpu() && !pinned_) {
      void* memory = nullptr;
      if constexpr (kHasCuda) ctx.with_gpu(ctx.device(), [&] { memory = cuda::allocate_pinned(sizeof(T)); });
      pinned_ = new (memory) T(unpinned_);
    }
    return &value();
  }
  T& value() { return pinned_ ? *pinned_ : unpinned_; }

 private:
  T unpinned_{};
  T* pinned_ = nullptr;
};

// An alarm's message has room for tensor numbers below this.
constexpr uint64_t kTensorNumbers = uint64_t(1) << UpdateScaleOp::kCulpritBits;

inline uint64_t read_message(const uint64_t& word) { return __atomic_load_n(&word, __ATOMIC_RELAXED); }

// The alarms of a loss scaler.
class ScalerAlarms {
 public:
  struct Raised {
    ScalerState::Alarm alarm;
    int64_t step;
    int culprit;  // The number of the only gradient that was not finite, or ScalerState::kNobody.
  };

  uint64_t* for_kernel(OpContext& ctx) { return messages_.for_kernel(ctx)->data(); }

  // An alarm that has not been returned before.
  std::optional<Raised> poll() {
    for (size_t i = 0; i < seen_.size(); ++i)
      if (const uint64_t message = read_message(messages_.value()[i]); std::exchange(seen_[i], message) != message)
        return {{ScalerState::Alarm(i + 1), int64_t(message / kTensorNumbers) - 1, int(message % kTensorNumbers) - 1}};
    return std::nullopt;
  }

  // The device must be idle.
  void reset() { messages_.value() = seen_ = {}; }

 private:
  using Messages = std::array<uint64_t, ScalerState::kFalling>;  // One for each alarm but kQuiet.
  HostMemory<Messages> messages_;
  Messages seen_{};
};

// The alarm of an optimiser that has no scaler.
class OptimizerAlarm {
 public:
  SkipAlarm* for_kernel(OpContext& ctx) { return alarm_.for_kernel(ctx); }

  // If a new alarm has been raised: how many gradients were not finite, or 0 for all of several, and the number of the
  // last of them.
  std::optional<std::pair<int, int>> poll() {
    const uint64_t message = read_message(alarm_.value().message);
    if (std::exchange(seen_, message) == message) return std::nullopt;
    return {{message / kTensorNumbers % kTensorNumbers, message % kTensorNumbers}};
  }

 private:
  HostMemory<SkipAlarm> alarm_;
  uint64_t seen_ = 0;
};

}  // namespace mixprec::ops
