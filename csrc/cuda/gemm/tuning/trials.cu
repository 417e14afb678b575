// Each candidate runs once for a checksum of its output, which also loads its kernel. Then come the rounds, in which a
// sample is a few launches between two events. Two things would make a short GEMM's time false. Its operands would stay
// in L2, where a model's weights do not, so the launches rotate through copies of them. And the GPU would wait for the
// host between launches, so a delay before each sample lets the host get ahead.
#include <algorithm>
#include <cmath>

#include "cuda/gemm/tuning/trials.hpp"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/ordering.hpp"

namespace mixprec::cuda::gemm::tuning {
namespace {

constexpr const char* kTuning = "timing a GEMM's plans";

// Between two uses of a copy, this many times the size of L2 is moved, unless that would take too many copies.
constexpr int kL2Multiple = 3, kMostCopies = 64;
// A sample should last about 200 us, by the cost model, so that the events' own few microseconds do not count.
constexpr double kSampleClocks = 350'000;
constexpr int kMostLaunches = 4;
// The host takes less than this to queue one sample.
constexpr int kDelayMicroseconds = 80;
// A copy's address equals its original's modulo this, so that both take the same paths through a kernel.
constexpr int64_t kAlignment = 256;
constexpr int kChecksumThreads = 256, kChecksumCtasPerSm = 8;

__global__ void delay_kernel(int microseconds) {
  for (int i = 0; i < microseconds; ++i) __nanosleep(1000);
}

// Adds up SplitMix64's hash of each word and its position. The hash is a bijection, so one wrong word always shows.
__global__ void checksum_kernel(const uint64_t* words, int64_t count, unsigned long long* checksum) {
  unsigned long long sum = 0;
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    uint64_t hash = words[i] + i * 0x9E3779B97F4A7C15ull;
    hash = (hash ^ (hash >> 30)) * 0xBF58476D1CE4E5B9ull;
    hash = (hash ^ (hash >> 27)) * 0x94D049BB133111EBull;
    sum += hash ^ (hash >> 31);
  }
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(ptx::kAllLanes, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(checksum, sum);
}

// The memory from the lowest address of an array to its highest.
struct Span {
  char* begin = nullptr;
  int64_t bytes = 0;

  Span(const MatmulOp& op, const Matrices& matrices, int64_t rows, int64_t columns) {
    if (!matrices.data) return;
    begin = matrices.data, bytes = size_of(matrices.type);
    const auto extend = [&](int64_t length, int64_t stride) {
      begin += std::min<int64_t>((length - 1) * stride, 0);
      bytes += std::abs((length - 1) * stride);
    };
    extend(rows, matrices.row_stride);
    extend(columns, matrices.column_stride);
    for (int axis = 0; axis < kBatchAxes; ++axis)
      extend(axis == kGroupAxis && op.groups.ends ? std::max(op.groups.count, 1) : op.batch[axis],
             matrices.batch_strides[axis]);
  }

  int64_t misalignment() const { return reinterpret_cast<uintptr_t>(begin) % kAlignment; }
  int64_t scratch_bytes() const { return bytes ? round_up(misalignment() + bytes, kAlignment) : 0; }
  // Points `matrices` at the same layout in scratch memory.
  void move(Matrices& matrices, char* scratch) const {
    matrices.data = scratch + misalignment() + (matrices.data - begin);
  }
};

// The GEMM several times over, each with an output in scratch memory. All but the first also have their own inputs.
class Copies {
 public:
  Copies(const MatmulOp& op, Stream stream, const Workspace& workspace) {
    const Span out(op, op.out, op.m, op.n), a(op, op.a.values, op.m, op.k), b(op, op.b.values, op.n, op.k),
        c(op, op.c, op.m, op.n);
    const int64_t copy_bytes = out.scratch_bytes() + a.scratch_bytes() + b.scratch_bytes() + c.scratch_bytes();
    int l2_bytes;
    check(cudaDeviceGetAttribute(&l2_bytes, cudaDevAttrL2CacheSize, stream.device), kTuning);
    ops_.assign(std::clamp<int64_t>(ceil_div(int64_t(kL2Multiple) * l2_bytes, copy_bytes), 1, kMostCopies), op);

    first_output_bytes = out.scratch_bytes();
    char* next = first_output = workspace(first_output_bytes + (ops_.size() - 1) * copy_bytes);
    const auto copy_input = [&](const Span& span, Matrices& matrices) {
      if (!span.bytes) return;
      check(
          cudaMemcpyAsync(next + span.misalignment(), span.begin, span.bytes, cudaMemcpyDeviceToDevice, stream.handle),
          kTuning);
      span.move(matrices, std::exchange(next, next + span.scratch_bytes()));
    };
    for (MatmulOp& copy : ops_) {
      out.move(copy.out, std::exchange(next, next + out.scratch_bytes()));
      if (&copy == &first()) continue;
      copy_input(a, copy.a.values);
      copy_input(b, copy.b.values);
      copy_input(c, copy.c);
    }
  }

  const MatmulOp& first() const { return ops_[0]; }
  const MatmulOp& next() { return ops_[++uses_ % ops_.size()]; }

  char* first_output;
  int64_t first_output_bytes;

 private:
  std::vector<MatmulOp> ops_;
  size_t uses_ = 0;
};

// The caller's workspace lives until the call returns, and hundreds of launches would each take their own. They run
// one after another, so they can share it.
class SharedWorkspace {
 public:
  explicit SharedWorkspace(const Workspace& source) : source_(source) {}

  Workspace for_one_launch() {
    return [this, request = size_t(0)](int64_t bytes) mutable {
      if (request == blocks_.size()) blocks_.emplace_back();
      auto& [data, capacity] = blocks_[request++];
      if (capacity < bytes) data = source_(bytes), capacity = bytes;
      return data;
    };
  }

 private:
  const Workspace& source_;
  std::vector<std::pair<char*, int64_t>> blocks_;
};

class GpuTrials final : public Trials {
 public:
  GpuTrials(const MatmulOp& op, const std::vector<Plan>& candidates, int rounds, const Launch& launch_plan,
            Stream stream, const Workspace& workspace)
      : device_(stream.device),
        candidates_(candidates.size()),
        launches_(std::clamp<double>(std::ceil(kSampleClocks / candidates[0].clocks), 1, kMostLaunches)),
        checksums_(static_cast<uint64_t*>(allocate_pinned(candidates_ * sizeof(uint64_t)))) {
    create_events(rounds, stream);
    Copies copies(op, stream, workspace);
    SharedWorkspace shared(workspace);

    const int64_t checksum_bytes = candidates_ * sizeof(uint64_t), words = copies.first_output_bytes / sizeof(uint64_t);
    auto* const checksums = reinterpret_cast<unsigned long long*>(workspace(checksum_bytes));
    const int64_t ctas = std::min<int64_t>(ceil_div(words, kChecksumThreads), kChecksumCtasPerSm * sms_of(stream));
    fill_zero(checksums, checksum_bytes, stream);
    for (int candidate = 0; candidate < candidates_; ++candidate) {
      fill_zero(copies.first_output, copies.first_output_bytes, stream);
      launch_plan(copies.first(), candidates[candidate], shared.for_one_launch());
      launch(checksum_kernel, {ctas, kChecksumThreads}, stream, reinterpret_cast<const uint64_t*>(copies.first_output),
             words, checksums + candidate);
    }
    check(cudaMemcpyAsync(checksums_, checksums, checksum_bytes, cudaMemcpyDeviceToHost, stream.handle), kTuning);

    const bool is_short = launches_ * candidates[0].clocks < kSampleClocks;
    for (int round = 0; round < rounds; ++round) {
      for (const int candidate : round_order(candidates_, round)) {
        const Sample& sample = samples_[round][candidate];
        if (is_short) launch(delay_kernel, {1, 1}, stream, kDelayMicroseconds);
        check(cudaEventRecord(sample.start.get(), stream.handle), kTuning);
        for (int i = 0; i < launches_; ++i) launch_plan(copies.next(), candidates[candidate], shared.for_one_launch());
        check(cudaEventRecord(sample.end.get(), stream.handle), kTuning);
        last_event_ = sample.end.get();
      }
    }
  }

  // Destroying an event would start a context on the current device, which the program may never have used.
  ~GpuTrials() override {
    try {
      on_device([&] { samples_.clear(); });
    } catch (const std::runtime_error&) {
    }
  }

  // A failure counts as done, and `read` then throws it.
  bool is_done() const override {
    return on_device([&] { return outcome(cudaEventQuery(last_event_)) != cudaErrorNotReady; });
  }

  void wait() const override {
    on_device([&] { outcome(cudaEventSynchronize(last_event_)); });
  }

  Measurements read() const override {
    return on_device([&] {
      constexpr float kLeastMilliseconds = 1e-6f;  // The verdict divides by times.
      Measurements measurements{{checksums_, checksums_ + candidates_}};
      for (const std::vector<Sample>& round : samples_) {
        std::vector<double>& seconds = measurements.rounds.emplace_back();
        for (const Sample& sample : round) {
          float milliseconds;
          check(cudaEventElapsedTime(&milliseconds, sample.start.get(), sample.end.get()), kTuning);
          seconds.push_back(std::max(milliseconds, kLeastMilliseconds) / 1e3 / launches_);
        }
      }
      return measurements;
    });
  }

 private:
  static cudaError_t outcome(cudaError_t status) {
    if (status != cudaSuccess) cudaGetLastError();
    return status;
  }

  struct DestroyEvent {
    void operator()(cudaEvent_t event) const { outcome(cudaEventDestroy(event)); }
  };
  struct Sample {
    std::unique_ptr<CUevent_st, DestroyEvent> start, end;
  };

  void create_events(int rounds, Stream stream) {
    const ContextGuard guard(context_for_events(stream));
    const auto create = [] {
      cudaEvent_t event;
      check(cudaEventCreate(&event), kTuning);
      return std::unique_ptr<CUevent_st, DestroyEvent>(event);
    };
    samples_.resize(rounds);
    for (std::vector<Sample>& round : samples_)
      for (int candidate = 0; candidate < candidates_; ++candidate) round.push_back({create(), create()});
  }

  // Any thread may ask about the trials, while any stream is being captured.
  template <class Body>
  std::invoke_result_t<Body> on_device(Body body) const {
    const DeviceGuard guard(device_);
    const RelaxedCaptureMode relaxed;
    return body();
  }

  const int device_, candidates_, launches_;
  uint64_t* const checksums_;                 // In pinned memory, so that the copy to it does not wait.
  std::vector<std::vector<Sample>> samples_;  // For each round and candidate.
  cudaEvent_t last_event_ = nullptr;
};

}  // namespace

std::unique_ptr<Trials> queue_trials(const MatmulOp& main_pass, const std::vector<Plan>& candidates, int rounds,
                                     const Launch& launch_plan, Stream stream, const Workspace& workspace) {
  return std::make_unique<GpuTrials>(main_pass, candidates, rounds, launch_plan, stream, workspace);
}

}  // namespace mixprec::cuda::gemm::tuning
