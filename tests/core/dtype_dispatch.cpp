// Prints what the dtype table and the dispatchers do, one line for each case. test_dtype_dispatch.py reads the lines.
#include <cstdio>
#include <stdexcept>

#include "numerics/adamw.hpp"
#include "numerics/summation.hpp"
#include "ops/params/dtype_checks.hpp"
#include "ops/params/rowwise.hpp"

using namespace mixprec;

template <class Body>
void report(const char* what, const char* dtype, Body body) try {
  std::printf("%s %s: ", what, dtype);
  body();
  std::printf("returns\n");
} catch (const std::invalid_argument& error) {
  std::printf("%s\n", error.what());
}

void dispatch(DType type) {
  WideTypes::visit(type, []<DType kType>() { std::printf("%s ", kDTypeTraits[int(kType)].name); });
}

int main() {
  for (const DTypeTraits& row : kDTypeTraits) {
    const DType type = row.dtype;
    const Format format = format_of(type);
    std::printf("traits %s: %d %d %d %d %d %d %d\n", row.name, size_of(type), format.exponent_bits,
                format.mantissa_bits, format.has_infinity, padding_bits(type), is_half(type), is_fp8(type));

    char byte;
    const Elements array{&byte, type}, floats{&byte, DType::kFp32};
    const TensorEntry entry{1, 0, &byte, &byte, type, DType::kFp32};
    Parameter parameter{{1, 0, &byte, &byte, DType::kFp32, DType::kFp32}};
    parameter.moment_type = type;
    report("visit", row.name, [&] { dispatch(type); });
    report("norm weight", row.name, [&] { check_dtypes(RowwiseOp{.x = floats, .norm = {.weight = array}}); });
    report("elementwise out", row.name, [&] { check_dtypes(ElementwiseOp{.x = floats, .out = array}); });
    report("unscaled gradient", row.name, [&] { check_dtypes(UnscaleCheckNormOp{.list = {&entry, 1}}); });
    report("scaled gradient", row.name, [&] { check_dtypes(MultiTensorScaleOp{.list = {&entry, 1}}); });
    report("moments", row.name, [&] { check_dtypes(AdamOp{.list = {&parameter, 1}}); });
    report("serial sum", row.name,
           [&] { check_dtypes(SumOp{.source = array, .target = floats, .length = 1, .method = SumOp::kKahan}); });
  }
  report("visit", "junk", [] { dispatch(DType(99)); });
}
