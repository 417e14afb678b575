// Chooses an instruction set at run time.
#include <atomic>
#include <stdexcept>
#include <type_traits>

#include "cpu/cpu.hpp"
#include "cpu/gemm/native/packed_matmul.hpp"
#include "cpu/kernel_table.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "ops/params/cast_quantize.hpp"
#include "ops/params/dtype_checks.hpp"

namespace mixprec::cpu {

#define MIXPREC_DECLARE_ISA(name) \
  namespace name {                \
  extern const Kernels kKernels;  \
  }
MIXPREC_DECLARE_ISA(sse2)
MIXPREC_DECLARE_ISA(avx2)
MIXPREC_DECLARE_ISA(avx512)
MIXPREC_DECLARE_ISA(neon)

namespace {

struct Isa {
  std::string name;
  const Kernels* kernels;
};

// The features tested here are the ones that CMakeLists.txt turns on for each instruction set. The list is never
// destroyed, since a daemon thread may start a kernel while the process exits.
const std::vector<Isa>& usable = *new auto([] {
#ifdef __x86_64__
  __builtin_cpu_init();
  std::vector<Isa> found{{"sse2", &sse2::kKernels}};
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back({"avx2", &avx2::kKernels});  // Every CPU with AVX2 has F16C.
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    found.push_back({"avx512", &avx512::kKernels});
  return found;
#else
  return std::vector<Isa>{{"neon", &neon::kKernels}};
#endif
}());

std::atomic<const Isa*> current = &usable.back();

const Kernels& kernels() { return *current.load()->kernels; }

// These operations change the caller's state as they go, so an interrupt waits until they have finished.
template <class Op>
bool updates_in_place(const Op&) {
  return std::is_same_v<Op, AdamOp> || std::is_same_v<Op, UnscaleCheckNormOp> ||
         std::is_same_v<Op, MultiTensorScaleOp> || std::is_same_v<Op, ScaleLossOp> || std::is_same_v<Op, UpdateScaleOp>;
}
bool updates_in_place(const QuantizeOp& op) { return op.history; }
bool updates_in_place(const QuantizeWithTransposeOp& op) { return updates_in_place(op.direct); }

template <class Op>
void run_kernel(void (*kernel)(const Op&), const Op& op) {
  if constexpr (requires { check_dtypes(op); }) check_dtypes(op);
  if (!updates_in_place(op)) return kernel(op);
  const InterruptScope uninterrupted(nullptr);
  kernel(op);
}

}  // namespace

std::vector<std::string> isas() {
  std::vector<std::string> names;
  for (const Isa& isa : usable) names.push_back(isa.name);
  return names;
}

std::string get_isa() { return current.load()->name; }

void set_isa(const std::string& name) {
  for (const Isa& isa : usable)
    if (isa.name == name) return current.store(&isa);
  throw std::invalid_argument("this CPU cannot run the instruction set '" + name + "'; its best is '" +
                              usable.back().name + "'");
}

#define MIXPREC_DISPATCH(name, Op) \
  void name(const Op& op) { run_kernel(kernels().name, op); }
MIXPREC_FOR_EACH_OPERATION(MIXPREC_DISPATCH)

void matmul(const MatmulOp& op, const TensorCore& core, const float* start) { kernels().matmul(op, core, start); }
bool packed_matmul(const PackedMatmulOp& op) { return kernels().packed_matmul(op); }

}  // namespace mixprec::cpu
