#include "cuda/runtime.hpp"

#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda/driver.hpp"

namespace mixprec::cuda {
namespace {

using Flag = std::shared_ptr<std::atomic<bool>>;

// Runs on a driver thread, where neither CUDA nor Python may be called.
void raise_flag(void* flag) { **std::unique_ptr<Flag>(static_cast<Flag*>(flag)) = true; }

// Lets this thread allocate and wait while some stream is being captured.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

bool is_legacy(Stream stream) { return !stream.handle || stream.handle == cudaStreamLegacy; }

// While a blocking stream is being captured, any use of the legacy stream would spoil the capture.
bool legacy_stream_is_barred() {
  cudaStreamCaptureStatus status;
  if (cudaStreamIsCapturing(cudaStreamLegacy, &status) == cudaSuccess) return false;
  cudaGetLastError();
  return true;
}

// One device's memory for DeviceArray.
struct Pool {
  cudaMemPool_t handle = nullptr;
  std::vector<void*> dropped;  // Until the legacy stream can take them.

  // The default pool gives everything back at each synchronisation, and maps it again at the next
  // allocation. This one keeps up to a sixteenth of the device.
  void create(int device) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, device};
    uint64_t kept_bytes = device_info(device).memory_bytes / 16;
    check(cudaMemPoolCreate(&handle, &properties), "making a memory pool");
    check(cudaMemPoolSetAttribute(handle, cudaMemPoolAttrReleaseThreshold, &kept_bytes), "making a memory pool");
  }

  void free_dropped() {
    if (dropped.empty() || legacy_stream_is_barred()) return;
    for (void* data : std::exchange(dropped, {})) check(cudaFreeAsync(data, cudaStreamLegacy), "freeing device memory");
  }
};

template <class Body>
void with_pool(int device, Body body) {
  // Never destroyed: arrays can outlive static objects.
  static auto& mutex = *new std::mutex;
  static auto& pools = *new std::map<int, Pool>;
  const DeviceGuard guard(device);
  const OutsideCapture relaxed;
  const std::lock_guard lock(mutex);
  body(pools[device]);
}

}  // namespace

int device_count(std::string& reason) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return count;
  cudaGetLastError();
  reason = cudaGetErrorString(status);
  int driver = 0;
  if (cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0) reason = "no NVIDIA driver is installed";
  return 0;
}

int current_device() {
  int device;
  check(cudaGetDevice(&device), "asking for the current device");
  return device;
}

const DeviceInfo& device_info(int device) {
  static std::mutex mutex;
  static std::map<int, DeviceInfo> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;
  cudaDeviceProp p;
  check(cudaGetDeviceProperties(&p, device), "reading the device's properties");
  return known[device] = {p.name, 10 * p.major + p.minor, p.multiProcessorCount, int(p.sharedMemPerMultiprocessor),
                          int64_t(p.totalGlobalMem)};
}

// The device is set even when it is current already: that binds its context to a new thread, which the
// driver's tensor-map call needs. The way back is by context, because selecting a device that the
// caller has never used would start a context on it.
DeviceGuard::DeviceGuard(int device) {
  if (current_device() != device) {
    static const auto get_context = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
    static const auto set_context = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
    CUcontext previous = nullptr;
    get_context(&previous);
    restore_ = [previous] { set_context(previous); };
  }
  check(cudaSetDevice(device), "selecting the device");
}

DeviceGuard::~DeviceGuard() {
  if (restore_) restore_();
}

void* allocate(int64_t bytes, int device) {
  void* data = nullptr;
  with_pool(device, [&](Pool& pool) {
    if (!pool.handle) pool.create(device);
    pool.free_dropped();
    if (bytes) check(cudaMallocFromPoolAsync(&data, bytes, pool.handle, cudaStreamLegacy), "allocating device memory");
  });
  return data;
}

// Failures are dropped: this runs in destructors, also after CUDA has shut down.
void release(void* data, int device) noexcept {
  if (!data) return;
  try {
    with_pool(device, [&](Pool& pool) {
      pool.dropped.push_back(data);
      pool.free_dropped();
    });
  } catch (const std::runtime_error&) {
  }
}

void upload(void* target, const void* source, int64_t bytes, Stream stream) {
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, stream.handle), "copying to the device");
  // Pageable memory has been staged by now; pinned memory is read when the stream gets there.
  cudaPointerAttributes attributes;
  check(cudaPointerGetAttributes(&attributes, source), "copying to the device");
  if (attributes.type != cudaMemoryTypeUnregistered)
    check(cudaStreamSynchronize(stream.handle), "copying to the device");
}

void download(void* target, const void* source, int64_t bytes, Stream stream) {
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, stream.handle), "copying to the host");
  check(cudaStreamSynchronize(stream.handle), "copying to the host");
}

void fill_zero(void* target, int64_t bytes, Stream stream) {
  check(cudaMemsetAsync(target, 0, bytes, stream.handle), "clearing device memory");
}

void synchronize_device() { check(cudaDeviceSynchronize(), "waiting for the device"); }

void order_streams(Stream earlier, Stream later) {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "ordering two streams");
  const std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> owner(event, cudaEventDestroy);
  check(cudaEventRecord(event, earlier.handle), "ordering two streams");
  check(cudaStreamWaitEvent(later.handle, event), "ordering two streams");
}

bool is_capturing(Stream stream) {
  if (is_legacy(stream)) return false;
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream.handle, &status), "asking whether the stream is being captured");
  return status != cudaStreamCaptureStatusNone;
}

Flag watch(Stream stream) {
  const Flag flag = std::make_shared<std::atomic<bool>>(false);
  if (is_legacy(stream) && legacy_stream_is_barred()) return nullptr;
  if (!is_capturing(stream)) {
    check(cudaLaunchHostFunc(stream.handle, raise_flag, new Flag(flag)), "watching a stream");
    return flag;
  }
  cudaStreamCaptureStatus status;
  cudaGraph_t graph;
  cudaUserObject_t object;
  check(cudaStreamGetCaptureInfo(stream.handle, &status, nullptr, &graph), "watching a graph");
  check(cudaUserObjectCreate(&object, new Flag(flag), raise_flag, 1, cudaUserObjectNoDestructorSync),
        "watching a graph");
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "watching a graph");
  return flag;
}

void* allocate_filled(const void* source, int64_t bytes, int device) {
  void* data = nullptr;
  with_pool(device, [&](Pool& pool) {
    if (!pool.handle) pool.create(device);
    cudaStream_t side;
    check(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking), "setting up state");
    const std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> owner(side, cudaStreamDestroy);
    check(cudaMallocFromPoolAsync(&data, bytes, pool.handle, side), "allocating device memory");
    check(cudaMemcpyAsync(data, source, bytes, cudaMemcpyHostToDevice, side), "setting up state");
    check(cudaStreamSynchronize(side), "setting up state");
  });
  return data;
}

void* allocate_mailbox(int bytes) {
  constexpr int kSlabBytes = 1 << 16;
  static std::mutex mutex;
  static char* slab = nullptr;
  static int used = kSlabBytes;
  const std::lock_guard lock(mutex);
  if (used + bytes > kSlabBytes) {
    const OutsideCapture relaxed;
    check(cudaHostAlloc(&slab, kSlabBytes, cudaHostAllocPortable | cudaHostAllocMapped), "allocating pinned memory");
    used = 0;
  }
  return slab + std::exchange(used, used + bytes);
}

}  // namespace mixprec::cuda
