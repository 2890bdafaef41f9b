#include "pool.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "radiance/core/error.hpp"
#include "radiance/fixtures/plan.hpp"
#include "radiance/reference/structures.hpp"

namespace radiance::scenario {

Pool::Pool(const Case& widest, const StateUse& use, Index seats) : widest_(widest), use_(use) {
  const Op& op = *widest.op;
  const Fixture sample = make_fixture(widest);
  const Tensor& state = *sample.call.output(use.written);
  Index spare = 0;
  if (use.in_place()) {
    const Tensor& table = *sample.call.input(op.table_of(op[use.read]).value());
    columns_ = table.rank() > 1 ? table.shape[1] : 1;
    null_slot_ = widest.integer("null_slot");
    spare = widest.integer("spare_slots");
  }
  Shape shape = state.shape;
  shape[0] = seats * columns_ + spare + 1;
  if (shape[0] > largest_case_bytes / std::max<Index>(state.select(0, 0).bytes(), 1)) {
    throw InputError(
        fmt::format("{} would need {} slots, and over {} GiB", op[use.read].name, shape[0], largest_case_bytes >> 30));
  }
  contents_ = Tensor::allocate(state.format, shape);
  fill_with_bits(contents_, poison_bits(sample.poison, state.format, use.read));
  slots_.resize(shape[0]);
  std::iota(slots_.begin(), slots_.end(), 0);
  std::erase(slots_, null_slot_);
  Random(widest.integer("seed")).fork(use.pool).shuffle(slots_);
}

Tensor Pool::slot_table(const Tensor& drawn, const std::vector<Placed>& batch) const {
  Shape shape = drawn.shape;
  const Index columns = shape.size() > 1 ? shape[1] = columns_ : 1;
  std::vector<double> slots;
  for (const Placed& sequence : batch) {
    for (Index column = 0; column < columns; ++column)
      slots.push_back(static_cast<double>(sequence.plan.padded ? null_slot_ : slot(sequence.seat, column)));
  }
  return Tensor::from_values(drawn.format, shape, slots);
}

void Pool::supply(const Fixture& drawn, const StateUse& use, const std::vector<Placed>& batch, Capture& capture) const {
  const Op& op = drawn.call.op();
  if (use.in_place()) {
    replace(drawn, op[use.read].name, contents_, capture);
    const Operand table = op.table_of(op[use.read]).value();
    replace(drawn, op[table].name, slot_table(*drawn.call.input(table), batch), capture);
  } else if (const Tensor* initial = drawn.call.input(use.read)) {
    const Tensor gathered = Tensor::allocate(initial->format, initial->shape);
    fill_with_bits(gathered, 0);
    for (Index n = 0; n < std::ssize(batch); ++n) {
      if (!batch[n].plan.fresh) convert(contents_.select(0, slot(batch[n].seat)), gathered.select(0, n));
    }
    replace(drawn, op[use.read].name, gathered, capture);
  }
}

void Pool::collect(const Call& call, const StateUse& use, const std::vector<Placed>& batch) {
  const Tensor& written = *call.output(use.written);
  if (use.in_place()) {
    contents_ = written.clone();
    return;
  }
  for (Index n = 0; n < std::ssize(batch); ++n) convert(written.select(0, n), contents_.select(0, slot(batch[n].seat)));
}

void Pool::draw_states(const std::vector<Placed>& batch) {
  for (const Placed& sequence : batch) {
    for (Index column = 0; !sequence.plan.padded && column < std::min(columns_, sequence.plan.length); ++column) {
      const Call call = make_fixture(reseeded(widest_, "state", drawn_++)).call;
      const Tensor* states = call.input(use_.read);
      // A kernel that never takes an initial state never reads the pool.
      if (states == nullptr) return;
      const std::optional<Operand> table = call.op().table_of(call.op()[use_.read]);
      const Index source = table ? source_slot(*call.input(*table), 0, 1) : 0;
      convert(states->select(0, source), contents_.select(0, slot(sequence.seat, column)));
    }
  }
}

std::string Pool::describe(Index seat) const {
  const auto first = slots_.begin() + seat * columns_;
  return fmt::format("slot{} {}", columns_ > 1 ? "s" : "", join_integers({first, first + columns_}));
}

}  // namespace radiance::scenario
