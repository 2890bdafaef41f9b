// A test double of HIP's runtime or, with AS_CUDA, of CUDA's driver. Device memory is host memory, and a stream's work
// waits until something synchronises. It enforces the documented rules, and as HIP it has these faults of ROCm too:
//   - the mappings of a reservation must have one size;
//   - a new mapping loses its first stores;
//   - an error stays set until it is read.
// DOUBLE_FAILS names a function that then always fails. Mappings and faults are told on standard error.
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace {

#ifdef AS_CUDA
constexpr bool is_hip = false;
constexpr std::size_t granularity = 2 << 20;
#define NAMED(hip, cuda) extern "C" int cuda
#else
constexpr bool is_hip = true;
constexpr std::size_t granularity = 4096;
#define NAMED(hip, cuda) extern "C" int hip
#endif
#define FUNCTION(name) NAMED(hip##name, cu##name)
// Whether it may be called during a capture.
#define ENTER(is_capturable) \
  if (const int status = enter(__func__, is_capturable)) return status

enum Error { invalid_value = 1, not_started = 3, no_code = 98, no_context = 201, unsupported = 801, in_capture = 900 };

using Work = std::vector<std::function<void()>>;

struct Mapping {
  std::size_t bytes;
  bool is_accessible = false;
  int stores_to_lose = 0;
};

pid_t owner = 0;
thread_local bool has_context = is_hip;
thread_local int last_error = 0;
Work pending;
Work* recording = nullptr;
std::map<char*, std::size_t> reservations;
std::map<char*, Mapping> mappings;  // Allocations too.

int fail(int error) { return last_error = error; }

int enter(const char* name, bool is_capturable) {
  if (is_hip && owner == 0) owner = getpid();
  // A forked child cannot use what its parent has started.
  if (owner != getpid()) return fail(not_started);
  if (!has_context && std::strstr(name, "Get") == nullptr && std::strstr(name, "cuDevice") == nullptr)
    return fail(no_context);
  if (recording != nullptr && !is_capturable) return fail(in_capture);
  const char* const failing = std::getenv("DOUBLE_FAILS");
  return failing != nullptr && std::strcmp(failing, name) == 0 ? fail(unsupported) : 0;
}

void tell(const char* event) { (void)!write(STDERR_FILENO, event, std::strlen(event)); }

Mapping* mapping_at(const void* address) {
  auto after = mappings.upper_bound(static_cast<char*>(const_cast<void*>(address)));
  if (after == mappings.begin()) return nullptr;
  auto& [start, mapping] = *--after;
  return address < start + mapping.bytes && mapping.is_accessible ? &mapping : nullptr;
}

bool is_on_device(const void* address, std::size_t bytes) {
  for (std::size_t offset = 0; offset < bytes; offset += 4096) {
    if (mapping_at(static_cast<const char*>(address) + offset) == nullptr) return false;
  }
  return bytes > 0 && mapping_at(static_cast<const char*>(address) + bytes - 1) != nullptr;
}

bool loses_store(void* address) {
  Mapping* const mapping = mapping_at(address);
  if (mapping == nullptr || mapping->stores_to_lose == 0) return false;
  --mapping->stores_to_lose;
  return true;
}

int enqueue(std::function<void()> work) {
  (recording != nullptr ? *recording : pending).push_back(std::move(work));
  return 0;
}

int finish() {
  for (const std::function<void()>& work : std::exchange(pending, {})) work();
  return 0;
}

int copy(void* destination, const void* source, std::size_t bytes, bool is_upload) {
  if (!is_on_device(is_upload ? destination : source, bytes)) return fail(invalid_value);
  return enqueue([=] {
    if (!loses_store(destination)) std::memcpy(destination, source, bytes);
  });
}

char* reserve(std::size_t bytes) {
  return static_cast<char*>(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

}  // namespace

FUNCTION(Init)(unsigned) {
  if (owner == 0) owner = getpid();
  return owner == getpid() ? 0 : fail(not_started);
}
NAMED(hipRuntimeGetVersion, cuDriverGetVersion)(int* version) { return *version = is_hip ? 70226015 : 12040, 0; }
NAMED(hipGetDeviceCount, cuDeviceGetCount)(int* count) {
  ENTER(true);
  return *count = 1, 0;
}
FUNCTION(DeviceGetName)(char* name, int bytes, int) { return std::snprintf(name, bytes, "A gfx double"), 0; }
NAMED(hipDeviceTotalMem, cuDeviceTotalMem_v2)(std::size_t* bytes, int) { return *bytes = std::size_t{8} << 30, 0; }
NAMED(hipDeviceSynchronize, cuCtxSynchronize)() {
  ENTER(false);
  return finish();
}

// Nothing is mapped next to an allocation.
NAMED(hipMalloc, cuMemAlloc_v2)(void** memory, std::size_t bytes) {
  ENTER(false);
  char* const start = reserve(bytes + (2 << 20)) + (1 << 20);
  mprotect(start, bytes, PROT_READ | PROT_WRITE);
  mappings[start] = {bytes, true};
  return *memory = start, 0;
}
NAMED(hipFree, cuMemFree_v2)(char* memory) {
  ENTER(false);
  finish();
  if (!mappings.contains(memory)) return fail(invalid_value);
  return munmap(memory - (1 << 20), mappings.extract(memory).mapped().bytes + (2 << 20));
}
NAMED(hipHostMalloc, cuMemHostAlloc)(void** memory, std::size_t bytes, unsigned) {
  ENTER(false);
  return *memory = std::malloc(bytes), 0;
}
NAMED(hipHostFree, cuMemFreeHost)(void* memory) { return std::free(memory), 0; }

NAMED(hipStreamCreateWithFlags, cuStreamCreate)(void** stream, unsigned) {
  ENTER(false);
  return *stream = &pending, 0;
}
NAMED(hipStreamDestroy, cuStreamDestroy_v2)(void*) { return 0; }
NAMED(hipEventCreateWithFlags, cuEventCreate)(void** event, unsigned) { return *event = &owner, 0; }
NAMED(hipEventDestroy, cuEventDestroy_v2)(void*) { return 0; }
FUNCTION(EventRecord)(void* event, void* stream) { return event == &owner && stream == &pending ? 0 : invalid_value; }
FUNCTION(StreamWaitEvent)(void*, void* event, unsigned) { return event == &owner ? 0 : invalid_value; }

// The plug-in's kernels.
FUNCTION(LaunchHostFunc)(void* stream, void (*function)(void*), void* argument) {
  ENTER(true);
  if (stream != &pending) return fail(invalid_value);
  return enqueue([=] {
    const auto before = std::signal(SIGSEGV, [](int) { tell("double: fault\n"), std::abort(); });
    function(argument);
    std::signal(SIGSEGV, before);
  });
}

NAMED(hipStreamBeginCapture, cuStreamBeginCapture_v2)(void*, int) {
  ENTER(false);
  return recording = new Work, 0;
}
FUNCTION(StreamEndCapture)(void*, Work** graph) {
  *graph = std::exchange(recording, nullptr);
  return *graph != nullptr ? 0 : fail(invalid_value);
}
FUNCTION(GraphDestroy)(Work* graph) { return delete graph, 0; }
FUNCTION(GraphInstantiateWithFlags)(Work** instance, const Work* graph, std::uint64_t) {
  ENTER(false);
  return *instance = new Work(*graph), 0;
}
FUNCTION(GraphLaunch)(const Work* instance, void*) {
  ENTER(false);
  return pending.insert(pending.end(), instance->begin(), instance->end()), 0;
}
FUNCTION(GraphExecDestroy)(Work* instance) { return delete instance, 0; }

FUNCTION(MemGetAllocationGranularity)(std::size_t* bytes, const int*, int) { return *bytes = granularity, 0; }
FUNCTION(MemCreate)(std::size_t** handle, std::size_t bytes, const int* properties, std::uint64_t flags) {
  ENTER(false);
  if (bytes % granularity != 0 || properties[0] != 1 || properties[2] != 1 || flags != 0) return fail(invalid_value);
  return *handle = new std::size_t(bytes), 0;
}
FUNCTION(MemRelease)(std::size_t* handle) { return delete handle, 0; }
FUNCTION(MemAddressReserve)(char** start, std::size_t bytes, std::size_t, void*, std::uint64_t) {
  ENTER(false);
  if (bytes % granularity != 0) return fail(invalid_value);
  tell("double: reservation\n");
  return reservations[*start = reserve(bytes)] = bytes, 0;
}
FUNCTION(MemAddressFree)(char* start, std::size_t bytes) {
  if (reservations[start] != bytes || mappings.lower_bound(start) != mappings.lower_bound(start + bytes)) std::abort();
  reservations.erase(start);
  return munmap(start, bytes);
}
FUNCTION(MemMap)(char* start, std::size_t bytes, std::size_t offset, const std::size_t* handle, std::uint64_t) {
  ENTER(false);
  const auto [first, size] = *std::prev(reservations.upper_bound(start));
  if (offset != 0 || bytes != *handle || (start - first) % granularity != 0 || start + bytes > first + size)
    return fail(invalid_value);
  for (auto other = mappings.lower_bound(first); other != mappings.lower_bound(first + size); ++other) {
    const bool overlaps = other->first < start + bytes && start < other->first + other->second.bytes;
    if (overlaps || (is_hip && other->second.bytes != bytes)) return fail(invalid_value);
  }
  return mappings[start] = {bytes, false, is_hip ? 1 : 0}, 0;
}
FUNCTION(MemSetAccess)(char* start, std::size_t bytes, const int* access, std::size_t count) {
  ENTER(false);
  if (!mappings.contains(start) || mappings[start].bytes != bytes || count != 1 || access[2] != 3)
    return fail(invalid_value);
  mappings[start].is_accessible = true;
  return mprotect(start, bytes, PROT_READ | PROT_WRITE);
}
// It does not wait for the stream.
FUNCTION(MemUnmap)(char* start, std::size_t bytes) {
  if (!mappings.contains(start) || mappings[start].bytes != bytes) return fail(invalid_value);
  mappings.erase(start);
  return madvise(start, bytes, MADV_DONTNEED) | mprotect(start, bytes, PROT_NONE);
}

#ifdef AS_CUDA

FUNCTION(DevicePrimaryCtxRetain)(void** context, int) {
  ENTER(false);
  return *context = &mappings, 0;
}
FUNCTION(CtxSetCurrent)(void* context) { return has_context = context == &mappings, 0; }
FUNCTION(DeviceGetAttribute)(int* value, int attribute, int) { return *value = attribute == 75 ? 8 : 6, 0; }
FUNCTION(GetErrorString)(int, const char** text) { return *text = "the double refuses", 0; }
FUNCTION(MemcpyAsync)(void* destination, const void* source, std::size_t bytes, void* stream) {
  ENTER(true);
  return stream == &pending ? copy(destination, source, bytes, mapping_at(source) == nullptr) : invalid_value;
}

#else

extern "C" const char* hipGetErrorString(int) { return "the double refuses"; }
FUNCTION(GetLastError)() { return std::exchange(last_error, 0); }
FUNCTION(GetDevicePropertiesR0600)(char* properties, int) {
  std::snprintf(properties, 256, "A gfx double");
  return std::snprintf(properties + 1160, 256, "gfx1201:xnack-"), 0;
}
FUNCTION(MemcpyAsync)(void* destination, const void* source, std::size_t bytes, int direction, void* stream) {
  ENTER(true);
  return stream == &pending ? copy(destination, source, bytes, direction == 1) : fail(invalid_value);
}
FUNCTION(Memcpy)(void* destination, const void* source, std::size_t bytes, int direction) {
  ENTER(false);
  const int status = copy(destination, source, bytes, direction == 1);
  return finish(), status;
}
FUNCTION(Memset)(void* destination, int value, std::size_t bytes) {
  ENTER(false);
  if (!is_on_device(destination, bytes)) return fail(invalid_value);
  return enqueue([=] {
    if (!loses_store(destination)) std::memset(destination, value, bytes);
  });
}

// To compiled kernels it is a card that they have no code for.
FUNCTION(LaunchKernel)() { return fail(no_code); }
extern "C" int __hipPushCallConfiguration() { return 0; }
extern "C" int __hipPopCallConfiguration() { return 0; }

#endif
