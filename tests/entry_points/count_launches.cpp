// Takes the host code of a GPU module through a run's cases, and names each kernel that it never launches.
// Nothing runs, so operands need no memory. CUDA's code chooses by the card, so it is asked as an H100 and as an RTX.
#include <cxxabi.h>
#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>

#include "../../device/kernels/kernels.hpp"
#include "radiance/check/run.hpp"
#include "radiance/core/shared_memory.hpp"
#include "radiance/fixtures/plan.hpp"
#include "radiance/fixtures/series.hpp"
#include "radiance/reference/catalog.hpp"

namespace {

using namespace radiance;

struct Entry {
  const void* function;
  const char* name;
  bool is_launched;
};
using Entries = std::array<Entry, 1024>;

Entries& entries() {
  static const std::shared_ptr<Entries> all = shared_with_children<Entries>();
  return *all;
}
Entry& entry_of(const void* function) { return *std::ranges::find(entries(), function, &Entry::function); }

struct Card {
  int capability;
  int shared_bytes;
} card;

void launch_case(const Kernel& kernel, const Case& drawn) {
  const Op& op = *drawn.op;
  auto* const nowhere = reinterpret_cast<std::byte*>(4096);
  Launch launch{.scratch = nowhere};
  for (const ParamSpec& param : op.params) {
    const std::string& value = drawn.settings.at(param.name);
    launch.params[param.name] = value == "auto" && param.type == ParamType::real ? "1" : value;
  }
  const Plan plan = plan_case(drawn);
  for (const auto& [operand, format, shape, layout] : plan.operands)
    launch.operands[op[operand].name] = {format, shape, layout.strides(shape),
                                         nowhere + layout.offset * info(format).bytes};
  try {
    kernel.launch(launch);
  } catch (const Decline&) {
    return;
  }
}

void launch_run() {
  for (const Kernel& kernel : kernels::built_in()) {
    const Op& op = find_op(kernel.op);
    // As check/run/run.cpp sets them for a GPU.
    GenerateOptions options{
        .narrowing = intersect(op, {}, kernel.serves), .laws = kernel.laws, .served_scale = gpu_served_scale};
    options.narrowing.insert({{"wave", {"32"}}, {"thread_order", {"forward"}}});
    options.repeats.insert(options.repeats.end(), {2, 6});
    std::erase(options.laws, law::graph);
    Series series(op, RunOptions().seed, options);
    for (Index index = 0; index < default_cases; ++index) launch_case(kernel, series[index]);
  }
}

}  // namespace

extern "C" {
void __hipRegisterFunction(void* /*module*/, const void* function, char* name) { entry_of(nullptr) = {function, name}; }
void __cudaRegisterFunction(void* module, const void* function, char* name) {
  __hipRegisterFunction(module, function, name);
}
int hipLaunchKernel(const void* function) { return (entry_of(function).is_launched = true) ? 0 : 1; }
int cudaLaunchKernelExC(const void* /*configuration*/, const void* function) { return hipLaunchKernel(function); }
int cudaDeviceGetAttribute(int* value) { return (*value = card.shared_bytes) > 0 ? 0 : 1; }
// ptxVersion follows three sizes and two integers.
int cudaFuncGetAttributes(int* attributes) { return (attributes[8] = card.capability) > 0 ? 0 : 1; }

#define DOES_NOTHING(name) \
  int name() { return 0; }
DOES_NOTHING(__cudaGetKernel)
DOES_NOTHING(__cudaLaunchKernel)
DOES_NOTHING(__cudaPopCallConfiguration)
DOES_NOTHING(__cudaRegisterFatBinary)
DOES_NOTHING(__cudaRegisterFatBinaryEnd)
DOES_NOTHING(__cudaUnregisterFatBinary)
DOES_NOTHING(cudaFuncSetAttribute)
DOES_NOTHING(cudaGetDevice)
DOES_NOTHING(cudaGetErrorString)
DOES_NOTHING(cudaGetLastError)
DOES_NOTHING(__hipPopCallConfiguration)
DOES_NOTHING(__hipPushCallConfiguration)
DOES_NOTHING(__hipRegisterFatBinary)
DOES_NOTHING(__hipUnregisterFatBinary)
DOES_NOTHING(hipGetErrorString)
DOES_NOTHING(hipGetLastError)
}

int main() {
  for (const Card each : {Card{90, 227 << 10}, Card{80, 99 << 10}}) {
    card = each;
    if (fork() == 0) {
      launch_run();
      _exit(0);
    }
    if (int status = 0; wait(&status) < 0 || status != 0) return 2;
  }
  // Two files may hold the same kernel.
  std::map<std::string, bool> by_name;
  for (const Entry& entry : std::span(entries().data(), &entry_of(nullptr))) by_name[entry.name] |= entry.is_launched;
  const auto missed = std::ranges::count_if(by_name, [](const auto& entry) {
    if (!entry.second)
      fmt::print("never launched: {}\n", abi::__cxa_demangle(entry.first.c_str(), nullptr, nullptr, nullptr));
    return !entry.second;
  });
  fmt::print("{} of {} entry points were never launched\n", missed, by_name.size());
  return missed == 0 && !by_name.empty() ? 0 : 1;
}
