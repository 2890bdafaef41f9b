// Kernels that are tried over many steps, in which slots and blocks are freed and reused.
#include <algorithm>
#include <set>

#include "op_file.hpp"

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

// The attention kernel keeps its own copy of the pages that a sequence's cached tokens fill, as one that converts a
// prefix once might. It never hears that a block has gone to another request.
void read_kept_pages(Host& host) {
  static std::map<Index, Tensor> kept;
  const Tensor cache = host.operands["v_cache"] = host.operands.at("v_cache").clone();
  for (Index n = 0; n < host["kv_lengths"].size(0); ++n) {
    const Index tokens = host["cu_seqlens"].integer(n + 1) - host["cu_seqlens"].integer(n);
    for (Index page = 0; page < (host["kv_lengths"].integer(n) - tokens) / cache.shape[1]; ++page) {
      const Index block = host["block_table"].integer(n, page);
      const Tensor rows = cache.select(0, block);
      const Tensor& copy = kept.try_emplace(block, rows.clone()).first->second;
      if (copy.shape == rows.shape && copy.format == rows.format) copy_elements(copy, rows);
    }
  }
}

// The writer takes a page to grow only, until it is begun anew. So it skips the rows that rejected drafts have had.
void skip_rows_written_before(Host& host) {
  static std::set<Index> written;
  const Index page_size = host["k_cache"].size(1);
  const Tensor slots = host.operands["slot"] = host.operands.at("slot").clone();
  for (Index token = 0; token < slots.size(); ++token) {
    const Index slot = host["slot"].integer(token);
    if (slot % page_size == 0) written.erase(written.lower_bound(slot), written.lower_bound(slot + page_size));
    if (slot >= 0 && !written.insert(slot).second) slots.set({token}, -1);
  }
}

// The op's plain kernel, after `slip` has changed its arguments on the device.
Kernel after(void (*slip)(Host&), const char* op, const char* name) {
  const std::vector<OpFile> files = op_files();
  const auto body = [slip, plain = std::ranges::find(files, op, &OpFile::op)->plain](Host host) {
    slip(host);
    plain(host);
  };
  return host_kernel(op, name, body, {});
}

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

  subjects.push_back({after(read_kept_pages, "paged_attention", "kept-page-outlives-its-request"), Kind::slot});
  subjects.push_back({after(skip_rows_written_before, "kv_cache_write", "rejected-drafts-stay"), Kind::slot});
  for (const char* op : {"paged_attention", "kv_cache_write"})
    subjects.push_back({after([](Host&) {}, op, "plain-over-many-steps")});

  for (Subject& subject : std::span(subjects).subspan(first)) subject.in_schedules = true;
}

}  // namespace radiance::selftest
