// The HDF5 C library, kept at arm's length. It can crash or loop on a damaged file, serialises all threads, and does
// not survive a full disk, so it only ever works in a short-lived child process.
#pragma once

#include <hdf5.h>

#include "container.hpp"

namespace radiance::golden {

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

/// Runs `work` in a child process and returns its reply. `work` may fill the file `scratch`, which shares its pages
/// with the parent. An exception, a crash, or running out of allowance becomes an InputError. While the parent
/// waits it calls `meanwhile`, a short step, for as long as that returns true.
struct Reply {
  Bytes message;
  Bytes scratch;
};
Reply run_in_child(const std::function<std::string(int scratch)>& work, const std::function<bool()>& meanwhile = {});

/// In the child: from now on, allows as much time and memory as working through this many bytes can need.
void allow_work_on(std::uint64_t bytes);

}  // namespace radiance::golden
