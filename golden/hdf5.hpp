// Thin ownership over the HDF5 C library.
#pragma once

#include <hdf5.h>

#include <filesystem>
#include <mutex>

#include "radiance/core/capture.hpp"

namespace radiance::hdf5 {

/// Throws an InputError with HDF5's own innermost message if `status` is negative.
hid_t checked(hid_t status, std::string_view doing);

class Handle {
 public:
  Handle(hid_t id, std::string_view doing) : id_(checked(id, doing)) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { H5Idec_ref(id_); }

  operator hid_t() const { return id_; }

 private:
  hid_t id_;
};

/// Not every build of HDF5 is thread-safe. Also stops it from printing its errors.
std::unique_lock<std::mutex> lock();

Capture read(const std::filesystem::path& path);
void write(const Capture& capture, const std::filesystem::path& path);

}  // namespace radiance::hdf5
