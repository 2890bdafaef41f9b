#include "task.hpp"

#include "radiance/device/portable.hpp"

namespace radiance::selftest {
namespace {

struct Body {
  void (*run)(Task&);
  /// Of a batch: the outputs that have pad rows. Otherwise: the operand whose rows are cut into tiles.
  std::vector<std::string_view> rows;
  bool is_batch = true;
};

const Body& body_of(const std::string& op) {
  static const std::map<std::string, Body> bodies{{"causal_conv1d_prefill", {causal_conv1d, {"out"}}},
                                                  {"causal_conv1d_update", {causal_conv1d, {"out"}}},
                                                  {"skinny_gemm", {skinny_gemm, {"out"}, false}},
                                                  {"nvfp4_gemv", {nvfp4_gemv, {"out"}, false}},
                                                  {"gdn_gating", {gdn_gating, {"g"}, false}},
                                                  {"l2norm", {l2norm, {"out"}, false}},
                                                  {"gated_rmsnorm", {gated_rmsnorm, {"out"}, false}},
                                                  {"gdn_decode", {gdn_decode, {"out"}}},
                                                  {"gdn_fused_update", {gdn_fused_update, {"out"}}},
                                                  {"gdn_conv_prep", {gdn_conv_prep, {"q", "k", "v", "g", "beta"}}},
                                                  {"gdn_cumsum", {gdn_cumsum, {"out"}}},
                                                  {"gdn_kkt", {gdn_kkt, {"out"}}},
                                                  {"gdn_solve_tril", {gdn_solve_tril, {"out"}}},
                                                  {"gdn_wu", {gdn_wu, {"w", "u"}}},
                                                  {"gdn_chunk_h", {gdn_chunk_h, {"v_new"}}},
                                                  {"gdn_chunk_o", {gdn_chunk_o, {"out"}}},
                                                  {"gdn_kkt_solve", {gdn_kkt_solve, {"out"}}},
                                                  {"gdn_chunk_scan", {gdn_chunk_scan, {"out"}}},
                                                  {"gdn_prefill", {gdn_prefill, {"out"}}}};
  return bodies.at(op);
}

Format activation_format(const Launch& launch) {
  for (const char* name : {"x", "k", "a"}) {
    const Tensor* const tensor = launch.find(name);
    if (tensor != nullptr && tensor->element_bytes() > 1) return tensor->format;
  }
  return launch["out"].format;
}

Index sequence_count(const Launch& launch) {
  return launch.find("slot") != nullptr ? launch["slot"].shape[0] : launch["cu_seqlens"].shape[0] - 1;
}

// The block after the last sequence takes the trailing rows.
Sequence read_sequence(const Task& task, Index rows) {
  const auto boundary = [&](Index n) { return task.has("cu_seqlens") ? task["cu_seqlens"][n].integer() : n; };
  const Index n = task.block;
  Sequence sequence{.zeroed = task.has("slot") && task.launch.word("pad_rows") == "zero",
                    .trailing = n == sequence_count(task.launch)};
  sequence.tokens = {boundary(n), (sequence.trailing ? rows : boundary(n + 1)) - boundary(n)};
  sequence.skipped = sequence.trailing;
  if (sequence.trailing) return sequence;
  for (Index i = 0; task.has("h") && i < n; ++i) sequence.first_chunk += ceil_div(boundary(i + 1) - boundary(i), 64);
  if (task.has("has_initial_state")) sequence.has_history = task["has_initial_state"][n].integer() != 0;
  if (task.has("num_accepted") && sequence.tokens.count > 0) sequence.accepted = task["num_accepted"][n].integer();
  if (task.has("slot")) {
    const Array slots = task["slot"][n];
    sequence.slot = (slots.rank == 0 ? slots : slots[std::max<Index>(sequence.accepted, 1) - 1]).integer();
    sequence.skipped =
        sequence.accepted == 0 || sequence.slot == task.launch.integer("null_slot") || sequence.tokens.count == 0;
  }
  return sequence;
}

struct Entry {
  static constexpr int threads = 1;

  Launch launch;
  Design design;
  const Body* body;

  Index rows() const { return launch[body->rows.front()].shape[0]; }
  Index blocks() const { return body->is_batch ? sequence_count(launch) + 1 : ceil_div(rows(), design.chunk); }

  Sequence tile_of_rows(Index tile) const {
    return {{tile * design.chunk, std::min(design.chunk, rows() - tile * design.chunk)}};
  }

  void operator()() const {
    Design path = design;
    Task task{launch, path, activation_format(launch), gpu::block_index().x};
    task.sequence = body->is_batch ? read_sequence(task, rows()) : tile_of_rows(task.block);
    if (design.sequence != nullptr) design.sequence(task.sequence, task);
    task.tokens = task.sequence.tokens;
    if (design.dispatch != nullptr) design.dispatch(path, task);
    if (!task.sequence.skipped) return body->run(task);
    for (const std::string_view output : body->rows) {
      if (task.sequence.zeroed) task[output][task.tokens].write_zeros();
    }
  }
};

}  // namespace

Array Task::operator[](std::string_view operand) const {
  return {launch[operand], design.rounding, design.operand.name == operand ? design.operand : Access()};
}

Matrix Task::through(Hook hook, Matrix values) const {
  if (hook != nullptr) hook(values, *this);
  return values;
}

Matrix Task::product(const Matrix& left, const Matrix& right, const Matrix* start) const {
  return selftest::product(left, right, design.dot, dtype, start);
}

void Task::for_chunks(const std::function<void()>& visit) {
  const Span whole = sequence.tokens;
  chunk = 0;
  for (Index begin = whole.begin; begin < whole.end(); begin += tokens.count, ++chunk) {
    const Index room = design.chunk - (design.chunks_follow_the_batch ? begin % design.chunk : 0);
    tokens = {begin, std::min(room, whole.end() - begin)};
    visit();
  }
  tokens = whole;
}

Kernel make_kernel(const std::string& op, const std::string& name, const Design& design) {
  const auto launch = [design, body = &body_of(op)](const Launch& given) {
    Entry entry{given, design, body};
    if (design.launcher != nullptr) design.launcher(entry.launch);
    gpu::launch(entry.launch.stream, {static_cast<int>(entry.blocks())}, entry);
  };
  return {.name = op + "/" + name, .op = op, .launch = launch};
}

}  // namespace radiance::selftest
