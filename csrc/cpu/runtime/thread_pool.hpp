// The CPU back end's threads.
#pragma once

#include <cstdint>

namespace mixprec::cpu {

constexpr int kMostThreads = 1024;

// The default is OMP_NUM_THREADS, or else the number of cores that this process may run on.
int get_num_threads();
void set_num_threads(int count);

// While an InterruptScope lives, the thread that made it calls check(context) a few times a second as it runs tasks, in
// the caller's floating-point environment. If the check throws, the tasks are abandoned and run_tasks throws the same
// exception. With a null check, tasks run to their end.
class InterruptScope {
 public:
  explicit InterruptScope(void (*check)(void*), void* context = nullptr);
  InterruptScope(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  friend void poll_interrupt();

  InterruptScope* const outer_;
  void (*const check_)(void*);
  void* const context_;
  int64_t due_ns_ = 0;  // It is set at the first poll, so that a GPU launch does not read the clock.
};

// Sets the time between checks, and returns the old one. Tests shorten it, so that small arrays will do.
int64_t exchange_interrupt_interval(int64_t ns);

// Called in a task, it throws if the job has been interrupted, or has failed on another thread. The pool polls between
// tasks, so only a task that can take more than some milliseconds needs to.
void poll_interrupt();

// Polls in every 1,024th round of a loop. It suits rounds that take from some nanoseconds to some microseconds.
[[gnu::always_inline]] inline void poll_interrupt_in_round(int64_t round) {
  if (__builtin_expect((round & 1023) == 1023, false)) poll_interrupt();
}

// Runs task(context, i) for every i in [0, count), in any order, and returns when all are done.
// Tasks run in the default floating-point environment, whatever the caller has set. If one throws, so does this.
void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context);

// Calls body(begin, end) on consecutive ranges of `grain` items that cover [0, count).
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  const auto task = [&](int64_t i) { body(i * grain, count - i * grain < grain ? count : (i + 1) * grain); };
  run_tasks((count + grain - 1) / grain,
            [](const void* context, int64_t i) { (*static_cast<decltype(&task)>(context))(i); }, &task);
}

// Elements per task of a memory-bound operation: enough work to pay for waking a thread.
constexpr int64_t kTaskElements = 1 << 16;

}  // namespace mixprec::cpu
