#pragma once

#include "radiance/core/kernel.hpp"

namespace radiance::kernels {

/// Hands out dense tensors from a launch's scratch. Before the launch has any, it only counts their bytes.
class ScratchTensors {
 public:
  explicit ScratchTensors(const Launch& call) : base_(call.scratch) {}

  Tensor take(Format format, const Shape& shape) {
    Tensor tensor{format, shape, dense_strides(shape), base_ != nullptr ? base_ + bytes_ : nullptr};
    bytes_ += round_up(tensor.bytes(), 256);
    return tensor;
  }
  Index bytes() const { return bytes_; }

 private:
  std::byte* base_;
  Index bytes_ = 0;
};

/// For Kernel::scratch_bytes: the bytes that `take(call, scratch)` takes.
template <class Take>
auto scratch_for(Take take) {
  return [take](const Launch& call) {
    ScratchTensors scratch(call);
    take(call, scratch);
    return scratch.bytes();
  };
}

}  // namespace radiance::kernels
