// Views of the members of a struct that lies in a device's memory, so that Python need not know the struct's layout.
#pragma once

#include <cstddef>

#include "ops/context.hpp"

namespace mixprec::ops {

struct Field {
  std::string_view name;
  size_t offset;
  const ItemType& item;
};

template <class T>
const ItemType& item_type_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return kBoolItem;
  } else if constexpr (std::is_same_v<T, int32_t>) {
    return kInt32Item;
  } else {
    static_assert(std::is_same_v<T, float> || std::is_same_v<T, double>);
    return item_type(std::is_same_v<T, float> ? DType::kFp32 : DType::kFp64);
  }
}

#define MIXPREC_FIELD(Struct, member) \
  Field { #member, offsetof(Struct, member), item_type_of<decltype(Struct::member)>() }

// A view with no axes.
inline TensorView field_of(const TensorView& memory, std::string_view name, std::initializer_list<Field> fields) {
  const Field* field = std::ranges::find(fields, name, &Field::name);
  if (field == fields.end()) throw ValueError(concat("there is no field ", name));
  TensorView view = memory.restrided({}, {}, field->offset);
  view.item = &field->item;
  return view;
}

}  // namespace mixprec::ops
