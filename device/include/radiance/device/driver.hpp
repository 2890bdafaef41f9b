// The calls of CUDA's driver and of HIP's runtime, which are found by name, so that nothing here links to either.
// gpu/module/module.cpp checks these declarations against the vendors' headers.
#pragma once

#include <array>
#include <map>
#include <string>

#include "radiance/device/pages.hpp"

namespace radiance::driver {

inline constexpr int pinned = 1;
inline constexpr int on_device = 1;
inline constexpr int read_write = 3;
inline constexpr int least_granularity = 0;
inline constexpr int to_device = 1;
inline constexpr int to_host = 2;
inline constexpr int non_blocking = 1;
inline constexpr int without_timing = 2;
inline constexpr int thread_local_capture = 1;
inline constexpr int major_capability = 75;
inline constexpr int minor_capability = 76;

using Handle = std::uint64_t;

struct Location {
  int type = on_device;
  int ordinal = 0;
};

struct Properties {
  int type = pinned;
  int handle_types = 0;
  Location location;
  std::array<std::uint64_t, 2> unused{};
};

struct Access {
  Location location;
  int flags = read_write;
};

/// A function that gives 0 for success. It is hipNAME, and cuNAME unless CUDA's driver has a name of its own.
template <class... Parameters>
struct Function {
  const char* name;
  const char* in_cuda = nullptr;
};

inline constexpr Function<unsigned> start{"Init"};
inline constexpr Function<int*> get_version{"RuntimeGetVersion", "cuDriverGetVersion"};
inline constexpr Function<int*> count_devices{"GetDeviceCount", "cuDeviceGetCount"};
inline constexpr Function<char*, int, int> get_name{"DeviceGetName"};
inline constexpr Function<Index*, int> get_total_bytes{"DeviceTotalMem", "cuDeviceTotalMem_v2"};
inline constexpr Function<> synchronize{"DeviceSynchronize", "cuCtxSynchronize"};

inline constexpr Function<void**, Index> allocate{"Malloc", "cuMemAlloc_v2"};
inline constexpr Function<void*> release{"Free", "cuMemFree_v2"};
inline constexpr Function<void**, Index, unsigned> allocate_pinned{"HostMalloc", "cuMemHostAlloc"};
inline constexpr Function<void*> release_pinned{"HostFree", "cuMemFreeHost"};

inline constexpr Function<void**, unsigned> create_stream{"StreamCreateWithFlags", "cuStreamCreate"};
inline constexpr Function<void*> destroy_stream{"StreamDestroy", "cuStreamDestroy_v2"};
inline constexpr Function<void**, unsigned> create_event{"EventCreateWithFlags", "cuEventCreate"};
inline constexpr Function<void*> destroy_event{"EventDestroy", "cuEventDestroy_v2"};
inline constexpr Function<void*, void*> record_event{"EventRecord"};
inline constexpr Function<void*, void*, unsigned> await_event{"StreamWaitEvent"};

inline constexpr Function<void*, int> begin_capture{"StreamBeginCapture", "cuStreamBeginCapture_v2"};
inline constexpr Function<void*, void**> end_capture{"StreamEndCapture"};
inline constexpr Function<void*> destroy_graph{"GraphDestroy"};
inline constexpr Function<void**, void*, std::uint64_t> instantiate_graph{"GraphInstantiateWithFlags"};
inline constexpr Function<void*, void*> launch_graph{"GraphLaunch"};
inline constexpr Function<void*> destroy_instance{"GraphExecDestroy"};

inline constexpr Function<Index*, const Properties*, int> get_granularity{"MemGetAllocationGranularity"};
inline constexpr Function<Handle*, Index, const Properties*, std::uint64_t> create_memory{"MemCreate"};
inline constexpr Function<Handle> release_memory{"MemRelease"};
inline constexpr Function<std::byte**, Index, Index, void*, std::uint64_t> reserve_range{"MemAddressReserve"};
inline constexpr Function<void*, Index> release_range{"MemAddressFree"};
inline constexpr Function<void*, Index, Index, Handle, std::uint64_t> map{"MemMap"};
inline constexpr Function<void*, Index> unmap{"MemUnmap"};
inline constexpr Function<void*, Index, const Access*, Index> set_access{"MemSetAccess"};

// Only in CUDA's driver.
inline constexpr Function<void**, int> retain_context{"DevicePrimaryCtxRetain"};
inline constexpr Function<void*> enter_context{"CtxSetCurrent"};
inline constexpr Function<int*, int, int> get_attribute{"DeviceGetAttribute"};
inline constexpr Function<void*, const void*, Index, void*> copy_anywhere{"MemcpyAsync"};

// Only in a runtime.
inline constexpr Function<> take_error{"GetLastError"};
inline constexpr Function<void*, const void*, Index, int, void*> copy{"MemcpyAsync"};

// Only in HIP's.
inline constexpr Function<void*, int> get_properties{"GetDevicePropertiesR0600"};
inline constexpr Function<void*, int> get_properties_before_rocm_6{"GetDeviceProperties"};
inline constexpr Function<void*, int, Index> fill{"Memset"};
inline constexpr Function<void*, const void*, Index, int> copy_now{"Memcpy"};

/// By name, the functions of the runtime that a module of kernels was linked to.
using Linked = std::map<std::string_view, void*>;

class Driver {
 public:
  /// With the library that the process has loaded, if any. The linked functions come before its own.
  explicit Driver(Vendor vendor, Linked linked = {});
  /// Loads the vendor's library unless the process has one. Throws a DeviceError if it cannot.
  static void load(Vendor vendor);

  Vendor vendor() const { return vendor_; }
  const std::string& path() const { return path_; }
  /// Whether the calls go to a runtime, which keeps a context by itself, rather than to CUDA's driver.
  bool is_runtime() const { return vendor_ == Vendor::amd || !linked_.empty(); }

  /// A failure leaves no error behind, which the next launch of a kernel would take for its own.
  template <class... Parameters>
  int call(const Function<Parameters...>& function, std::type_identity_t<Parameters>... arguments) const {
    void* const address = find(function.name, function.in_cuda);
    const int status = address != nullptr ? reinterpret_cast<int (*)(Parameters...)>(address)(arguments...) : missing;
    if (status != 0) clear_error();
    return status;
  }

  /// Throws a DeviceError that names the function.
  template <class... Parameters>
  void require(const Function<Parameters...>& function, std::type_identity_t<Parameters>... arguments) const {
    if (const int status = call(function, arguments...); status != 0) fail(status, function.name, function.in_cuda);
  }

  void clear_error() const;

 private:
  static constexpr int missing = -1;

  std::string symbol(const char* name, const char* in_cuda) const;
  void* find(const char* name, const char* in_cuda = nullptr) const;
  [[noreturn]] void fail(int status, const char* name, const char* in_cuda) const;

  Vendor vendor_;
  Linked linked_;
  std::string path_;
  void* library_;
};

}  // namespace radiance::driver
