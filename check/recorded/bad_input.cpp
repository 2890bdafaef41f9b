#include "bad_input.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

#include "radiance/check/judge.hpp"
#include "radiance/core/usage.hpp"

namespace radiance {
namespace {

constexpr Index trace_bytes = 32;
// Zeros, NaNs and other constants are everywhere, and prove nothing.
constexpr std::size_t least_distinct_bytes = 10;

std::optional<Shape> first_non_finite(const Tensor& tensor, const Usage& usage) {
  if (tensor.rank() == 0) return std::isfinite(tensor.value({})) ? std::nullopt : std::optional(Shape());
  std::optional<Shape> found;
  const Index width = tensor.element_bytes();
  Index element = 0;
  for_each_row(tensor.shape, [&](const Shape& row) {
    const std::byte* const start = tensor.address(row);
    for (Index column = 0; !found && column < tensor.shape.back(); ++column, ++element) {
      const std::uint64_t bits = load_bits(start + column * tensor.strides.back() * width, width);
      if (std::isfinite(decode(tensor.format, bits)) || usage.of(element) == Use::free) continue;
      found = row;
      found->back() = column;
    }
  });
  return found;
}

// An output's earlier contents are no input.
std::vector<Operand> float_inputs(const Call& call) {
  std::vector<Operand> operands;
  for (int id = 0; id < std::ssize(call.op().operands); ++id) {
    const Tensor* const tensor = call.input({id});
    if (tensor != nullptr && is_float(tensor->format) && call.op().operands[id].direction != Direction::output)
      operands.push_back({id});
  }
  return operands;
}

Tensor dense(const Tensor& tensor) { return tensor.is_dense() ? tensor : tensor.clone(); }

}  // namespace

std::string non_finite_input(const Call& call) {
  for (const Operand operand : float_inputs(call)) {
    const Tensor& tensor = *call.input(operand);
    if (const std::optional<Shape> index = first_non_finite(tensor, reads_of(call, operand))) {
      return fmt::format("inputs/{} is {} at {}", call.op()[operand].name,
                         std::isnan(tensor.value(*index)) ? "NaN" : "infinite", describe_place(call, operand, *index));
    }
  }
  return "";
}

std::vector<Trace> traces_of(const Call& call, const Verdict& verdict) {
  std::vector<Trace> traces;
  for (const Finding& finding : verdict.findings) {
    const auto output = call.capture().outputs.find(finding.operand);
    if (output == call.capture().outputs.end() || finding.kind == "pad-row") continue;
    const Tensor tensor = dense(output->second);
    // A finding without a worst element is about the whole output.
    const Index offset = finding.worst ? tensor.address(finding.worst->index) - tensor.data : 0;
    const Index begin = offset / trace_bytes * trace_bytes;
    std::string bytes(reinterpret_cast<const char*>(tensor.data) + begin,
                      std::min(trace_bytes, tensor.bytes() - begin));
    if (std::set<char>(bytes.begin(), bytes.end()).size() >= least_distinct_bytes)
      traces.push_back({finding.operand, std::move(bytes)});
  }
  return traces;
}

std::optional<std::string> input_holding(const Call& call, const Trace& trace) {
  for (const Operand operand : float_inputs(call)) {
    const Tensor tensor = dense(*call.input(operand));
    const Usage usage = reads_of(call, operand);
    const std::byte* const end = tensor.data + tensor.bytes();
    for (const std::byte* at = tensor.data; at < end; ++at) {
      at = static_cast<const std::byte*>(memmem(at, end - at, trace.bytes.data(), trace.bytes.size()));
      if (at == nullptr) break;
      if (usage.of((at - tensor.data) / tensor.element_bytes()) == Use::used) return call.op()[operand].name;
    }
  }
  return std::nullopt;
}

}  // namespace radiance
