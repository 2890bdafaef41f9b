// Pools of states, in which each sequence has slots of its own.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "radiance/core/error.hpp"
#include "ragged.hpp"

namespace radiance {
namespace {

Index null_slot_of(const Settings& params) { return parse_integer(params.at("null_slot"), "null_slot"); }

// The slots that a sequence reads or writes; its source comes first.
std::vector<Index> used_slots(const Capture& capture, const Batch& batch, const std::string& name, Index n) {
  const Tensor& table = capture.inputs.at(name);
  const Index accepted = accepted_tokens(capture, batch, n);
  const Index length = batch.sequences[n].tokens.count;
  if (accepted == 0) return {null_slot_of(capture.params)};
  if (table.rank() == 1) return {integer_at(table, {n}), integer_at(table, {n})};
  if (std::max(length, accepted) > table.shape[1]) {
    throw InputError(fmt::format("{} has {} columns, but sequence {} has {} tokens and num_accepted {}", name,
                                 table.shape[1], n, length, accepted));
  }
  std::vector<Index> used{source_slot(table, n, accepted)};
  for (Index token = 0; token < length; ++token) used.push_back(integer_at(table, {n, token}));
  return used;
}

// Checks one table against its pool, and says which sequences are padded.
std::vector<bool> check_slots(const Capture& capture, const Batch& batch, const std::string& name,
                              const std::string& pool) {
  const Index null_slot = null_slot_of(capture.params);
  const Index pool_size = capture.inputs.at(pool).shape[0];
  std::vector<bool> padded;
  std::map<Index, Index> owners;
  for (Index n = 0; n < std::ssize(batch.sequences); ++n) {
    const std::vector<Index> used = used_slots(capture, batch, name, n);
    padded.push_back(used.front() == null_slot);
    if (padded.back()) continue;
    for (const Index slot : used) {
      if (slot == null_slot) continue;
      if (slot < 0 || slot >= pool_size) {
        throw InputError(fmt::format("{} of sequence {} is {}, out of range: {} has {} slots and null_slot is {}", name,
                                     n, slot, pool, pool_size, null_slot));
      }
      if (batch.sequences[n].tokens.count == 0) continue;
      if (const Index owner = owners.emplace(slot, n).first->second; owner != n) {
        throw InputError(fmt::format("{} {} is shared by the live sequences {} and {}", name, slot, owner, n));
      }
    }
  }
  return padded;
}

class SlotPool final : public Structure {
 public:
  std::optional<Axis> drafts;
  bool has_fresh_slots = false;

  std::vector<SettingSpec> settings() const override {
    std::vector<SettingSpec> specs{{.name = "spare_slots",
                                    .doc = "Slots that no sequence uses",
                                    .simplest = "0",
                                    .meaning = "passes when the pool has no unused slots"}};
    if (!drafts) return specs;
    const auto canonical = [](const std::string& word) {
      if (word != "token" && word != "sequence")
        throw InputError(fmt::format("slot_per must be token or sequence, not '{}'", word));
      return word;
    };
    specs.push_back({.name = "slot_per",
                     .doc = "Whether a sequence of several tokens has a slot for each, or one",
                     .simplest = "token",
                     .range = "token; sequence only if asked for",
                     .canonical = canonical,
                     .simpler = [](const std::string&) { return std::vector<std::string>{"token"}; }});
    return specs;
  }

  std::vector<Knob> draw(Drawing& drawing) const override {
    // A replay needs other slots to move to.
    drawing.set("spare_slots", drawing.aside.between(drawing.settings.at("launch") == "graph" ? 2 : 0, 3));
    return {};
  }

  // One slot for each entry of an unpadded sequence, the spare ones, and the null slot.
  void plan(const Op& op, const Settings& settings, Sizes& sizes) const override {
    Index widest = 1;
    Index owners = 0;
    for (const SequencePlan& sequence : lengths_of(settings)) {
      widest = std::max({widest, sequence.length, sequence.accepted});
      owners += sequence.padded ? 0 : 1;
    }
    if (drafts) sizes.values[drafts->id] = widest;
    for (const OperandSpec& table : op.operands) {
      if (table.owner != this || !table.indexes) continue;
      const Index columns = form_of(table, settings).axes.size() > 1 ? widest : 1;
      sizes.values[table.indexes->id] = owners * columns + parse_integer(settings.at("spare_slots"), "spare_slots") + 1;
    }
  }

  std::vector<double> indices(const OperandSpec& operand, const Shape& shape, const Settings& settings,
                              const Sizes& sizes, Random random) const override {
    std::vector<double> values;
    if (!operand.indexes) {
      for (const SequencePlan& sequence : lengths_of(settings)) values.push_back(sequence.fresh ? 0 : 1);
      return values;
    }
    // Shuffled, so that a sequence's number is no guide to its slot.
    const Index null_slot = null_slot_of(settings);
    std::vector<Index> free(sizes[*operand.indexes]);
    std::iota(free.begin(), free.end(), 0);
    std::erase(free, null_slot);
    random.shuffle(free);
    const Index columns = shape.size() > 1 ? shape[1] : 1;
    for (const SequencePlan& sequence : lengths_of(settings)) {
      for (Index column = 0; column < columns; ++column) {
        // A null entry other than the source means that the state after that token is not kept.
        const bool is_null = sequence.padded || (columns > 1 && column != sequence.accepted - 1 && random.chance(0.08));
        values.push_back(static_cast<double>(is_null ? null_slot : free.back()));
        if (!is_null) free.pop_back();
      }
    }
    return values;
  }

  void vary(Settings& settings, const Sizes& /*sizes*/, Random /*random*/) const override {
    if (has_fresh_slots) settings["lengths"] = each_changed(settings, [](SequencePlan& s) { s.fresh = !s.fresh; });
  }

  void add_features(const Settings& settings, Features& features) const override {
    if (has_fresh_slots)
      features["a sequence without history"] = std::ranges::any_of(lengths_of(settings), &SequencePlan::fresh);
  }

  std::vector<Probe> probes(const Settings& settings) const override {
    return {{"lengths", each_changed(settings, [](SequencePlan& s) { s.fresh = false; }),
             "passes when every sequence has a history"}};
  }

  void bind(const Op& op, const Capture& capture, Sizes& sizes, Batch& batch) const override {
    if (drafts && sizes[*drafts] == unknown_size) sizes.values[drafts->id] = 1;
    const std::string* earlier = nullptr;
    for (const Carry& pool : carries(op)) {
      const std::string& name = table_of(op, pool.after)->name;
      const std::vector<bool> padded = check_slots(capture, batch, name, op[pool.after].name);
      for (std::size_t n = 0; n < padded.size(); ++n) {
        Sequence& sequence = batch.sequences[n];
        if (earlier != nullptr && sequence.tokens.count > 0 && sequence.padded != padded[n])
          throw InputError(fmt::format("{} and {} disagree on whether sequence {} is padded", *earlier, name, n));
        sequence.padded = padded[n];
      }
      earlier = &name;
    }
  }

  void reads(const Call& call, Operand operand, Usage& usage) const override {
    const OperandSpec* const table = table_of(call.op(), operand);
    if (table == nullptr) return;
    usage = Usage(call.shape(operand), 0, 1, Use::free);
    for (Index n = 0; n < std::ssize(call.batch().sequences); ++n) {
      if (call.batch().sequences[n].live() && has_history(call, n))
        usage.uses[used_slots(call.capture(), call.batch(), table->name, n).front()] = Use::used;
    }
  }

  void writes(const Call& call, Operand operand, Usage& usage) const override {
    const OperandSpec* const table = table_of(call.op(), operand);
    if (table == nullptr) return;
    usage = Usage(call.shape(operand), 0, 1, Use::kept);
    usage.finding = "other-slot";
    usage.breach = "changed in slots that no live sequence writes";
    for (Index n = 0; n < std::ssize(call.batch().sequences); ++n) {
      if (!call.batch().sequences[n].live()) continue;
      const std::vector<Index> used = used_slots(call.capture(), call.batch(), table->name, n);
      for (const Index slot : std::span(used).subspan(1)) {
        if (slot != null_index(call)) usage.uses[slot] = Use::used;
      }
    }
  }

  std::string describe(const Call& call, Operand operand, Axis axis, Index position) const override {
    const OperandSpec* const spec = table_of(call.op(), operand);
    if (spec == nullptr || spec->indexes->id != axis.id) return "";
    const Tensor& table = call.capture().inputs.at(spec->name);
    const std::vector<double> slots = table.values();
    const auto found = std::ranges::find(slots, static_cast<double>(position));
    const std::string owner =
        position == null_index(call) ? " (the null slot)"
        : found == slots.end()
            ? ""
            : fmt::format(" (sequence {})", (found - slots.begin()) / (table.size() / table.shape[0]));
    const auto rest = call.capture().pool_rests.find(call.op()[operand].name);
    const bool is_renumbered =
        rest != call.capture().pool_rests.end() && position < std::ssize(rest->second.kept_slots);
    return fmt::format("slot {}{}", is_renumbered ? rest->second.kept_slots[position] : position, owner);
  }

  Index null_index(const Call& call) const override { return null_slot_of(call.capture().params); }

  // The null slot is the sample of those that no sequence uses.
  void cut(const Call& call, const Portion& portion, Cut& cut) const override {
    if (!portion.trims) return;
    const Index null_slot = null_index(call);
    for (const Carry& pool : carries(call.op())) {
      const OperandSpec& table = *table_of(call.op(), pool.after);
      std::set<Index> kept;
      for (Index n = portion.sequences.begin; n < portion.sequences.end(); ++n) {
        if (!call.batch().sequences[n].live()) continue;
        for (const Index slot : used_slots(call.capture(), call.batch(), table.name, n)) kept.insert(slot);
      }
      if (portion.stray && portion.stray->operand.id == pool.after.id) kept.insert(portion.stray->index[0]);
      kept.erase(null_slot);
      Index new_null = null_slot;
      if (null_slot >= 0 && null_slot < call.sizes()[*table.indexes]) {
        const auto place = kept.insert(null_slot).first;
        new_null = std::distance(kept.begin(), place);
      }
      cut.kept[table.indexes->id] = {kept.begin(), kept.end()};
      cut.lost[table.indexes->id] = new_null;
      cut.params["null_slot"] = std::to_string(new_null);
    }
  }

  std::vector<Carry> carries(const Op& op) const override {
    std::vector<Carry> pools;
    for (int id = 0; id < std::ssize(op.operands); ++id) {
      if (table_of(op, {id}) != nullptr) pools.push_back({{id}, {id}});
    }
    return pools;
  }

  void resume(const Call& head, Capture& rest) const override {
    if (const Tensor* flags = find_input(rest, "has_initial_state")) flags->set({0}, 1);
    for (const Carry& pool : carries(head.op())) {
      const Tensor& table = rest.inputs.at(table_of(head.op(), pool.after)->name);
      if (table.rank() == 1) continue;
      const Index slot = integer_at(table, {0, head.batch().sequences[0].tokens.count - 1});
      if (slot == null_index(head)) throw Decline("the state at the cut is not kept");
      if (!rest.inputs.contains("num_accepted")) table.set({0, 0}, static_cast<double>(slot));
    }
  }

 private:
  // Null unless the operand is one of these pools.
  const OperandSpec* table_of(const Op& op, Operand pool) const {
    const std::optional<Operand> table = op.table_of(op[pool]);
    return table && op[*table].owner == this ? &op[*table] : nullptr;
  }
};

// An op has one for all its pools, since they must agree on which sequences are padded.
SlotPool& pools_of(OpBuilder& op, const PackedBatch& batch) {
  if (const auto* pools = find_structure<SlotPool>(op.declared())) return *const_cast<SlotPool*>(pools);
  op.param(
      {"null_slot", "The slot that marks a padded sequence, which changes no state", ParamType::integer, {"0", "-1"}});
  declare_pad_rows(op);
  batch.ragged->marks.push_back(
      {'p', "p marks a padded one", {}, [](Random& random, SequencePlan& s) { s.padded = random.chance(0.15); }});
  const auto pools = std::make_shared<SlotPool>();
  op->structures.push_back(pools);
  return *pools;
}

}  // namespace

Operand declare_slots(OpBuilder& op, const PackedBatch& batch, const SlotTable& table) {
  SlotPool& pools = pools_of(op, batch);
  std::vector<Form> forms{{{batch.sequences}}};
  if (table.by_token) {
    pools.drafts = op.axis(
        {.name = "drafts",
         .item = "draft",
         .doc =
             "a slot for each token of a sequence; where that is the null slot, the state after the token is not kept",
         .owner = &pools});
    forms.insert(forms.begin(), {{{batch.sequences}, {"slot_per", {"sequence"}}},
                                 {{batch.sequences, *pools.drafts}, *table.by_token}});
  }
  return op.operand(
      {.name = table.name,
       .doc = "Each sequence's place in the state pool",
       .forms = forms,
       .format = "i32",
       .owner = &pools,
       .indexes =
           op.axis({.name = table.name + "s", .item = "slot", .doc = "slots of the pool", .min = 0, .owner = &pools})});
}

Operand declare_pool(OpBuilder& op, std::string name, std::string doc, Operand table, std::vector<Axis> axes,
                     std::string format, Fill fill) {
  axes.insert(axes.begin(), op[table].indexes.value());
  return op.in_place(std::move(name), std::move(doc), std::move(axes), std::move(format), std::move(fill));
}

void declare_fresh_slots(OpBuilder& op, const PackedBatch& batch) {
  SlotPool& pools = pools_of(op, batch);
  pools.has_fresh_slots = true;
  batch.ragged->marks.push_back(
      {'f', "f one without history", {}, [](Random& random, SequencePlan& s) { s.fresh = random.chance(0.4); }});
  op.operand({.name = "has_initial_state",
              .doc = "Whether the slot holds history. If not, its contents are not read",
              .forms = {{{batch.sequences}}},
              .format = "bool",
              .strides = Strides::dense,
              .owner = &pools});
}

Index source_slot(const Tensor& table, Index sequence, Index accepted) {
  return integer_at(table, table.rank() == 1 ? Shape{sequence} : Shape{sequence, accepted - 1});
}

bool has_history(const Call& call, Index sequence) {
  const Tensor* const flags = find_input(call.capture(), "has_initial_state");
  return flags == nullptr || integer_at(*flags, {sequence}) != 0;
}

}  // namespace radiance
