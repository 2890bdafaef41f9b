#include "tolerance.hpp"

#include <sys/time.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "radiance/check/workers.hpp"
#include "radiance/core/error.hpp"
#include "radiance/fixtures/fixture.hpp"
#include "radiance/fixtures/generate.hpp"
#include "radiance/reference/catalog.hpp"
#include "radiance/reference/evaluate.hpp"

namespace radiance::selftest {
namespace {

constexpr double tolerance = 1e-2;

GenerateOptions usual_cases(const Op& op) {
  // Slow decay shows more faults than the usual logsigmoid of a normal draw.
  const Settings usual{
      {"values", "ordinary"}, {"keys", "independent"}, {"decay", "slow"}, {"poison", "nan"}, {"launch", "eager"}};
  GenerateOptions options{.narrowing = {{"layout", {"dense"}}}, .reaches_far = false};
  for (const SettingSpec& spec : setting_specs(op)) {
    if (usual.contains(spec.name)) options.narrowing[spec.name] = {usual.at(spec.name)};
  }
  return options;
}

// Zeros with more zeros around them, as a caching allocator might hand out.
Tensor roomy_zeros(Format format, const Shape& shape) {
  constexpr Index margin = 1 << 16;
  const Tensor memory = Tensor::allocate(Format::u8, {element_count(shape) * info(format).bytes + 2 * margin});
  std::memset(memory.data, 0, memory.bytes());
  const auto misalignment = static_cast<Index>(reinterpret_cast<std::uintptr_t>(memory.data) % 256);
  return {format, shape, dense_strides(shape), memory.data + margin - misalignment, memory.owner};
}

// Pad rows and unused slots hold ordinary numbers too, and pad scales zeros.
void replace_poison(const Tensor& tensor, Random& random) {
  if (!is_float(tensor.format) || tensor.format == Format::e2m1x2) return;
  std::vector<double> values = tensor.values();
  if (std::ranges::none_of(values, [](double value) { return std::isnan(value); })) return;
  for (double& value : values) {
    if (std::isnan(value)) value = tensor.element_bytes() == 1 ? 0 : random.normal();
  }
  encode_all(tensor.format, values, tensor.data);
}

bool is_close(const Tensor& actual, const Tensor& truth) {
  return std::ranges::equal(actual.values(), truth.values(), [&](double value, double expected) {
    return std::isnan(expected) || std::abs(value - expected) <= tolerance + tolerance * std::abs(expected) ||
           value == round_to(actual.format, expected);
  });
}

// Past the limit a signal ends the process, which is how a hang fails the test. 0 lifts it.
void limit_processor_time(int seconds) {
  const itimerval timer{.it_value = {seconds, 0}};
  setitimer(ITIMER_VIRTUAL, &timer, nullptr);
}

bool passes(const Kernel& kernel, const Case& generated, Device& device) {
  const Op& op = *generated.op;
  Capture capture = make_fixture(generated).call.capture();
  Launch launch{.params = capture.params, .stream = device.stream()};
  Random random(0);
  for (const auto& [name, contents] : capture.inputs) {
    const Direction direction = op[op.find_operand(name).value()].direction;
    const Tensor& operand = launch.operands[name] = roomy_zeros(contents.format, contents.shape);
    if (direction != Direction::input) capture.outputs[name] = operand;
    if (direction == Direction::output) continue;
    replace_poison(contents, random);
    copy_elements(contents, operand);
  }
  const Tensor scratch = roomy_zeros(Format::u8, {kernel.scratch_bytes ? kernel.scratch_bytes(launch) : 0});
  launch.scratch = scratch.data;
  limit_processor_time(2);
  try {
    kernel.launch(launch);
    device.synchronize();
  } catch (const DeviceError&) {
    return false;
  }
  limit_processor_time(0);
  const Evaluation truth = evaluate(Call(op, capture));
  return std::ranges::all_of(capture.outputs,
                             [&](const auto& output) { return is_close(output.second, truth.mid.at(output.first)); });
}

}  // namespace

bool fails_fixed_tolerance(const Kernel& kernel, Device& device, std::uint64_t seed, Index cases) {
  const Op& op = find_op(kernel.op);
  const GenerateOptions options = usual_cases(op);
  const auto test = [&] {
    Verdict verdict;
    for (Index index = 0; index < cases && !verdict.is_wrong(); ++index) {
      if (!passes(kernel, generate_case(op, seed, index, options), device)) verdict.add({.kind = "value"});
    }
    return verdict;
  };
  return isolate(device, test).is_wrong();
}

}  // namespace radiance::selftest
