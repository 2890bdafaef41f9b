#include "radiance/check/execute.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "radiance/core/error.hpp"

namespace radiance {
namespace {

// `before` has taken on whatever the kernel was allowed to write, so any difference is damage.
std::optional<Finding> find_damage(const Call& call, const Buffer& before, const Tensor& after) {
  if (same_bits(before.image, after)) return std::nullopt;
  const std::string& name = call.op()[before.operand].name;
  const Index width = after.element_bytes();
  std::vector<Index> changed;
  for (Index i = 0; i < after.size(); ++i) {
    if (std::memcmp(before.image.data + i * width, after.data + i * width, width) != 0) changed.push_back(i);
  }
  const Index count = std::ssize(changed);
  if (!same_bits(before.view, before.view_at(after.data))) {
    return Finding{"input", name, fmt::format("the kernel changed this input, in {} elements", count), Basis::exact,
                   count};
  }
  const Index offset = changed.front() - (before.view.data - before.image.data) / width;
  const Index span = before.view.span_bytes() / width;
  const std::string where =
      offset < 0       ? fmt::format("{} before its start", -offset)
      : offset >= span ? fmt::format("{} past its last element", offset - span + 1)
                       : fmt::format("in a gap, at offset {} with strides {}", offset, to_string(before.view.strides));
  return Finding{"guard", name,
                 fmt::format("{} elements outside the operand were written; the first is {}", count, where),
                 Basis::exact, count};
}

}  // namespace

Execution execute(const Fixture& fixture, const Kernel& kernel, Device& device) {
  const Op& op = fixture.call.op();
  const std::vector<Buffer> buffers = place(fixture);
  device.configure(fixture.settings);
  Launch launch{.params = fixture.call.capture().params, .stream = device.stream()};
  std::vector<std::shared_ptr<std::byte>> memory;
  for (const Buffer& buffer : buffers) {
    memory.push_back(device.allocate(buffer.image.bytes()));
    device.upload(memory.back().get(), buffer.image.data, buffer.image.bytes());
    launch.operands[op[buffer.operand].name] = buffer.view_at(memory.back().get(), memory.back());
  }
  const Tensor dirt = Tensor::allocate(Format::u8, {kernel.scratch_bytes ? kernel.scratch_bytes(launch) : 0});
  fill_with_bits(dirt, fixture.poison == Poison::nan ? 0xFF : 0x7F);
  const std::shared_ptr<std::byte> scratch = dirt.size() > 0 ? device.allocate(dirt.bytes()) : nullptr;
  if (scratch) device.upload(scratch.get(), dirt.data, dirt.bytes());
  launch.scratch = scratch.get();

  kernel.launch(launch);

  std::vector<Tensor> images;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    images.push_back(Tensor::allocate(buffers[i].image.format, buffers[i].image.shape));
    device.download(images.back().data, memory[i].get(), images.back().bytes());
  }
  device.synchronize();

  Capture capture = fixture.call.capture();
  std::vector<Finding> damage;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const OperandSpec& spec = op[buffers[i].operand];
    if (spec.direction != Direction::input) {
      capture.outputs[spec.name] = buffers[i].view_at(images[i].data, images[i].owner);
      copy_elements(capture.outputs[spec.name], buffers[i].view);
    }
    if (std::optional<Finding> finding = find_damage(fixture.call, buffers[i], images[i]))
      damage.push_back(std::move(*finding));
  }
  return {Call(op, std::move(capture)), std::move(damage)};
}

Verdict try_kernel(const Fixture& fixture, const Kernel& kernel, Device& device, JudgeOptions options) {
  std::optional<Execution> execution;
  Verdict verdict;
  try {
    execution = execute(fixture, kernel, device);
  } catch (const Decline& decline) {
    return {.status = Status::declined, .notes = {decline.what()}};
  } catch (const InputError&) {
    throw;
  } catch (const std::exception& error) {
    verdict.add({.kind = "crash", .summary = error.what()});
    return verdict;
  }
  if (options.recipe.empty()) options.recipe = kernel.recipe;
  options.profile = device.profile();
  verdict = judge(execution->call, options);
  for (Finding& finding : execution->damage) verdict.add(std::move(finding));
  return verdict;
}

}  // namespace radiance
