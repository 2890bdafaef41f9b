#include "host.hpp"

#include "radiance/device/elements.hpp"
#include "radiance/device/emulator.hpp"

namespace radiance::selftest {

View::View(const Tensor& tensor, const Habits& habits)
    : base_(tensor.data),
      format_(tensor.format),
      width_(tensor.element_bytes()),
      last_(std::max<Index>(tensor.rank() - 1, 0)),
      habits_(habits) {
  shape_.fill(1);
  std::ranges::copy(tensor.shape, shape_.begin());
  std::ranges::copy(tensor.strides, strides_.begin());
  if (is_packed(format_)) shape_[last_] *= 2;
}

std::byte* View::address(Place place) const {
  if (is_packed(format_)) place[last_] /= 2;
  Index offset = 0;
  for (Index axis = 0; axis <= last_; ++axis) offset += place[axis] * strides_[axis];
  return habits_.address != nullptr ? habits_.address(base_, offset, width_) : base_ + offset * width_;
}

float View::operator()(Index i, Index j, Index k, Index l, Index m) const {
  const Place place{i, j, k, l, m};
  const std::byte* const element = address(place);
  if (format_ == Format::f32) return *reinterpret_cast<const float*>(element);
  if (format_ == Format::bf16) return gpu::widen(*reinterpret_cast<const gpu::Bf16*>(element));
  if (format_ == Format::f16) {
    const float value = gpu::widen(*reinterpret_cast<const gpu::F16*>(element));
    return habits_.flushes_f16 && std::abs(value) < 0x1p-14F ? 0 : value;
  }
  const std::uint64_t bits = load_bits(element, width_);
  return static_cast<float>(decode(format_, is_packed(format_) ? bits >> (place[last_] % 2 * 4) & 15 : bits));
}

Index View::integer(Index i, Index j, Index k) const {
  return static_cast<Index>(decode(format_, load_bits(address({i, j, k}), width_)));
}

void View::set(const Place& place, double value) const {
  std::byte* const element = address(place);
  value *= habits_.gain;
  if (format_ == Format::bf16 && habits_.rounding == Rounding::nearest_even)
    return store_bits(element, width_, gpu::narrow<gpu::Bf16>(static_cast<float>(value)).bits);
  if (!is_float(format_) && habits_.rounding != Rounding::ties_away)
    value = habits_.rounding == Rounding::toward_zero ? std::trunc(value) : std::nearbyint(value);
  std::uint64_t bits = encode(format_, value, habits_.rounding);
  if (is_packed(format_)) {
    const Index shift = place[last_] % 2 * 4;
    bits = bits << shift | (load_bits(element, 1) & 0xF0U >> shift);
  }
  store_bits(element, width_, bits);
}

std::vector<float> View::row(Place place) const {
  std::vector<float> values(shape_[last_]);
  for (Index& i = place[last_] = 0; i < shape_[last_]; ++i)
    values[i] = (*this)(place[0], place[1], place[2], place[3], place[4]);
  return values;
}

void View::set_row(Place place, const std::vector<float>& values) const {
  for (Index& i = place[last_] = 0; i < std::ssize(values); ++i) set(place, values[i]);
}

float Host::narrowed_if(bool narrows, float value, Format format) const {
  const bool ties_away = habits.rounding == Rounding::ties_away;
  return narrows ? narrowed(value, format, ties_away ? Rounding::ties_away : Rounding::nearest_even) : value;
}

Kernel host_kernel(const std::string& op, const std::string& name, HostBody body, const Habits& habits) {
  const auto launch = [body = std::move(body), habits](const Launch& given) {
    Host host{given, habits};
    if (habits.launcher != nullptr) habits.launcher(host);
    emulator::enqueue(host.stream, [=] { body(host); });
  };
  return {.name = op + "/" + name, .op = op, .launch = launch};
}

}  // namespace radiance::selftest
