// Running tasks on the OpenMP threads of another library, in place of the pool's.
//
// After each of PyTorch's operators its threads spin for a while on their cores. A worker of the pool would have to be
// woken, and then to compete with one of them, which takes longer than a small product does.
#pragma once

namespace mixprec::cpu {

// Entry points of an OpenMP runtime that the process has loaded. The GNU, LLVM and Intel runtimes all have them.
struct OpenMpRuntime {
  void (*parallel)(void (*body)(void*), void* context, unsigned threads, unsigned flags);  // GOMP_parallel
  int (*get_max_threads)();                                                                // omp_get_max_threads
};

// While it lives, the tasks of the thread that made it run on that thread's OpenMP team, and get_num_threads() is at
// most the team's size. Like the other library's own work, they cannot be interrupted. It does nothing for a null
// runtime, or in a forked child, where OpenMP would wait for threads that no longer exist.
class OpenMpTeamScope {
 public:
  explicit OpenMpTeamScope(const OpenMpRuntime* runtime);
  OpenMpTeamScope(const OpenMpTeamScope&) = delete;
  ~OpenMpTeamScope();

  static bool is_active();

 private:
  const OpenMpRuntime* const outer_;
};

}  // namespace mixprec::cpu
