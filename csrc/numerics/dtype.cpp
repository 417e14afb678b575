#include "numerics/dtype.hpp"

#include <stdexcept>
#include <string>

namespace mixprec {

void throw_unlisted_dtype(DType type, uint64_t listed) {
  const bool is_known = unsigned(type) < unsigned(kDTypeCount);
  const std::string given = is_known ? kDTypeTraits[int(type)].name : "number " + std::to_string(int(type));
  std::string names;
  for (const DTypeTraits& row : kDTypeTraits)
    if (listed >> int(row.dtype) & 1) names += (names.empty() ? "" : ", ") + std::string(row.name);
  throw std::invalid_argument("this kernel is not built for dtype " + given + "; it takes " + names);
}

}  // namespace mixprec
