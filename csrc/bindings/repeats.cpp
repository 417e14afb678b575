// Finds a call among the recorded ones, and runs it again. See python/mixprec/_core/repeats.py.
#include "bindings/call_key.hpp"
#include "bindings/recording.hpp"

namespace mixprec::bindings {
namespace {

// A recorded call, and the Python functions that do what only an array library or a generator can.
struct Known {
  Recording recording;
  int device;
  py::object stream, is_capturing;
  std::vector<py::object> allocators;
  py::object draw;
  std::vector<std::pair<py::object, size_t>> written;
  py::object build;
};

struct Repeater {
  KeyMaker keys;
  py::object holds, release_holds;

  py::object key_of(py::handle function, py::handle ambient, const py::tuple& args, const py::dict& kwargs) const {
    const auto call = keys.make(function, ambient, args, kwargs);
    return call ? py::object(py::make_tuple(call->key, call->arrays)) : py::none();
  }

  py::object repeat(const py::dict& store, py::handle function, py::handle ambient, const py::tuple& args,
                    const py::dict& kwargs) const {
    auto call = keys.make(function, ambient, args, kwargs);
    if (!call) return py::none();
    // Another thread may drop it from the store.
    const auto found = py::reinterpret_borrow<py::object>(PyDict_GetItemWithError(store.ptr(), call->key.ptr()));
    if (PyErr_Occurred()) throw py::error_already_set();
    const Known* const known = found ? found.cast<const Known*>() : nullptr;
    if (!known || !known->recording.fits(call->pointers)) return py::reinterpret_borrow<py::object>(Py_NotImplemented);

    const Where where{known->device, called(known->stream, py::int_(known->device)).cast<uintptr_t>()};
    if (where.second && called(known->is_capturing, py::cast(where)).cast<bool>()) return py::none();
    if (!known->recording.suits(where)) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
    if (py::len(holds)) called(release_holds);
    const py::tuple made(known->allocators.size());
    for (size_t i = 0; i < made.size(); ++i) {
      const py::tuple array_and_pointer = called(known->allocators[i]);
      made[i] = array_and_pointer[0];
      call->pointers.push_back(array_and_pointer[1].cast<uintptr_t>());
    }
    NoiseTuple noise{};
    if (!known->draw.is_none()) {  // Last, so that a call which fails leaves the generator as it was.
      const py::object drawn = called(known->draw, kwargs);
      if (drawn.is_none()) return py::none();
      noise = drawn.cast<NoiseTuple>();
    }
    {
      const ReleasedGil released;
      known->recording.repeat(where, call->pointers, noise);
    }
    for (const auto& [mark, index] : known->written) called(mark, call->arrays[index]);
    return called(known->build, made, kwargs);
  }
};

}  // namespace

void bind_repeats(py::module_& module) {
  py::class_<Recording>(module, "Recording")
      .def(py::init())
      .def("run", &Recording::run)
      .def("close", &Recording::close);
  py::class_<Known>(module, "Known")
      .def(py::init<Recording, int, py::object, py::object, decltype(Known::allocators), py::object,
                    decltype(Known::written), py::object>());
  py::class_<Repeater>(module, "Repeater")
      .def(py::init([](py::dict glances, py::dict containers, py::set plain, uintptr_t alignment, py::object holds,
                       py::object release_holds) {
        return Repeater{{glances, containers, plain, alignment}, holds, release_holds};
      }))
      .def("key_of", &Repeater::key_of)
      .def("repeat", &Repeater::repeat);
}

}  // namespace mixprec::bindings
