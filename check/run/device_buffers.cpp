#include "device_buffers.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "../workers/watchdog.hpp"
#include "radiance/core/error.hpp"
#include "radiance/fixtures/plan.hpp"

namespace radiance {
namespace {

constexpr Index unmapped_margin = Index{16} << 20;
constexpr std::uint64_t scratch_guard_bits = 0xA5;

// Returns where memory offset 0 lies. The extents begin at a page, or with Fence::end they end at one.
std::shared_ptr<std::byte> map_extents(Device& device, const std::vector<Extent>& extents, Fence fence, Index width) {
  const Index bytes = extents.back().memory_offset + extents.back().bytes;
  const Index page = device.page_bytes();
  if (page == 0) {
    if (bytes > largest_case_bytes) throw DeviceError("it has no sparse memory");
    return device.allocate(bytes);
  }
  const bool is_sparse = extents.size() > 1;
  Index size = round_up(std::max<Index>(bytes, 1), page);
  // Few distinct sizes let the device reuse its mappings.
  if (!is_sparse && size < Index{64} << 20) size = static_cast<Index>(std::bit_ceil<std::uint64_t>(size));
  // An offset that wraps to a negative 32-bit number must find nothing there either.
  const Index margin = round_up(unmapped_margin + (is_sparse ? width << 31 : 0), page);
  const Index origin = margin + (fence == Fence::end ? size - bytes : 0);
  std::vector<Span> backed;
  for (const Extent& extent : extents) {
    const Index begin = (origin + extent.memory_offset) / page * page;
    const Index end = round_up(origin + extent.memory_offset + extent.bytes, page);
    if (backed.empty() || begin > backed.back().end()) backed.push_back({begin, 0});
    backed.back().count = end - backed.back().begin;
  }
  if (!is_sparse) backed = {{margin, size}};
  const std::shared_ptr<std::byte> memory = device.map(margin + size + round_up(unmapped_margin, page), backed);
  return {memory, memory.get() + origin};
}

std::shared_ptr<std::byte> obtain(Device& device, const std::vector<Extent>& extents, Fence fence, Index width) {
  try {
    return map_extents(device, extents, fence, width);
  } catch (const DeviceError& error) {
    throw Decline(fmt::format("the device cannot hold the case: {}", error.what()));
  }
}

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
  const Index offset = changed.front() - (before.view.data - before.image.data) / width;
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

Placement placement_of(const Fixture& fixture, Device& device) {
  const std::string fence = device.page_bytes() > 0 ? fixture.setting("fence", "none") : "none";
  const std::string reach = fixture.setting("slot_reach", "0");
  return {fence == "end"     ? Fence::end
          : fence == "start" ? Fence::start
                             : Fence::none,
          reach == "0" ? 0 : Index{1} << parse_integer(reach.substr(2), "slot_reach")};
}

}  // namespace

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
    const auto memory = obtain(device, buffer.extents, laid_out.placement.fence, buffer.view.element_bytes());
    Tensor& operand = launch_.operands[call.op()[buffer.operand].name] = buffer.view_at(memory.get(), memory);
    operand.shape = buffer.shape;
    operand.strides = buffer.strides;
    origins_.push_back(memory.get());
    work_ += static_cast<double>(buffer.view.size());
  }
}

void DeviceBuffers::load(const LaidOut& laid_out) {
  loaded_ = &laid_out;
  for (std::size_t i = 0; i < origins_.size(); ++i) {
    const Buffer& buffer = laid_out.buffers[i];
    for (const Extent& extent : buffer.extents)
      device_.upload(origins_[i] + extent.memory_offset, buffer.image.data + extent.image_offset, extent.bytes);
  }
}

void DeviceBuffers::fetch() {
  fetched_.clear();
  for (std::size_t i = 0; i < origins_.size(); ++i) {
    const Buffer& buffer = loaded_->buffers[i];
    const Tensor& image = fetched_.emplace_back(Tensor::allocate(buffer.image.format, buffer.image.shape));
    for (const Extent& extent : buffer.extents)
      device_.download(image.data + extent.image_offset, origins_[i] + extent.memory_offset, extent.bytes);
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
    if (std::optional<Finding> finding = find_damage(spec.name, buffer, fetched_[i]))
      damage.push_back(std::move(*finding));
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
  memory_ = obtain(device, {{0, 0, size}}, Fence::end, 1);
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
