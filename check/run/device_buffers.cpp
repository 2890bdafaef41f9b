#include "device_buffers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "../workers/watchdog.hpp"

namespace radiance {
namespace {

constexpr std::uint64_t scratch_guard_bits = 0xA5;

Index lead_of(const Buffer& buffer) { return buffer.view.data - buffer.image.data; }

// `after` has had whatever the kernel was allowed to write put back, so any difference is damage.
std::optional<Finding> find_damage(const std::string& name, const Buffer& before, const Tensor& after) {
  if (same_bits(before.image, after)) return std::nullopt;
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
  const Index offset = changed.front() - lead_of(before) / width;
  const Index span = before.view.span_bytes() / width;
  const Extent& extent =
      *std::prev(std::ranges::upper_bound(before.extents, changed.front() * width, {}, &Extent::image_offset));
  const std::string where =
      offset < 0 ? fmt::format("{} before its start", -offset)
      : offset >= span
          ? fmt::format("{} past its last element", offset - span + 1)
          : fmt::format("in a gap, at offset {} with strides {}",
                        offset + (extent.memory_offset - extent.image_offset) / width, to_string(before.strides));
  return Finding{"guard", name,
                 fmt::format("{} elements outside the operand were written; the first is {}", count, where),
                 Basis::exact, count};
}

// The same for the decoys, one after another in `before` and `after`.
std::optional<Finding> find_strays(const std::string& name, const Buffer& buffer, const std::vector<Span>& decoys,
                                   const Tensor& before, const Tensor& after) {
  if (decoys.empty() || same_bits(before, after)) return std::nullopt;
  const Index width = after.element_bytes();
  Index count = 0;
  Index first = 0;
  Index place = 0;
  for (const Span decoy : decoys) {
    for (Index offset = decoy.begin; offset < decoy.end(); offset += width, place += width) {
      if (std::memcmp(before.data + place, after.data + place, width) != 0 && count++ == 0) first = offset;
    }
  }
  return Finding{"guard", name,
                 fmt::format("{} elements outside the operand were written; the first is at offset {} with strides {}",
                             count, (first - lead_of(buffer)) / width, to_string(buffer.strides)),
                 Basis::exact, count};
}

Tensor poisoned_decoys(const Fixture& fixture, const Buffer& buffer, const std::vector<Span>& decoys) {
  Index bytes = 0;
  for (const Span decoy : decoys) bytes += decoy.count;
  if (bytes == 0) return {};
  Tensor poison = Tensor::allocate(buffer.image.format, {bytes / buffer.image.element_bytes()});
  fill_with_bits(poison, poison_bits(fixture.poison, poison.format, buffer.operand));
  return poison;
}

Placement placement_of(const Fixture& fixture, Device& device) {
  const std::string fence = lacks_its_fence(fixture, device) ? "none" : fixture.setting("fence", "none");
  const std::string reach = fixture.setting("slot_reach", "0");
  return {fence == "end"     ? Fence::end
          : fence == "start" ? Fence::start
                             : Fence::none,
          reach == "0" ? 0 : Index{1} << parse_integer(reach.substr(2), "slot_reach")};
}

}  // namespace

bool lacks_its_fence(const Fixture& fixture, Device& device) {
  return fixture.setting("fence", "none") != "none" && usable_page_bytes(device) == 0;
}

LaidOut::LaidOut(const Fixture& fixture, Device& device)
    : fixture(fixture), placement(placement_of(fixture, device)), buffers(place(fixture, placement)) {}

DeviceBuffers::DeviceBuffers(const LaidOut& laid_out, Device& device)
    : device_(device),
      loaded_(&laid_out),
      launch_{.params = laid_out.fixture.call.capture().params, .stream = device.stream()} {
  const Call& call = laid_out.fixture.call;
  if (call.op().work) work_ = static_cast<double>(call.op().work(call.sizes()));
  // However short a row is, a kernel may give it a whole block.
  for (const auto& [name, output] : call.capture().outputs)
    work_ += output.rank() > 1 ? 256 * static_cast<double>(output.shape[0]) : 0;
  // However short it is, a sequence may take whole blocks of threads.
  work_ += 4096 * static_cast<double>(call.batch().sequences.size());
  for (const Buffer& buffer : laid_out.buffers) {
    memories_.push_back(
        obtain_memory(device, buffer.extents, laid_out.placement.fence, buffer.view.element_bytes(), lead_of(buffer)));
    const std::shared_ptr<std::byte>& memory = memories_.back().origin;
    Tensor& operand = launch_.operands[call.op()[buffer.operand].name] = buffer.view_at(memory.get(), memory);
    operand.shape = buffer.shape;
    operand.strides = buffer.strides;
    work_ += static_cast<double>(buffer.view.size());
  }
}

void DeviceBuffers::load(const LaidOut& laid_out) {
  loaded_ = &laid_out;
  poisons_.clear();
  for (std::size_t i = 0; i < memories_.size(); ++i) {
    const Buffer& buffer = laid_out.buffers[i];
    const auto& [origin, decoys] = memories_[i];
    for (const Extent& extent : buffer.extents)
      device_.upload(origin.get() + extent.memory_offset, buffer.image.data + extent.image_offset, extent.bytes);
    const std::byte* poison = poisons_.emplace_back(poisoned_decoys(laid_out.fixture, buffer, decoys)).data;
    for (const Span decoy : decoys)
      device_.upload(origin.get() + decoy.begin, std::exchange(poison, poison + decoy.count), decoy.count);
  }
}

void DeviceBuffers::fetch() {
  fetched_.clear();
  fetched_decoys_.clear();
  for (std::size_t i = 0; i < memories_.size(); ++i) {
    const Buffer& buffer = loaded_->buffers[i];
    const auto& [origin, decoys] = memories_[i];
    const Tensor& image = fetched_.emplace_back(Tensor::allocate(buffer.image.format, buffer.image.shape));
    for (const Extent& extent : buffer.extents)
      device_.download(image.data + extent.image_offset, origin.get() + extent.memory_offset, extent.bytes);
    std::byte* found = fetched_decoys_.emplace_back(decoys.empty() ? Tensor() : poisons_[i].clone()).data;
    for (const Span decoy : decoys)
      device_.download(std::exchange(found, found + decoy.count), origin.get() + decoy.begin, decoy.count);
  }
}

Execution DeviceBuffers::result() {
  const Op& op = loaded_->fixture.call.op();
  Capture capture = loaded_->fixture.call.capture();
  std::vector<Finding> damage;
  for (std::size_t i = 0; i < fetched_.size(); ++i) {
    const Buffer& buffer = loaded_->buffers[i];
    const OperandSpec& spec = op[buffer.operand];
    if (spec.direction != Direction::input) {
      const Tensor written = buffer.view_at(fetched_[i].data);
      capture.outputs[spec.name] = written.clone();
      copy_elements(buffer.view, written);
    }
    std::optional<Finding> finding = find_damage(spec.name, buffer, fetched_[i]);
    if (!finding) finding = find_strays(spec.name, buffer, memories_[i].decoys, poisons_[i], fetched_decoys_[i]);
    if (finding) damage.push_back(std::move(*finding));
  }
  fetched_.clear();
  return {loaded_->fixture.call.with(std::move(capture)), std::move(damage)};
}

Scratch::Scratch(const Kernel& kernel, const Launch& launch, Device& device) : device_(device) {
  {
    const Watch watch(0);
    bytes_ = kernel.scratch_bytes ? kernel.scratch_bytes(launch) : 0;
  }
  if (bytes_ <= 0) return;
  const Index size = guard_bytes + round_up(bytes_, 256) + guard_bytes;
  memory_ = obtain_memory(device, {{0, 0, size}}, device.survives_faults() ? Fence::end : Fence::none, 1).origin;
  data_ = memory_.get() + guard_bytes;
  image_ = Tensor::allocate(Format::u8, {guard_bytes + bytes_ + guard_bytes});
  guards_ = Tensor::allocate(Format::u8, {2 * guard_bytes});
}

void Scratch::soil(const Fixture& fixture) {
  if (!memory_) return;
  const std::string dirt = fixture.setting("scratch", "0xff");
  fill_with_bits(image_, scratch_guard_bits);
  fill_with_bits(image_.slice(0, guard_bytes, bytes_), dirt == "0xff" ? 0xFF : dirt == "0x7f" ? 0x7F : 0);
  device_.upload(memory_.get(), image_.data, image_.bytes());
}

void Scratch::fetch() {
  if (!memory_) return;
  device_.download(guards_.data, memory_.get(), guard_bytes);
  device_.download(guards_.data + guard_bytes, data_ + bytes_, guard_bytes);
}

std::optional<Finding> Scratch::damage() const {
  if (!memory_) return std::nullopt;
  const Index count =
      guards_.size() - std::count(guards_.data, guards_.data + guards_.size(), std::byte{scratch_guard_bits});
  if (count == 0) return std::nullopt;
  return Finding{"guard", "scratch",
                 fmt::format("{} bytes outside the {} that the kernel asked for were written", count, bytes_),
                 Basis::exact, count};
}

std::vector<Execution> perform(Device& device, const std::vector<DeviceBuffers*>& buffer_sets, Scratch& scratch,
                               const std::function<void()>& enqueue, bool settles) {
  device.deliver_uploads();
  double work = 0;
  for (DeviceBuffers* buffers : buffer_sets) {
    buffers->launch().scratch = scratch.data();
    work += buffers->work();
    for (const auto& [name, operand] : buffers->launch().operands)
      Watch::name(name, operand.data, operand.span_bytes());
  }
  if (scratch.bytes() > 0) Watch::name("scratch", scratch.data(), scratch.bytes());
  {
    const Watch watch(work);
    enqueue();
    if (settles) device.synchronize();
    for (DeviceBuffers* buffers : buffer_sets) buffers->fetch();
    scratch.fetch();
    device.synchronize();
  }
  std::vector<Execution> executions;
  for (DeviceBuffers* buffers : buffer_sets) executions.push_back(buffers->result());
  if (std::optional<Finding> finding = scratch.damage()) executions.back().damage.push_back(std::move(*finding));
  return executions;
}

Execution execute(const Fixture& fixture, const Kernel& kernel, Device& device) {
  device.configure(fixture.settings);
  const LaidOut laid_out(fixture, device);
  DeviceBuffers buffers(laid_out, device);
  buffers.load(laid_out);
  Scratch scratch(kernel, buffers.launch(), device);
  scratch.soil(fixture);
  return std::move(perform(device, {&buffers}, scratch, [&] { kernel.launch(buffers.launch()); }).front());
}

}  // namespace radiance
