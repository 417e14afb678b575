// mixprec.GroupedQuantized, whose attributes the extension reads. The operators check that they fit each other.
#pragma once

#include "bindings/ops/quantized.hpp"
#include "ops/groups.hpp"

namespace mixprec::bindings {

inline bool is_grouped(py::handle object) { return is_instance(object, hooks().grouped_class); }

inline py::object padded_of(const Call& call, const char* name, py::handle grouped) {
  py::object padded = grouped.attr("padded");
  if (!is_instance(padded, hooks().quantized_class))
    call.argument(ops::concat(name, ".padded"), padded).refuse_type("a Quantized");
  return padded;
}

inline ops::Grouping grouping_of(Call& call, const char* name, py::handle grouped) {
  const py::object block = call.argument(ops::concat(name, ".block"), grouped.attr("block")).block();
  return {call.integers(ops::concat(name, ".offsets"), grouped.attr("offsets")), dims_of(grouped.attr("shape")),
          block.cast<ops::Block>().value_or(ops::BlockShape{})};
}

}  // namespace mixprec::bindings
