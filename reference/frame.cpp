#include "radiance/reference/frame.hpp"

#include <omp.h>

#include <exception>

namespace radiance {

Format Frame::format(Operand operand) const {
  return (call_.op()[operand].direction == Direction::output ? call_.output(operand) : call_.input(operand))->format;
}

const std::string& Frame::word(Param param) const {
  return call_.capture().params.at(call_.op().params[param.id].name);
}
double Frame::real(Param param) const { return parse_real(word(param), call_.op().params[param.id].name); }
Index Frame::null_slot() const { return parse_integer(call_.param_or("null_slot", "0"), "null_slot"); }

Balls Frame::load(const Region& region) const {
  return radiance::load(cut(input({region.operand}), region), uses(step::flush_f16));
}

Balls Frame::observed(const Region& region) const {
  return radiance::load(cut(*call_.output({region.operand}), region), uses(step::flush_f16));
}

Narrow Frame::narrowing(Format format) const {
  return {format, uses(step::ties_away) ? Rounding::ties_away : Rounding::nearest_even};
}

Balls Frame::narrow_if(std::string_view step, const Balls& values, Format format) const {
  return uses(step) && format != Format::f32 ? narrow(values, format) : values;
}

void Frame::expect_copy(const Region& output, const Region& input) {
  const Tile source = cut(this->input({input.operand}), input);
  if (source.format == format({output.operand})) return sink_.expect_bits(output, source);
  sink_.expect(output, radiance::load(source));
}

void Frame::expect_zeros(const Region& output) {
  static constexpr std::array<std::byte, 8> zero{};
  const Tile shape = cut(*call_.output({output.operand}), output);
  sink_.expect_bits(output, {shape.format, zero.data(), shape.rows, shape.columns, 0, 0});
}

Index Frame::threads() { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

void Frame::parallel(Index tasks, const std::function<void(Frame&, Index)>& task) {
  // The split into shares depends on the task count alone. Waking threads costs more than a small call does.
  const Index shares = std::min<Index>(tasks, 256);
  Index elements = 0;
  for (const auto& [name, tensor] : call_.capture().inputs) elements += tensor.size();
  std::vector<std::unique_ptr<Sink>> sinks(shares);
  for (auto& sink : sinks) sink = sink_.fork();
  std::vector<std::exception_ptr> errors(shares);
#pragma omp parallel for schedule(dynamic) if (shares > 1 && elements > 100'000)
  for (Index share = 0; share < shares; ++share) {
    try {
      Frame frame(call_, recipe_, *sinks[share], effort_);
      for (Index i = tasks * share / shares; i < tasks * (share + 1) / shares && !frame.sink_.satisfied(); ++i)
        task(frame, i);
    } catch (...) {
      errors[share] = std::current_exception();
    }
  }
  for (Index share = 0; share < shares; ++share) {
    if (errors[share]) std::rethrow_exception(errors[share]);
    sink_.join(*sinks[share]);
  }
}

}  // namespace radiance
