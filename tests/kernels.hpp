// Kernels for these tests: the built-in ones, and wrappers that add one misdeed.
#pragma once

#include <algorithm>

#include "radiance/check/run.hpp"
#include "radiance/device/backend.hpp"
#include "radiance/device/emulator.hpp"
#include "radiance/reference/catalog.hpp"
#include "support.hpp"

namespace radiance::test {

inline const Backend& emulated() {
  static const Backend backend = open_backend("emulator");
  return backend;
}

inline Case case_of(std::string_view line) { return parse_case(find_op(case_op_name(line)), line); }

inline Kernel built_in(const std::string& name) {
  Kernel kernel = *std::ranges::find(emulated().kernels, name, &Kernel::name);
  kernel.laws.clear();
  return kernel;
}

/// The built-in kernel, on arguments that `change` has edited as it is launched.
inline Kernel with_arguments(const std::string& name, const std::function<void(Launch&)>& change) {
  Kernel kernel = built_in(name);
  kernel.launch = [right = kernel.launch, change](Launch launch) {
    change(launch);
    right(launch);
  };
  return kernel;
}

/// The built-in kernel, followed on its stream by `step`.
inline Kernel followed_by(const std::string& name, const std::function<void(const Launch&)>& step) {
  Kernel kernel = built_in(name);
  kernel.launch = [right = kernel.launch, step](const Launch& launch) {
    right(launch);
    emulator::enqueue(launch.stream, [=] { step(launch); });
  };
  return kernel;
}

/// Few and small cases.
inline RunOptions quickly(Index cases = 48) {
  return {.cases = cases, .generate = {.budget = 1 << 14}, .failure_limit = 1};
}

inline Report run(const Kernel& kernel, const RunOptions& options = quickly()) {
  return run_kernel(kernel, *emulated().device, options);
}

inline Verdict verdict_on(std::string_view line, const Kernel& kernel) {
  return run_case(case_of(line), kernel, *emulated().device, {.shrink = false}).verdict;
}

}  // namespace radiance::test
