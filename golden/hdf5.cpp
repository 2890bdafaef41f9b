#include "hdf5.hpp"

#include <fmt/core.h>

#include "radiance/core/error.hpp"

namespace radiance::hdf5 {

hid_t checked(hid_t status, std::string_view doing) {
  if (status >= 0) return status;
  std::string cause;
  const auto keep_innermost = [](unsigned depth, const H5E_error2_t* error, void* text) -> herr_t {
    if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_innermost, &cause);
  throw InputError(fmt::format("cannot {}: {}", doing, cause));
}

std::unique_lock<std::mutex> lock() {
  static std::mutex mutex;
  std::unique_lock held(mutex);
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  return held;
}

}  // namespace radiance::hdf5
