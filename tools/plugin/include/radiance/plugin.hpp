// A C++17 layer over the plug-in ABI. It is header-only, and compiles as host C++, CUDA and HIP.
//
//   RADIANCE_PLUGIN(plugin) {
//     plugin.add("my_l2norm", "l2norm", "cuda", [](const radiance::plugin::Call& call) { ... }).serves("dtype=bf16");
//   }
#pragma once

#include <cmath>
#include <deque>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "radiance/plugin.h"

// Hidden, so that plug-ins built against different versions of this header never share its functions.
#pragma GCC visibility push(hidden)
namespace radiance::plugin {

/// Thrown, before anything is touched, for a call that the kernel does not serve. Any other exception fails the case.
struct Decline : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Declines unless the condition holds.
inline void require(bool condition, const std::string& reason) {
  if (!condition) throw Decline(reason);
}

/// One operand. An absent optional operand is false, and its data is null.
class Buffer {
 public:
  explicit Buffer(const radiance_buffer* raw) : raw_(raw) {}

  explicit operator bool() const { return raw_ != nullptr; }
  std::string dtype() const { return present().dtype; }
  int rank() const { return present().rank; }
  int64_t size(int axis) const { return present().shape[checked(axis)]; }
  /// In elements.
  int64_t stride(int axis) const { return present().strides[checked(axis)]; }

  void* address() const { return raw_ != nullptr ? raw_->data : nullptr; }
  /// Throws unless T is as wide as an element.
  template <class T>
  T* data() const {
    if (raw_ != nullptr && sizeof(T) != static_cast<size_t>(raw_->element_bytes)) {
      throw std::logic_error(std::string(raw_->name) + " is " + dtype() + ", but the adapter takes elements of " +
                             std::to_string(sizeof(T)) + " bytes. Say which formats the kernel serves");
    }
    return static_cast<T*>(address());
  }

  /// Whether the address and every outer stride are multiples of `bytes`, and the last axis is contiguous.
  bool rows_aligned(int64_t bytes) const {
    bool aligned = reinterpret_cast<uintptr_t>(address()) % bytes == 0 && stride(rank() - 1) == 1;
    for (int axis = 0; axis + 1 < rank(); ++axis) aligned = aligned && stride(axis) * raw_->element_bytes % bytes == 0;
    return aligned;
  }

 private:
  const radiance_buffer& present() const {
    if (raw_ == nullptr) throw std::logic_error("the adapter used an optional operand that is absent");
    return *raw_;
  }
  int checked(int axis) const {
    if (axis < 0 || axis >= rank())
      throw std::out_of_range(std::string(present().name) + " has no axis " + std::to_string(axis));
    return axis;
  }

  const radiance_buffer* raw_;
};

class Call {
 public:
  explicit Call(const radiance_call* raw) : raw_(raw) {}

  /// Throws if the operand is absent.
  Buffer operator[](const char* operand) const {
    if (const Buffer found = optional(operand)) return found;
    throw std::out_of_range(std::string("the call has no operand '") + operand + "'");
  }
  Buffer optional(const char* operand) const { return Buffer(radiance_find_buffer(raw_, operand)); }

  std::string word(const char* param) const { return scalar(param).word; }
  double real(const char* param) const {
    if (std::isnan(scalar(param).number)) throw std::logic_error(std::string(param) + " is a word, not a number");
    return scalar(param).number;
  }
  int64_t integer(const char* param) const { return static_cast<int64_t>(real(param)); }

  /// call.stream<cudaStream_t>()
  template <class Stream>
  Stream stream() const {
    return static_cast<Stream>(raw_->stream);
  }
  template <class T>
  T* scratch() const {
    return static_cast<T*>(raw_->scratch);
  }

 private:
  const radiance_scalar& scalar(const char* param) const {
    if (const radiance_scalar* found = radiance_find_scalar(raw_, param)) return *found;
    throw std::out_of_range(std::string("the call has no parameter '") + param + "'");
  }

  const radiance_call* raw_;
};

/// One kernel. The setters take the text of the radiance_kernel field of the same name.
class Binding {
 public:
  Binding(std::string name, std::string op, std::string backend, std::function<void(const Call&)> launch)
      : name_(std::move(name)), op_(std::move(op)), backend_(std::move(backend)), launch_(std::move(launch)) {}

  Binding& serves(const std::string& text) { return append(serves_, text); }
  Binding& laws(const std::string& text) { return append(laws_, text); }
  Binding& recipe(std::string text) {
    recipe_ = std::move(text);
    return *this;
  }
  Binding& scratch(std::function<int64_t(const Call&)> bytes) {
    scratch_ = std::move(bytes);
    return *this;
  }

  radiance_kernel describe() {
    return {name_.c_str(),   op_.c_str(),     backend_.c_str(), launch, scratch_ ? scratch_bytes : nullptr,
            serves_.c_str(), recipe_.c_str(), laws_.c_str(),    this};
  }

 private:
  Binding& append(std::string& list, const std::string& text) {
    list += " " + text;
    return *this;
  }

  // No exception crosses the ABI.
  template <class Function>
  static int guarded(const radiance_call* call, Function function) {
    try {
      function(*static_cast<Binding*>(call->user), Call(call));
      return RADIANCE_DONE;
    } catch (const Decline& decline) {
      return radiance_stop(call, RADIANCE_DECLINED, decline.what());
    } catch (const std::exception& error) {
      return radiance_stop(call, RADIANCE_ERROR, error.what());
    } catch (...) {
      return radiance_stop(call, RADIANCE_ERROR, "the adapter threw something that is not a std::exception");
    }
  }
  static int launch(const radiance_call* raw) {
    return guarded(raw, [](Binding& self, const Call& call) { self.launch_(call); });
  }
  static int scratch_bytes(const radiance_call* raw, int64_t* bytes) {
    return guarded(raw, [bytes](Binding& self, const Call& call) { *bytes = self.scratch_(call); });
  }

  std::string name_, op_, backend_, serves_, recipe_, laws_;
  std::function<void(const Call&)> launch_;
  std::function<int64_t(const Call&)> scratch_;
};

class Plugin {
 public:
  explicit Plugin(void (*declare)(Plugin&)) {
    try {
      declare(*this);
    } catch (const std::exception& error) {
      error_ = std::string("declaring its kernels threw: ") + error.what();
    }
    for (Binding& binding : bindings_) kernels_.push_back(binding.describe());
    raw_ = {RADIANCE_PLUGIN_ABI, kernels_.data(), kernels_.size(), error_.empty() ? nullptr : error_.c_str()};
  }
  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;

  /// `backend` says whose pointers `launch` takes: "host", "cuda" or "hip".
  Binding& add(std::string name, std::string op, std::string backend, std::function<void(const Call&)> launch) {
    return bindings_.emplace_back(std::move(name), std::move(op), std::move(backend), std::move(launch));
  }

  const radiance_plugin* raw() const { return &raw_; }

 private:
  std::deque<Binding> bindings_;
  std::vector<radiance_kernel> kernels_;
  std::string error_;
  radiance_plugin raw_{};
};

}  // namespace radiance::plugin
#pragma GCC visibility pop

/// Starts the function that declares the library's kernels. Use it once, outside any namespace.
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is a declarator.
#define RADIANCE_PLUGIN(name)                                                   \
  static void radiance_declare_kernels(::radiance::plugin::Plugin&);            \
  const radiance_plugin* radiance_plugin_entry() {                              \
    static const ::radiance::plugin::Plugin declared(radiance_declare_kernels); \
    return declared.raw();                                                      \
  }                                                                             \
  static void radiance_declare_kernels(::radiance::plugin::Plugin& name)
// NOLINTEND(bugprone-macro-parentheses)
