// Index operands that send each token to places in a pool: rows of a paged cache, or experts. A negative index sends
// it nowhere.
#include "radiance/reference/routes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "radiance/core/error.hpp"
#include "radiance/reference/row_structure.hpp"
#include "ragged.hpp"

namespace radiance {
namespace {

// The first entry stays, so that some output always tells right from wrong.
void drop_some(std::vector<double>& indices, const Settings& settings, Random random) {
  for (std::size_t i = 1; settings.at("skips") == "yes" && i < indices.size(); ++i) {
    if (random.chance(i + 1 == indices.size() ? 0.6 : 0.2)) indices[i] = -1;
  }
}

class CacheSlots final : public RowStructure {
 public:
  Axis tokens;
  CacheRows rows;

  // Half of the rows stay as they are.
  void plan(const Op& /*op*/, const Settings& /*settings*/, Sizes& sizes) const override {
    sizes.values[rows.blocks.id] = ceil_div(2 * sizes[tokens], sizes[rows.page_size]) + 1;
  }

  // Runs of rows, as the new tokens of sequences have, in shuffled blocks. The pool's last row is often among them.
  std::vector<double> indices(const OperandSpec& /*operand*/, const Shape& /*shape*/, const Settings& settings,
                              const Sizes& sizes, Random random) const override {
    const Index page_size = sizes[rows.page_size];
    std::vector<Index> blocks(sizes[rows.blocks]);
    std::iota(blocks.begin(), blocks.end(), 0);
    random.shuffle(blocks);
    const double breaks = random.pick<double>({0.02, 0.3, 1});
    std::vector<double> slots;
    Index spare = std::ssize(blocks) * page_size - sizes[tokens];
    for (Index place = 0; std::ssize(slots) < sizes[tokens]; ++place) {
      const Index skipped = random.chance(breaks) ? random.between(0, std::min(spare, page_size)) : 0;
      spare -= skipped;
      place += skipped;
      const Index slot = blocks[place / page_size] * page_size + place % page_size;
      slots.push_back(static_cast<double>(slot));
    }
    if (breaks == 1) random.shuffle(slots);
    const auto last = static_cast<double>(std::ssize(blocks) * page_size - 1);
    if (random.chance(0.3) && std::ranges::count(slots, last) == 0) slots.front() = last;
    drop_some(slots, settings, random);
    return slots;
  }

  void bind(const Op& /*op*/, const Capture& capture, Sizes& sizes, Batch& /*batch*/) const override {
    std::map<Index, Index> writers;
    for (Index token = 0; token < sizes[tokens]; ++token) {
      const Index slot = integer_at(capture.inputs.at("slot"), {token});
      if (slot < 0) continue;
      if (slot >= sizes[rows.blocks] * sizes[rows.page_size]) {
        throw InputError(fmt::format("slot of token {} is {}, outside the pool: that has {} blocks of {}", token, slot,
                                     sizes[rows.blocks], sizes[rows.page_size]));
      }
      if (const Index writer = writers.emplace(slot, token).first->second; writer != token)
        throw InputError(fmt::format("slot {} is written twice, by the tokens {} and {}", slot, writer, token));
    }
  }

  void reads(const Call& call, Operand operand, Usage& usage) const override {
    if (operand.id == rows.slot.id || call.form(operand).find(tokens) != 0) return;
    usage = Usage(call.shape(operand), 0, 1, Use::used);
    for (Index token = 0; token < call.sizes()[tokens]; ++token) {
      if (integer_at(*call.input(rows.slot), {token}) < 0) usage.uses[token] = Use::free;
    }
  }

  void writes(const Call& call, Operand operand, Usage& usage) const override {
    if (call.form(operand).find(rows.blocks) != 0) return;
    usage = Usage(call.shape(operand), 0, 1, Use::kept);
    usage.finding = "other-slot";
    usage.breach = "changed in blocks that no token writes";
    for (const double slot : call.input(rows.slot)->values()) {
      if (slot >= 0) usage.uses[static_cast<Index>(slot) / call.sizes()[rows.page_size]] = Use::used;
    }
  }
};

void check_range(const Capture& capture, const std::string& name, Index experts) {
  for (const double id : capture.inputs.at(name).values()) {
    if (id < -1 || id >= static_cast<double>(experts))
      throw InputError(fmt::format("inputs/{} holds {}, out of range: there are {} experts", name, id, experts));
  }
}

class ExpertIds final : public RowStructure {
 public:
  Axis experts, all_experts;

  // A far pool is reached through ids, which then are places in it.
  std::vector<Knob> draw(Drawing& drawing) const override {
    if (has_map(drawing.settings)) drawing.set("slot_reach", "0");
    return {};
  }

  void plan(const Op& /*op*/, const Settings& settings, Sizes& sizes) const override {
    if (has_map(settings) && settings.at("slot_reach") != "0") throw InputError("expert_map=yes needs slot_reach=0");
    sizes.values[all_experts.id] = sizes[experts] * (has_map(settings) ? 2 : 1);
  }

  // The first token always has an expert of this rank, which is number 0 of them all.
  std::vector<double> indices(const OperandSpec& operand, const Shape& shape, const Settings& settings,
                              const Sizes& sizes, Random random) const override {
    const Index count = sizes[all_experts];
    std::vector<double> order(count);
    std::iota(order.begin(), order.end(), 0.0);
    random.shuffle(order);
    if (operand.name == "expert_map") {
      for (double& place : order) place = place < static_cast<double>(sizes[experts]) ? place : -1;
      std::iter_swap(order.begin(), std::ranges::max_element(order));
      return order;
    }
    // In half of the cases a few experts take most tokens, and some take none.
    const Index favoured = random.chance(0.5) ? std::min(shape[1] + 1, count) : count;
    std::vector<double> ids;
    for (Index token = 0; token < shape[0]; ++token) {
      for (Index i = 0; i < shape[1]; ++i) {
        std::swap(order[i], order[random.between(i, (random.chance(0.95) ? favoured : count) - 1)]);
        ids.push_back(order[i]);
      }
    }
    if (has_map(settings)) {
      std::replace(ids.begin() + 1, ids.begin() + shape[1], 0.0, ids.front());
      ids.front() = 0;
    }
    drop_some(ids, settings, random);
    return ids;
  }

  void bind(const Op& /*op*/, const Capture& capture, Sizes& sizes, Batch& /*batch*/) const override {
    if (capture.inputs.contains("expert_map")) {
      check_range(capture, "expert_map", sizes[experts]);
    } else {
      sizes.values[all_experts.id] = sizes[experts];
    }
    check_range(capture, "ids", sizes[all_experts]);
  }

  // The weights of an expert that no token chose hold poison.
  void reads(const Call& call, Operand operand, Usage& usage) const override {
    if (call.form(operand).find(experts) != 0) return;
    usage = Usage(call.shape(operand), 0, 1, Use::free);
    for (const double id : local_experts(call.capture())) {
      if (id >= 0) usage.uses[static_cast<Index>(id)] = Use::used;
    }
  }

 private:
  static bool has_map(const Settings& settings) { return settings.at("expert_map") == "yes"; }
};

}  // namespace

CacheRows declare_cache_slots(OpBuilder& op, Axis tokens) {
  const auto slots = std::make_shared<CacheSlots>();
  op->structures.push_back(slots);
  op.choice({"skips", "Whether some tokens have the slot -1", {"no", "yes"}});
  slots->tokens = tokens;
  slots->row_axis = op.declared()[tokens].name;
  slots->rows.page_size = declare_page_size(op);
  slots->rows.blocks =
      op.axis({.name = "blocks", .item = "block", .doc = "pages of the pool", .min = 0, .owner = slots.get()});
  slots->rows.slot = op.operand({.name = "slot",
                                 .doc = "block * page_size + row, all different. A negative one skips its token",
                                 .forms = {{{tokens}}},
                                 .format = "i64",
                                 .strides = Strides::dense,
                                 .owner = slots.get()});
  return slots->rows;
}

Operand declare_expert_ids(OpBuilder& op, Axis tokens, Axis choices, Axis experts) {
  const auto ids = std::make_shared<ExpertIds>();
  op->structures.push_back(ids);
  op.choice({"skips", "Whether some ids are -1", {"no", "no", "yes"}});
  ids->row_axis = op.declared()[tokens].name;
  ids->experts = experts;
  const Axis all_experts = ids->all_experts =
      op.axis({.name = "all_experts", .item = "expert", .doc = "those of every rank", .min = 0, .owner = ids.get()});
  op->axes[choices.id].rule = {"at most the count of experts", [=](const Sizes& s) {
                                 return std::min(s[choices], std::max(s[experts], s[all_experts]));
                               }};
  const Operand chosen = op.operand({.name = "ids",
                                     .doc = "Each token's experts. -1, for one on another rank, adds nothing",
                                     .forms = {{{tokens, choices}}},
                                     .format = "i32",
                                     .owner = ids.get(),
                                     .indexes = experts});
  op.optional(op.operand({.name = "expert_map",
                          .doc = "Each expert's place on this rank, or -1. With it, ids count the experts of all ranks",
                          .forms = {{{all_experts}}},
                          .format = "i32",
                          .strides = Strides::dense,
                          .owner = ids.get(),
                          .opt_in = true}));
  return chosen;
}

std::vector<double> local_experts(const Capture& capture) {
  std::vector<double> ids = capture.inputs.at("ids").values();
  if (!capture.inputs.contains("expert_map")) return ids;
  const std::vector<double> places = capture.inputs.at("expert_map").values();
  for (double& id : ids) id = id < 0 ? id : places[static_cast<Index>(id)];
  return ids;
}

}  // namespace radiance
