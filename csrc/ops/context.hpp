// One call of an operator: where it runs, and how arrays get into and out of the form that kernels take.
#pragma once

#include <optional>
#include <vector>

#include "cpu/runtime/thread_pool.hpp"
#include "cuda/runtime/runtime.hpp"
#include "ops/params/copy.hpp"
#include "ops/params/entry_points.hpp"
#include "ops/tensor.hpp"

namespace mixprec::ops {

#ifdef MIXPREC_WITH_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

// The caller's `out` argument, if there is one.
using Out = std::optional<TensorView>;

// Work that changes the caller's memory in place must not be left half done.
enum class CtrlC { kInterrupts, kWaits };

// Results belong to the library and device of the first input. Kernels run there too, unless the caller has sent host
// arrays through a GPU. An operator checks everything, then lays its arrays out, then launches, so that a call which
// raises has changed nothing.
//
// The virtual functions are all that an operator needs of Python. csrc/bindings/call.hpp provides them.
class OpContext {
 public:
  explicit OpContext(std::string_view function) : function_(function) { inputs_.reserve(kUsualInputs); }
  OpContext(const OpContext&) = delete;
  virtual ~OpContext() = default;

  std::string_view function() const { return function_; }
  cuda::Stream stream() const { return stream_; }
  const Library& library() const { return *library_; }
  int device() const { return stream_.device; }
  bool on_gpu() const { return device() != kCpu; }
  bool is_capturing();

  // Checks

  // Raises with the function's name in front. A message names the argument, what came, and what to pass.
  template <class Error = ValueError, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Error(concat(function_, ": ", parts...));
  }

  // An input must be in the first one's library and on its device, and no output may overlap it.
  void add_input(std::string_view name, const TensorView& view);
  void allow_overlap_with(std::string_view input_name);
  DType dtype_of(std::string_view name, const TensorView& view) const;  // Raises unless it is a float type.
  void check_writable(std::string_view name, const TensorView& view) const;
  // `meaning` tells the user where the wanted shape comes from.
  void check_shape(std::string_view name, const TensorView& view, const Dims& shape, std::string_view meaning) const;
  void check_min_axes(std::string_view name, const TensorView& view, int count, std::string_view pattern) const;
  // For an integer argument whose range depends on the arrays.
  virtual int64_t integer(std::string_view name, Handle argument, int64_t low, int64_t high) const = 0;
  virtual std::string repr(Handle object) const = 0;
  bool overlaps(const TensorView& a, const TensorView& b) { return a.spans_meet(b) && shares_memory(a, b); }

  // Memory. Whatever these allocate lives until the call returns.

  // The caller's `out`, checked, or else a new array.
  TensorView output(const Out& out, const Dims& shape, const ItemType& item, std::string_view name = "out");
  TensorView output(const Out& out, const Dims& shape, DType dtype, std::string_view name = "out") {
    return output(out, shape, item_type(dtype), name);
  }
  TensorView strided_output(const Dims& shape, const Dims& strides, const ItemType& item, int64_t bytes);

  // Contiguous memory on the device that computes.
  TensorView scratch(const Dims& shape, const ItemType& item);
  TensorView scratch(const Dims& shape, DType dtype) { return scratch(shape, item_type(dtype)); }
  char* workspace(int64_t bytes) { return bytes ? scratch({bytes}, kByteItem).data : nullptr; }
  virtual char* workspace_while_unlocked(int64_t bytes) = 0;  // The same, for code that runs without the GIL.
  TensorView zeros(const Dims& shape, const ItemType& item);  // One zero, broadcast.
  void clear(const TensorView& contiguous);

  // Inputs

  TensorView fetch(const TensorView& view);    // On the device that computes.
  TensorView pack(const TensorView& fetched);  // A contiguous copy.
  TensorView dense(const TensorView& view);    // Fetched, and packed unless it is dense.

  // Outputs. A kernel writes what `stage` returns, and `deliver` copies that to the target unless it is the target.

  TensorView stage(const TensorView& target, bool kernel_can_write_it);
  TensorView stage(const TensorView& target) { return stage(target, target.is_dense()); }
  void deliver(const TensorView& staged, const TensorView& target);

  // Tells an array's library that the array is changed in place. It may run Python code, and so be interrupted.
  virtual void mark_written(const TensorView& view) = 0;

  // Kernels

#define MIXPREC_DECLARE_LAUNCH(name, Op) void launch(const Op& op, CtrlC ctrl_c = CtrlC::kInterrupts);
  MIXPREC_FOR_EACH_OPERATION(MIXPREC_DECLARE_LAUNCH)

  // Runs `body` without the GIL. A long CPU kernel in it answers Ctrl-C.
  template <class Body>
  void unlocked(Body body) {
    run_unlocked([](void* erased) { (*static_cast<Body*>(erased))(); }, &body);
  }

  template <class Body>
  void unlocked(CtrlC ctrl_c, Body body) {
    unlocked([&] {
      std::optional<cpu::InterruptScope> uninterrupted;
      if (ctrl_c == CtrlC::kWaits) uninterrupted.emplace(nullptr);
      body();
    });
  }

  // The same, with a GPU current. Python refuses GPU arrays in a build without CUDA.
  template <class Body>
  void with_gpu([[maybe_unused]] int gpu, [[maybe_unused]] Body body) {
    if constexpr (kHasCuda)
      unlocked([&] {
        const cuda::DeviceGuard guard(gpu);
        body();
      });
    else
      fail<std::runtime_error>("this build of mixprec has no CUDA");
  }

  // Takes the next offset of the call's Generator if the rounding is stochastic. Call it once every check has passed.
  PhiloxState random_bits(Rounding rounding) {
    return rounding == Rounding::kStochastic ? next_philox_state() : PhiloxState{};
  }

  // Brings a Python DeviceState to this call's device, and orders this call after the state's last use.
  virtual char* address_of(Handle state) = 0;

  // Any library and device. These serve csrc/ops/memory.cpp.

  // A new array. `strides` is null for a contiguous one.
  virtual TensorView allocate(const Library& library, int device, const Dims& shape, const Dims* strides,
                              const ItemType& item, int64_t bytes) = 0;
  virtual const Library& numpy() const = 0;
  cuda::Stream stream_of(const Library& library, int device);
  bool is_capturing(cuda::Stream stream);

  // Frees what was allocated during its life. Kernels that use that memory must have been queued by then.
  class ScratchScope {
   public:
    explicit ScratchScope(OpContext& ctx) : ctx_(ctx), kept_(ctx.kept_count()) {}
    ScratchScope(const ScratchScope&) = delete;
    ~ScratchScope() { ctx_.release_after(kept_); }

   private:
    OpContext& ctx_;
    const size_t kept_;
  };

 protected:
  // Kernels run on this library's current stream from now on.
  virtual void run_on(const Library& library, int device);

  virtual void run_unlocked(void (*body)(void*), void* argument) = 0;
  virtual CUstream_st* current_stream(const Library& library, int device) = 0;
  virtual bool shares_memory(const TensorView& a, const TensorView& b) = 0;
  virtual void before_write(const TensorView& out) = 0;  // The array's library may refuse it.
  virtual PhiloxState next_philox_state() = 0;
  virtual TensorView gpu_scratch(int64_t bytes) = 0;
  virtual size_t kept_count() const = 0;
  virtual void release_after(size_t count) = 0;

  struct Input {
    std::string name;
    TensorView view;
  };
  std::vector<Input> inputs_;
  const Library* library_ = nullptr;

 private:
  static constexpr size_t kUsualInputs = 4;

  void check_place(std::string_view name, const TensorView& view) const;
  const TensorView& home() const { return inputs_.at(0).view; }

  const std::string_view function_;
  cuda::Stream stream_{kCpu, nullptr};
  std::optional<bool> is_capturing_;
};

// For tests: how often each kernel entry point has been launched.
std::vector<std::pair<const char*, int64_t>> launch_counts();

}  // namespace mixprec::ops
