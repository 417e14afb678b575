// Many callers at once on the CPU back end's pool, for ThreadSanitizer. .ci/sanitize builds and runs it.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <vector>

#include "cpu/runtime/scratch.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "cuda/runtime/fork_safe_mutex.hpp"

using namespace mixprec::cpu;

// Plain writes and reads: only the pool orders them.
bool runs_each_task_once(int count) {
  std::vector<int> runs(count);
  parallel_for(count, 3, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++runs[i];
  });
  return std::ranges::count(runs, 1) == count;
}

bool passes_on_a_failure(int count) try {
  parallel_for(count, 1, [](int64_t begin, int64_t) {
    if (begin % 5 == 0) throw std::range_error("a task failed");
  });
  return false;
} catch (const std::range_error&) {
  return true;
}

// No task ends by itself, so the check must stop them all. It runs a job of its own first, as a signal handler may.
bool is_interrupted(int count) try {
  const InterruptScope scope([](void*) {
    const InterruptScope uninterrupted(nullptr);
    if (runs_each_task_once(50)) throw std::range_error("interrupted");
  });
  parallel_for(count, 1, [](int64_t begin, int64_t) {
    const Scratch<int64_t> room;
    for (*room = begin;; std::this_thread::yield()) poll_interrupt();
  });
  return false;
} catch (const std::range_error&) {
  return true;
}

mixprec::cuda::ForkSafeMutex first_mutex, second_mutex;

bool a_fork_frees_the_mutexes() {
  const std::lock_guard first(first_mutex), second(second_mutex);
  if (fork() == 0) {
    alarm(60);
    first_mutex.lock(), second_mutex.lock();
    _exit(0);
  }
  int status;
  return wait(&status) > 0 && status == 0;
}

int main() {
  std::atomic<int> faults = !a_fork_frees_the_mutexes();
  exchange_interrupt_interval(20'000);
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 4; ++caller)
    callers.emplace_back([&, caller] {
      for (int round = 0; round < 5000; ++round) {
        if (round % 100 == caller) set_num_threads(1 + round / 100 % 8);
        faults += !runs_each_task_once(round % 700) + !passes_on_a_failure(1 + round % 40);
        if (round % 10 == 0) faults += !is_interrupted(1 + round / 10 % 9);
      }
    });
  for (std::thread& caller : callers) caller.join();
  std::printf("%d faults\n", faults.load());
  return faults != 0;
}
