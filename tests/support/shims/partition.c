// Preloaded, this imitates a green context of GPU 0, for a GPU or a simulator that has none. Every stream but the
// default ones belongs to it. It refuses the launches that `partition_sms` SMs have no room for.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

enum { kTooLarge = 720, kInvalidClusterSize = 912, kCooperative = 2, kClusterDimension = 4 };

typedef struct {
  int id, padding;
  unsigned values[16];
} Attribute;

typedef struct {
  unsigned grid[3], block[3];
  size_t shared_bytes;
  void* stream;
  Attribute* attributes;
  unsigned attribute_count;
} Launch;

int partition_sms, is_current;  // The test sets these.
static char partition;

#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD), #name))

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel, int threads, size_t shared_bytes);

static int largest_cluster(void) { return (partition_sms + 1) / 2; }

int cudaLaunchKernelExC(const Launch* launch, const void* kernel, void** arguments) {
  const int is_inside = is_current || (uintptr_t)launch->stream > 2;
  for (unsigned i = 0; is_inside && i < launch->attribute_count; ++i) {
    const Attribute* attribute = &launch->attributes[i];
    if (attribute->id == kClusterDimension && attribute->values[0] > largest_cluster()) return kInvalidClusterSize;
    if (attribute->id != kCooperative) continue;
    int per_sm;
    REAL(cudaOccupancyMaxActiveBlocksPerMultiprocessor)(&per_sm, kernel, launch->block[0], launch->shared_bytes);
    if (launch->grid[0] > per_sm * partition_sms) return kTooLarge;
  }
  return REAL(cudaLaunchKernelExC)(launch, kernel, arguments);
}

int cudaOccupancyMaxPotentialClusterSize(int* blocks, const void* kernel, const Launch* launch) {
  const int status = REAL(cudaOccupancyMaxPotentialClusterSize)(blocks, kernel, launch);
  if (is_current && *blocks > largest_cluster()) *blocks = largest_cluster();
  return status;
}

int cudaSetDevice(int device) { return is_current = 0, REAL(cudaSetDevice)(device); }

static int (*real_get_current)(void**), (*real_set_current)(void*);

static int get_current(void** context) { return is_current ? (*context = &partition, 0) : real_get_current(context); }
static int set_current(void* context) {
  is_current = context == &partition;
  return is_current ? REAL(cudaSetDevice)(0) : real_set_current(context);
}
static int get_stream_context(void* stream, void** context) { return *context = &partition, 0; }
static int get_id(void* context, uint64_t* id) { return *id = 77, 0; }
static int get_resource(void* context, unsigned* resource, int type) { return resource[24] = partition_sms, 0; }
static int get_address(const char* name, void** function) { return *function = get_resource, 0; }

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, uint64_t flags, void* found) {
  if (!strcmp(name, "cuStreamGetCtx")) return *function = get_stream_context, 0;
  if (!strcmp(name, "cuCtxGetId")) return *function = get_id, 0;
  if (!strcmp(name, "cuGetProcAddress")) return *function = get_address, 0;
  const int status = REAL(cudaGetDriverEntryPointByVersion)(name, function, version, flags, found);
  if (!strcmp(name, "cuCtxGetCurrent")) real_get_current = *function, *function = get_current;
  if (!strcmp(name, "cuCtxSetCurrent")) real_set_current = *function, *function = set_current;
  return status;
}
