// Plain threads, started on first use. OpenMP would share its pool and its thread count with PyTorch, and hangs in a
// forked child, so it is used only where a caller asks for PyTorch's threads.
#include "cpu/runtime/thread_pool.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

#include "cpu/runtime/openmp_team.hpp"
#include "cpu/runtime/scratch.hpp"

namespace mixprec::cpu {
namespace {

// The time between interrupt checks. It is this long because a check may wait some milliseconds for the GIL.
std::atomic<int64_t> interval_ns = 100'000'000;

class FloatEnvironment {
 public:
  explicit FloatEnvironment(const std::fenv_t* wanted) {
    std::fegetenv(&saved_);
    std::fesetenv(wanted);
  }
  ~FloatEnvironment() { std::fesetenv(&saved_); }

  const std::fenv_t* saved() const { return &saved_; }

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

  // Guided scheduling: a thread claims long ranges of tasks first, which suits hardware prefetchers, and short ranges
  // last, so that all threads finish together.
  void work() {
    keeping_failure([this] {
      for (int64_t begin = next; begin < count; begin = next) {
        const int64_t end = begin + std::max<int64_t>((count - begin) / (4 * threads), 1);
        if (!next.compare_exchange_weak(begin, end)) continue;
        for (int64_t i = begin; i < end; ++i) {
          poll_interrupt();
          task(context, i);
        }
      }
    });
  }

  template <class Body>
  void keeping_failure(Body body) try {
    body();
  } catch (...) {
    next = count;
    if (!has_failed.exchange(true)) failure = std::current_exception();
  }
};

// A thread's part in a job. A task may run a job of its own, so these nest.
struct Participation {
  static inline thread_local const Participation* innermost = nullptr;

  explicit Participation(const Job& job) : job(job) {}
  ~Participation() { innermost = outer; }

  const Job& job;
  const Participation* const outer = std::exchange(innermost, this);
  // Another library may have turned on flush-to-zero or changed the rounding mode.
  const FloatEnvironment environment{FE_DFL_ENV};
};

// This is thrown to leave a task whose job already has a failure to report.
struct Abandoned {};

thread_local InterruptScope* interrupt_scope = nullptr;

// glibc allocates a loaded library's thread-local data at a thread's first use of it, and aborts the process if memory
// has run out by then. So a worker claims ours and the C++ runtime's as it starts, if there is room for them.
bool claim_thread_local_data() {
  constexpr size_t kRoomBytes = 1 << 20;
  void* const room = mmap(nullptr, kRoomBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return false;
  munmap(room, kRoomBytes);
  [[maybe_unused]] const volatile bool touched = interrupt_scope != nullptr, also_touched = std::uncaught_exceptions();
  take_scratch(0), give_back_scratch();  // Registering its destructor allocates too.
  return true;
}

// Waits briefly without sleeping. A thread that has slept is often woken on its waker's core, and the two then take
// turns there for milliseconds while another core is idle.
template <class Condition>
void spin_until(Condition condition) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!condition() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

class Pool {
 public:
  // The pool is never destroyed, since its threads outlive main(). A forked child has none of them, and makes a new
  // pool.
  static Pool* current;

  // The caller always works on its own job, so a job never waits for a thread to come free.
  void run(Job& job) {
    if (is_taken_.exchange(true)) return job.work();
    post(job);
    job.work();
    while (current == this && !has_finished()) job.keeping_failure(poll_interrupt);
    if (current != this)
      throw std::runtime_error("a signal handler forked during this call, and the child lacks its threads; call again");
    is_taken_ = false;
  }

 private:
  void post(Job& job) {
    {
      const std::lock_guard lock(mutex_);
      while (workers_ < job.threads - 1 && start_worker()) ++workers_;
      job_ = &job;
      vacancies_ = job.threads - 1;
    }
    posted_.notify_all();
  }

  // At a limit on threads or memory it fails, and fewer do the work. It waits for the new thread, so that no task takes
  // the memory which that thread has just found.
  bool start_worker() try {
    start_ = Start::kPending;
    std::thread([this] {
      const bool has_room = claim_thread_local_data();
      start_ = has_room ? Start::kReady : Start::kFailed;
      if (has_room) serve();
    }).detach();
    while (start_ == Start::kPending) std::this_thread::yield();
    return start_ == Start::kReady;
  } catch (const std::exception&) {
    return false;
  }

  bool has_finished() {
    std::unique_lock lock(mutex_);
    vacancies_ = 0;
    lock.unlock();
    spin_until([&] { return working_ == 0; });
    lock.lock();
    return finished_.wait_for(lock, std::chrono::nanoseconds(interval_ns.load()), [&] { return working_ == 0; });
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [&] { return vacancies_ > 0; });
      --vacancies_;
      ++working_;
      Job& job = *job_;
      lock.unlock();
      {
        const Participation participation(job);
        job.work();
      }
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
      lock.unlock();
      spin_until([&] { return vacancies_ > 0; });
      lock.lock();
    }
  }

  enum class Start { kPending, kReady, kFailed };
  std::atomic<Start> start_;
  std::atomic<bool> is_taken_ = false;
  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  Job* job_ = nullptr;
  int64_t workers_ = 0;
  std::atomic<int64_t> vacancies_ = 0, working_ = 0;  // They change only under the mutex.
};

bool is_forked_child = false;

Pool* Pool::current = [] {
  pthread_atfork(nullptr, nullptr, [] { current = new Pool, is_forked_child = true; });
  return new Pool;
}();

thread_local const OpenMpRuntime* openmp = nullptr;

// The whole team is started, since GNU's runtime ends the threads that a smaller team leaves out.
void run_on_team(const OpenMpRuntime& runtime, Job& job) {
  struct Team {
    Job& job;
    std::atomic<int64_t> vacancies;
  } team{job, job.threads};
  const auto serve = [](void* context) {
    auto& [job, vacancies] = *static_cast<Team*>(context);
    if (vacancies-- <= 0) return;
    const Participation participation(job);
    job.work();
  };
  const InterruptScope uninterrupted(nullptr);  // A signal handler must not run, or fork, inside a parallel region.
  runtime.parallel(serve, &team, 0, 0);
}

int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

// OMP_NUM_THREADS may list a number for each level of nesting, of which the first counts.
int default_num_threads() {
  const char* const setting = std::getenv("OMP_NUM_THREADS");
  const long wanted = setting ? std::strtol(setting, nullptr, 10) : 0;
  return wanted > 0 ? std::min<long>(wanted, kMostThreads) : usable_cores();
}

std::atomic<int> num_threads = default_num_threads();

}  // namespace

int get_num_threads() { return openmp ? std::min<int>(num_threads, openmp->get_max_threads()) : num_threads.load(); }
void set_num_threads(int count) { num_threads = count; }

OpenMpTeamScope::OpenMpTeamScope(const OpenMpRuntime* runtime)
    : outer_(std::exchange(openmp, is_forked_child ? nullptr : runtime)) {}

OpenMpTeamScope::~OpenMpTeamScope() { openmp = outer_; }

bool OpenMpTeamScope::is_active() { return openmp; }

InterruptScope::InterruptScope(void (*check)(void*), void* context)
    : outer_(std::exchange(interrupt_scope, this)), check_(check), context_(context) {}

InterruptScope::~InterruptScope() { interrupt_scope = outer_; }

int64_t exchange_interrupt_interval(int64_t ns) { return interval_ns.exchange(ns); }

void poll_interrupt() {
  const Participation* participation = Participation::innermost;
  if (participation->job.has_failed) throw Abandoned{};
  InterruptScope* const scope = interrupt_scope;
  if (!scope || !scope->check_) return;
  const int64_t now_ns = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  if (now_ns < scope->due_ns_) return;
  const bool is_first = std::exchange(scope->due_ns_, now_ns + interval_ns) == 0;
  if (is_first) return;
  while (participation->outer) participation = participation->outer;
  const FloatEnvironment callers(participation->environment.saved());
  scope->check_(scope->context_);
}

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  Job job{count, task, context, std::min<int64_t>(count, get_num_threads())};
  const Participation participation(job);
  if (job.threads <= 1)
    job.work();
  else if (openmp)
    run_on_team(*openmp, job);
  else
    Pool::current->run(job);
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace mixprec::cpu
