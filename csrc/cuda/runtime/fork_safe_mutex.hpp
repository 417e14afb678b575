// A mutex that is free in a forked child, where the thread that held it does not exist.
#pragma once

#include <pthread.h>

#include <utility>

namespace mixprec::cuda {

// Define it at namespace scope, since it must live as long as the process.
class ForkSafeMutex {
 public:
  ForkSafeMutex() : earlier_(std::exchange(latest_, this)) {
    if (!earlier_) pthread_atfork(nullptr, nullptr, free_all);
  }
  ForkSafeMutex(const ForkSafeMutex&) = delete;

  void lock() { pthread_mutex_lock(&mutex_); }
  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  static void free_all() {
    for (ForkSafeMutex* each = latest_; each; each = each->earlier_) pthread_mutex_init(&each->mutex_, nullptr);
  }

  static inline ForkSafeMutex* latest_ = nullptr;
  ForkSafeMutex* const earlier_;
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
};

}  // namespace mixprec::cuda
