// The package's Python objects that the extension uses. The package hands them to `connect` as it is imported.
#pragma once

#include "bindings/bindings.hpp"

namespace mixprec::bindings {

// clang-format off
#define MIXPREC_FOR_EACH_HOOK(X)                                                                \
  X(adapters) X(adapter_for) X(unusable_array) X(cupy)             /* _core/arrays/ */          \
  X(require_gpu) X(named_device)                                   /* _core/device.py */        \
  X(call_site)                                                     /* _core/site.py */          \
  X(find_type) X(find_unstored_format) X(format_class)             /* _core/formats.py */       \
  X(autocast_type) X(open_regions)                                 /* _core/autocast.py */      \
  X(default_generator)                                             /* _core/random.py */        \
  X(quantized_class) X(grouped_class)                              /* _ops/quantized.py */      \
  X(tensor_core_model)                                             /* _ops/matmul.py */
// clang-format on

// They are never released, since that cannot be done after the interpreter has gone.
struct Hooks {
#define MIXPREC_DECLARE_HOOK(name) py::handle name;
  MIXPREC_FOR_EACH_HOOK(MIXPREC_DECLARE_HOOK)
};

inline Hooks& hooks() {
  static Hooks all;
  return all;
}

}  // namespace mixprec::bindings
