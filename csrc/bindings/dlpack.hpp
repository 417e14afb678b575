// The structures of the DLPack 1.x ABI that more than one file reads.
#pragma once

#include "bindings/arrays.hpp"

namespace mixprec::bindings {

struct DLTensor {
  char* data;
  int32_t device_type, device_id, ndim;
  uint8_t type_code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

// Reads a library's arrays through its `__dlpack_c_exchange_api__`, which is far quicker than its adapter. It makes
// none of the adapter's checks for tracers, lazy negation or autograd, so the caller must have ruled those out.
class ExchangeReader {
 public:
  ExchangeReader(py::handle library, const py::capsule& table);

  // There is no view unless the array surely has memory on the CPU or a CUDA GPU, and a dtype that mixprec knows.
  std::optional<View> view_of(py::handle array) const;

 private:
  const Adapter& library_;
  int (*describe_)(void* array, DLTensor* tensor);
};

// Whether arrays of this dtype can move between libraries and devices.
bool is_movable(const ops::ItemType& item);

}  // namespace mixprec::bindings
