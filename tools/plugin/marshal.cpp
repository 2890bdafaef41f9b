// Carries a launch across the C ABI, and its status back.
#include "marshal.hpp"

#include <fmt/format.h>

#include <array>
#include <deque>
#include <limits>

#include "radiance/core/error.hpp"

namespace radiance {
namespace {

double number_in(const std::string& word) {
  try {
    return parse_real(word, "");
  } catch (const InputError&) {
    return std::numeric_limits<double>::quiet_NaN();
  }
}

void invoke(const radiance_kernel& declared, const Launch& launch,
            const std::function<int(const radiance_call*)>& function) {
  std::vector<radiance_buffer> buffers;
  std::deque<std::string> dtypes;
  for (const auto& [operand, tensor] : launch.operands) {
    const std::string& dtype = dtypes.emplace_back(name(tensor.format));
    buffers.push_back({operand.c_str(), tensor.data, dtype.c_str(), static_cast<std::int32_t>(tensor.element_bytes()),
                       static_cast<std::int32_t>(tensor.rank()), tensor.shape.data(), tensor.strides.data()});
  }
  std::vector<radiance_scalar> scalars;
  for (const auto& [param, word] : launch.params) scalars.push_back({param.c_str(), word.c_str(), number_in(word)});
  std::array<char, 4096> message{};
  const radiance_call call{buffers.data(),
                           buffers.size(),
                           scalars.data(),
                           scalars.size(),
                           std::string_view(declared.backend) == "host" ? nullptr : launch.stream,
                           launch.scratch,
                           declared.user,
                           message.data(),
                           message.size() - 1};
  int status = RADIANCE_ERROR;
  try {
    status = function(&call);
  } catch (const std::exception& error) {
    radiance_stop(&call, status, error.what());
  } catch (...) {
    radiance_stop(&call, status, "the adapter threw something that is not a std::exception");
  }
  if (status == RADIANCE_DONE) return;
  const std::string reason = message[0] != 0 ? message.data() : "no reason was given";
  if (status == RADIANCE_DECLINED) throw Decline(reason);
  throw DeviceError(status == RADIANCE_ERROR ? reason : fmt::format("the adapter returned {}: {}", status, reason));
}

}  // namespace

void bind_functions(const radiance_kernel& declared, Kernel& kernel) {
  kernel.launch = [&declared](const Launch& launch) { invoke(declared, launch, declared.launch); };
  if (declared.scratch_bytes == nullptr) return;
  kernel.scratch_bytes = [&declared](const Launch& launch) {
    Index bytes = 0;
    invoke(declared, launch, [&](const radiance_call* call) { return declared.scratch_bytes(call, &bytes); });
    if (bytes < 0) throw DeviceError(fmt::format("the adapter asked for {} bytes of scratch", bytes));
    return bytes;
  };
}

}  // namespace radiance
