// An array of any library, as a pointer, a shape and strides.
#pragma once

#include <optional>
#include <string>

#include "ops/dims.hpp"
#include "ops/errors.hpp"
#include "ops/params/cast_quantize.hpp"

namespace mixprec::ops {

constexpr int kCpu = -1;          // The device number of host memory.
constexpr int kVectorBytes = 16;  // The alignment that TMA, cp.async and the widest loads need.

// A Python object. Operators only hand it back to the bindings.
using Handle = void*;

// NumPy, CuPy, PyTorch or DeviceArray. The bindings derive the adapters from it.
struct Library {
  std::string name;
};

// A NumPy dtype. Each has one ItemType, so they are compared by address.
struct ItemType {
  std::string name;
  int64_t bytes;
  std::optional<DType> dtype;  // Set for the floating-point types that kernels compute on.
  mutable Handle numpy_dtype = nullptr;

  bool operator==(const ItemType& other) const { return this == &other; }
  friend void append(std::string& text, const ItemType& item) { text += item.name; }
};

// tf32 is stored as float32. The caller of the second overload holds the GIL, since it may add an ItemType.
const ItemType& item_type(DType dtype);
const ItemType& item_type(std::string_view name, int64_t bytes);
extern const ItemType &kBoolItem, &kByteItem, &kInt32Item, &kInt64Item;

inline const char* name_of(DType dtype) { return kDTypeTraits[int(dtype)].name; }
// An int32 or an int64 in host memory, at any alignment.
int64_t read_integer(const char* address, const ItemType& item);
std::string device_name(int device);
Dims contiguous_strides(const Dims& shape, int64_t item_bytes);

// The bytes that a view touches, as offsets from its pointer.
struct Span {
  int64_t low, high;
};

// A view owns nothing. The OpContext that it came from keeps its owner alive.
struct TensorView {
  char* data;
  const ItemType* item;
  Dims shape, strides;  // Strides are in bytes.
  int device;
  bool writable;
  const Library* library;
  Handle owner;

  int ndim() const { return shape.size(); }
  int64_t size() const { return shape.product(); }
  int64_t item_bytes() const { return item->bytes; }
  DType dtype() const { return item->dtype.value(); }
  Elements elements() const { return {data, dtype()}; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  Span span() const;
  bool is_contiguous() const;
  bool is_disjoint() const;  // Whether its elements certainly keep clear of each other.
  bool is_aligned() const;   // Whether every element starts on a multiple of its size.
  bool starts_on(int64_t bytes) const { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }
  bool is_dense() const { return is_contiguous() && starts_on(item_bytes()); }  // As elementwise kernels need it.
  bool spans_meet(const TensorView& other) const;                               // If not, the two share no byte.

  TensorView restrided(Dims new_shape, Dims new_strides, int64_t offset_bytes = 0) const {
    return {data + offset_bytes, item, std::move(new_shape), std::move(new_strides), device, writable, library, owner};
  }
  TensorView transposed() const;  // With the last two axes swapped.
  TensorView permuted(const Dims& order) const;
  // One index of the first axis, which is dropped.
  TensorView at(int64_t index) const {
    return restrided(shape.without_first(1), strides.without_first(1), index * strides[0]);
  }
  // A range of one axis.
  TensorView sliced(int axis, int64_t begin, int64_t end) const {
    TensorView slice = *this;
    slice.shape[axis] = end - begin;
    if (slice.size()) slice.data += begin * strides[axis];
    return slice;
  }
  // The same elements in C order under another shape of the same size, or nothing if that would take a copy.
  std::optional<TensorView> reshaped(const Dims& new_shape) const;
  // Flat, if it fills its span. It is for work that ignores the elements' order, so that a transpose needs no copy.
  TensorView in_any_order() const;
};

}  // namespace mixprec::ops
