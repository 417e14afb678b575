// Plain threads, started on first use. OpenMP would share its pool and its thread count with
// PyTorch, and hangs in a forked child.
#include "cpu/thread_pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

namespace mixprec::cpu {
namespace {

// Another library may have turned on flush-to-zero or changed the rounding mode.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

struct Job {
  int64_t count;
  void (*task)(const void*, int64_t);
  const void* context;
  int64_t threads;
  std::atomic<int64_t> next = 0;
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure = nullptr;

  // Takes long stretches first and short ones last: hardware prefetchers want the one, and an even
  // finish the other.
  void work() try {
    const DefaultFloatEnvironment environment;
    for (int64_t begin = next; begin < count; begin = next) {
      const int64_t end = begin + std::max<int64_t>((count - begin) / (4 * threads), 1);
      if (!next.compare_exchange_weak(begin, end)) continue;
      for (int64_t i = begin; i < end; ++i) task(context, i);
    }
  } catch (...) {
    next = count;
    if (!has_failed.exchange(true)) failure = std::current_exception();
  }
};

class Pool {
 public:
  // The caller always works on its own job, so a job never waits for a thread to come free.
  void run(Job& job) {
    std::unique_lock owner(owner_, std::try_to_lock);
    if (!owner) return job.work();
    {
      const std::lock_guard lock(mutex_);
      try {
        for (; workers_ < job.threads - 1; ++workers_) std::thread(&Pool::serve, this).detach();
      } catch (const std::system_error&) {  // At a limit on threads or memory, fewer do the work.
      }
      job_ = &job;
      vacancies_ = job.threads - 1;
    }
    posted_.notify_all();
    job.work();
    std::unique_lock lock(mutex_);
    vacancies_ = 0;
    finished_.wait(lock, [&] { return working_ == 0; });
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [&] { return vacancies_ > 0; });
      --vacancies_;
      ++working_;
      Job& job = *job_;
      lock.unlock();
      job.work();
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  std::mutex owner_, mutex_;
  std::condition_variable posted_, finished_;
  Job* job_ = nullptr;
  int64_t workers_ = 0, vacancies_ = 0, working_ = 0;
};

// Never destroyed: its threads outlive main(). A forked child has none of them, and starts afresh.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

std::atomic<int> num_threads = usable_cores();

}  // namespace

int get_num_threads() { return num_threads; }
void set_num_threads(int count) { num_threads = count; }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  Job job{count, task, context, std::min<int64_t>(count, num_threads)};
  if (job.threads > 1)
    pool->run(job);
  else
    job.work();
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace mixprec::cpu
