// Kernels that are tried over many steps, in which slots are freed and reused.
#include "table.hpp"

namespace radiance::selftest {
namespace {

// The kernel keeps its own copy of each state that it stores, and never hears that another has written the slot.
// So the first call in a process is always right.
std::map<std::array<Index, 3>, Matrix>& kept_states() {
  static std::map<std::array<Index, 3>, Matrix> states;
  return states;
}

std::array<Index, 3> key_of(const Array& state) { return {state.offset, state.shape[0], state.shape[1]}; }

Matrix read_kept_state(Array state) {
  const auto kept = kept_states().find(key_of(state));
  return kept != kept_states().end() ? kept->second : state.load();
}

void write_and_keep_state(Array state, const Matrix& values) {
  state.store(values);
  kept_states().insert_or_assign(key_of(state), state.load());
}

// Right for as long as every new request gets a slot that was never used.
void assume_clean_slots(Sequence& sequence, const Task& /*task*/) { sequence.has_history = true; }

}  // namespace

void add_schedule_subjects(Subjects& subjects) {
  constexpr Incident incident = Incident::multi_turn_corruption;
  const std::size_t first = subjects.size();

  const Table decode(subjects, "gdn_decode");
  decode.fault(Kind::slot, "kept-state-outlives-its-request",
               {.operand = {.name = "state", .read = read_kept_state, .write = write_and_keep_state}}, incident);
  decode.legal("plain-over-many-steps", {});

  const Table prefill(subjects, "causal_conv1d_prefill");
  prefill.fault(Kind::uninit, "reused-slot-assumed-clean", {.sequence = assume_clean_slots}, incident);
  prefill.legal("plain-over-many-steps", {});

  Table(subjects, "gdn_fused_update")
      .legal("vllm-over-many-steps", {.conv_dot = with_rounded_products, .activated = to_dtype});

  for (Subject& subject : std::span(subjects).subspan(first)) subject.in_schedules = true;
}

}  // namespace radiance::selftest
