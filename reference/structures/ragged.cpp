// How a ragged batch is declared, read from a call, and cut.
#include "ragged.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "radiance/core/error.hpp"

namespace radiance {
namespace {

std::vector<Sequence> read_spans(const Tensor* cu_seqlens, Index tokens, Index count) {
  const auto boundary = [&](Index n) { return cu_seqlens != nullptr ? integer_at(*cu_seqlens, {n}) : n; };
  if (boundary(0) != 0) throw InputError(fmt::format("cu_seqlens starts at {}, not at 0", boundary(0)));
  std::vector<Sequence> sequences(count);
  for (Index n = 0; n < count; ++n) {
    if (boundary(n + 1) < boundary(n)) {
      throw InputError(
          fmt::format("cu_seqlens decreases from {} to {} at entry {}", boundary(n), boundary(n + 1), n + 1));
    }
    sequences[n].tokens = {boundary(n), boundary(n + 1) - boundary(n)};
  }
  if (boundary(count) > tokens) {
    throw InputError(cu_seqlens != nullptr
                         ? fmt::format("cu_seqlens ends at {}, but there are only {} rows", boundary(count), tokens)
                         : fmt::format("without cu_seqlens, {} sequences need as many rows, not {}", count, tokens));
  }
  return sequences;
}

// The rows of live sequences are used, and the others are as `rest` says.
Usage rows_of(const Call& call, Operand operand, Index place, Use rest) {
  Usage usage(call.shape(operand), place, 1, rest);
  usage.positions.resize(usage.uses.size());
  for (const Sequence& sequence : call.batch().sequences) {
    if (!sequence.live()) continue;
    std::fill_n(usage.uses.begin() + sequence.tokens.begin, sequence.tokens.count, Use::used);
    std::iota(usage.positions.begin() + sequence.tokens.begin, usage.positions.begin() + sequence.tokens.end(), 0);
  }
  return usage;
}

// An op without a pool takes its state through the input that has the shape of the final one.
std::optional<Operand> initial_state_for(const Op& op, const OperandSpec& final_state) {
  for (int id = 0; id < std::ssize(op.operands); ++id) {
    const OperandSpec& spec = op.operands[id];
    if (spec.direction == Direction::input && spec.owner == nullptr &&
        std::ranges::equal(spec.forms[0].axes, final_state.forms[0].axes, {}, &Axis::id, &Axis::id)) {
      return Operand{id};
    }
  }
  return std::nullopt;
}

}  // namespace

const Tensor* find_input(const Capture& capture, std::string_view name) {
  const auto found = capture.inputs.find(name);
  return found == capture.inputs.end() ? nullptr : &found->second;
}

Index integer_at(const Tensor& tensor, const Shape& index) {
  return static_cast<Index>(std::clamp(tensor.value(index), -0x1p62, 0x1p62));
}

Span kept_tokens(const Portion& portion, const Sequence& sequence) {
  const Index end =
      portion.tokens.count < 0 ? sequence.tokens.count : std::min(portion.tokens.end(), sequence.tokens.count);
  return {portion.tokens.begin, std::max<Index>(end - portion.tokens.begin, 0)};
}

PackedBatch declare_ragged(OpBuilder& op, RaggedSpec spec, const Condition& packed) {
  const auto ragged = std::make_shared<Ragged>(op, std::move(spec), packed);
  op->structures.push_back(ragged);
  return {ragged->tokens, ragged->sequences, ragged.get()};
}

Axis declare_chunks(OpBuilder& op, const PackedBatch& batch) {
  const std::string doc = fmt::format("the chunks of {} that cu_seqlens gives", batch.ragged->spec.chunk);
  return batch.ragged->chunks.emplace(
      op.axis({.name = "chunks", .item = "chunk", .doc = doc, .min = 0, .owner = batch.ragged}));
}

void declare_pad_rows(OpBuilder& op) {
  op.param({"pad_rows",
            "What becomes of output rows of padded sequences, and of those after the last sequence",
            ParamType::word,
            {"free", "zero", "untouched"}});
}

const RaggedSpec* ragged_spec(const Op& op) {
  const auto* const ragged = find_structure<Ragged>(op);
  return ragged != nullptr ? &ragged->spec : nullptr;
}

std::vector<Index> first_chunks(const Batch& batch) {
  std::vector<Index> firsts{0};
  for (const Sequence& sequence : batch.sequences)
    firsts.push_back(firsts.back() + ceil_div(sequence.tokens.count, batch.step));
  return firsts;
}

Ragged::Ragged(OpBuilder& op, RaggedSpec lengths, const Condition& packed)
    : spec(std::move(lengths)),
      tokens(op.axis(
          {.name = "tokens", .item = "token", .doc = "packed rows, pad rows included", .min = 0, .owner = this})),
      sequences(
          op.axis({.name = "sequences", .item = "sequence", .doc = "padded ones included", .min = 0, .owner = this})),
      packed_(packed) {
  const Axis boundaries = op.derived("boundaries", "boundary", "sequences + 1",
                                     [count = sequences](const Sizes& s) { return s[count] + 1; });
  const bool is_optional = !packed.setting.empty();
  op.operand({.name = "cu_seqlens",
              .doc = is_optional ? "Where each sequence starts. Absent: one token each" : "Where each sequence starts",
              .forms = {{{boundaries}}},
              .format = "i32",
              .strides = Strides::dense,
              .optional = is_optional,
              .present = packed,
              .owner = this});
}

void Ragged::bind(const Op& /*op*/, const Capture& capture, Sizes& sizes, Batch& batch) const {
  const Tensor* const cu_seqlens = find_input(capture, "cu_seqlens");
  Index& count = sizes.values[sequences.id];
  if (count == unknown_size)
    count = cu_seqlens != nullptr ? std::max<Index>(cu_seqlens->shape[0] - 1, 0) : sizes[tokens];
  if (cu_seqlens != nullptr && cu_seqlens->shape[0] != count + 1) {
    throw InputError(fmt::format("inconsistent shapes: cu_seqlens has {} entries, but {} sequences need one more",
                                 cu_seqlens->shape[0], count));
  }
  batch = {tokens, std::max<Index>(spec.chunk, 1), read_spans(cu_seqlens, sizes[tokens], count)};
  if (chunks) sizes.values[chunks->id] = first_chunks(batch).back();
}

void Ragged::reads(const Call& call, Operand operand, Usage& usage) const {
  if (const std::optional<Index> place = call.form(operand).find(tokens))
    usage = rows_of(call, operand, *place, Use::free);
}

void Ragged::writes(const Call& call, Operand operand, Usage& usage) const {
  const std::optional<Index> place = call.form(operand).find(tokens);
  if (!place) return;
  const std::string policy = call.param_or("pad_rows", "free");
  usage = rows_of(call, operand, *place, policy == "free" ? Use::free : policy == "zero" ? Use::zero : Use::kept);
  usage.finding = "pad-row";
  usage.rule = "pad_rows=" + policy;
  usage.breach = "of pad rows break " + usage.rule;
}

std::string Ragged::describe(const Call& call, Operand /*operand*/, Axis axis, Index position) const {
  if (axis.id != tokens.id) return "";
  const std::vector<Sequence>& batch = call.batch().sequences;
  const auto owner = std::ranges::upper_bound(batch, position, {}, [](const Sequence& s) { return s.tokens.end(); });
  if (owner == batch.end()) return fmt::format("pad row {}", position);
  return fmt::format("{}sequence {}, token {} (row {})", owner->padded ? "padded " : "", owner - batch.begin(),
                     position - owner->tokens.begin, position);
}

void Ragged::cut(const Call& call, const Portion& portion, Cut& cut) const {
  const Batch& batch = call.batch();
  const std::vector<Index> firsts = first_chunks(batch);
  std::vector<Index>& rows = cut.kept[tokens.id];
  std::vector<Index>& members = cut.kept[sequences.id];
  std::vector<Index> kept_chunks;
  std::vector<double> boundaries{0};
  for (Index n = portion.sequences.begin; n < portion.sequences.end(); ++n) {
    members.push_back(n);
    const Span part = kept_tokens(portion, batch.sequences[n]);
    for (Index token = part.begin; token < part.end(); ++token) {
      rows.push_back(batch.sequences[n].tokens.begin + token);
      if (token % batch.step == 0) kept_chunks.push_back(firsts[n] + token / batch.step);
    }
    boundaries.push_back(static_cast<double>(rows.size()));
  }
  if (chunks) cut.kept[chunks->id] = kept_chunks;
  if (const Tensor* cu_seqlens = find_input(call.capture(), "cu_seqlens"))
    cut.indices["cu_seqlens"] = Tensor::from_values(cu_seqlens->format, {std::ssize(boundaries)}, boundaries);
  // One trailing row is the sample.
  Index pad_row = batch.sequences.empty() ? 0 : batch.sequences.back().tokens.end();
  if (const auto place = portion.stray ? call.form(portion.stray->operand).find(tokens) : std::nullopt)
    pad_row = std::max(pad_row, portion.stray->index[*place]);
  if (portion.trims && pad_row < call.sizes()[tokens]) rows.push_back(pad_row);
}

std::vector<Carry> Ragged::carries(const Op& op) const {
  std::vector<Carry> result;
  for (int id = 0; id < std::ssize(op.operands); ++id) {
    const OperandSpec& output = op.operands[id];
    if (output.direction != Direction::output || output.forms[0].find(sequences) != 0) continue;
    if (const std::optional<Operand> initial = initial_state_for(op, output)) result.push_back({*initial, {id}});
  }
  return result;
}

void Ragged::resume(const Call& head, Capture& /*rest*/) const {
  for (const OperandSpec& output : head.op().operands) {
    if (output.direction == Direction::output && output.forms[0].find(sequences) == 0 &&
        !initial_state_for(head.op(), output))
      throw Decline("the op takes no initial state");
  }
}

}  // namespace radiance
