// Letting go of the GIL, and everything that can wait for it again.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include "cpu/runtime/thread_pool.hpp"

namespace mixprec::bindings {

// Calls a function of Python's C API that may wait for the GIL, as any that runs Python code may.
//
// Before 3.14, an interpreter that is shutting down ends a daemon thread there with pthread_exit. Unwinding our frames
// would abort in a destructor, or free objects without the GIL, so the thread sleeps until the process ends. This is
// not inlined because a noexcept caller may terminate without running destructors.
template <class Function>
[[gnu::noinline]] void sleeping_at_shutdown(Function function) {
  struct Sleeper {
    bool has_returned = false;
    ~Sleeper() {
      while (!has_returned) pause();
    }
  } sleeper;
  function();
  sleeper.has_returned = true;
}

// Other Python threads run in its scope, and a long CPU kernel stops now and then to run signal handlers.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ~ReleasedGil() { take_back(thread_); }

  // Returns body(), which runs with the GIL.
  template <class Body>
  auto retaken(Body body) const {
    take_back(thread_);
    const struct Releaser {
      ~Releaser() { PyEval_SaveThread(); }
    } releaser;
    return body();
  }

 private:
  // Unlike PyGILState_Ensure, this is safe after the interpreter has gone.
  static void take_back(void* thread) {
    sleeping_at_shutdown([thread] { PyEval_RestoreThread(static_cast<PyThreadState*>(thread)); });
  }

  static void run_signal_handlers(void* self) {
    static_cast<ReleasedGil*>(self)->retaken([] {
      int status;
      sleeping_at_shutdown([&] { status = PyErr_CheckSignals(); });
      if (status < 0) throw pybind11::error_already_set();
    });
  }

  PyThreadState* const thread_ = PyEval_SaveThread();
  cpu::InterruptScope interrupts_{run_signal_handlers, this};
};

// Takes over the result of a Python API function, which is null if that raised.
inline pybind11::object owned(PyObject* result) {
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

// Every call of Python code goes through here. Unlike pybind11's calls, it builds no tuple.
template <class... Arguments>
pybind11::object called(pybind11::handle function, const Arguments&... arguments) {
  PyObject* const pointers[] = {nullptr, arguments.ptr()...};
  PyObject* result;
  sleeping_at_shutdown([&] {
    result = PyObject_Vectorcall(function.ptr(), pointers + 1, sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET,
                                 nullptr);
  });
  return owned(result);
}

// A property may run Python code too.
inline pybind11::object attribute(pybind11::handle object, pybind11::handle name) {
  PyObject* result;
  sleeping_at_shutdown([&] { result = PyObject_GetAttr(object.ptr(), name.ptr()); });
  return owned(result);
}

}  // namespace mixprec::bindings
