// Index operands that send each token to places in a pool: rows of a paged cache, or experts. A negative index sends
// it nowhere.
#include "radiance/reference/routes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "radiance/core/error.hpp"
#include "ragged.hpp"

namespace radiance {
namespace {

void keep_few(Drawing& drawing, const std::string& axis) {
  drawing.set(axis, std::clamp<Index>(parse_integer(drawing.settings.at(axis), axis), 4, 32));
}

// The first entry stays, so that some output always tells right from wrong.
void drop_some(std::vector<double>& indices, const Settings& settings, Random random) {
  for (std::size_t i = 1; settings.at("skips") == "yes" && i < indices.size(); ++i) {
    if (random.chance(i + 1 == indices.size() ? 0.6 : 0.2)) indices[i] = -1;
  }
}

class CacheSlots final : public Structure {
 public:
  Axis tokens;
  CacheRows rows;

  void keep_rows_few(Drawing& drawing) const override { keep_few(drawing, "tokens"); }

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

class ExpertIds final : public Structure {
 public:
  Axis experts;

  void keep_rows_few(Drawing& drawing) const override { keep_few(drawing, "tokens"); }
  void plan(const Op& /*op*/, const Settings& /*settings*/, Sizes& /*sizes*/) const override {}

  // In half of the cases a few experts take most tokens, and some take none.
  std::vector<double> indices(const OperandSpec& /*operand*/, const Shape& shape, const Settings& settings,
                              const Sizes& sizes, Random random) const override {
    std::vector<double> order(sizes[experts]);
    std::iota(order.begin(), order.end(), 0.0);
    random.shuffle(order);
    const Index favoured = random.chance(0.5) ? std::min(shape[1] + 1, sizes[experts]) : sizes[experts];
    std::vector<double> ids;
    for (Index token = 0; token < shape[0]; ++token) {
      for (Index i = 0; i < shape[1]; ++i) {
        std::swap(order[i], order[random.between(i, (random.chance(0.95) ? favoured : sizes[experts]) - 1)]);
        ids.push_back(order[i]);
      }
    }
    drop_some(ids, settings, random);
    return ids;
  }

  void bind(const Op& /*op*/, const Capture& capture, Sizes& sizes, Batch& /*batch*/) const override {
    for (const double id : capture.inputs.at("ids").values()) {
      if (id < -1 || id >= static_cast<double>(sizes[experts]))
        throw InputError(fmt::format("inputs/ids holds {}, out of range: there are {} experts", id, sizes[experts]));
    }
  }

  // The weights of an expert that no token chose hold poison.
  void reads(const Call& call, Operand operand, Usage& usage) const override {
    if (call.form(operand).find(experts) != 0) return;
    usage = Usage(call.shape(operand), 0, 1, Use::free);
    for (const double id : call.capture().inputs.at("ids").values()) {
      if (id >= 0) usage.uses[static_cast<Index>(id)] = Use::used;
    }
  }
};

}  // namespace

CacheRows declare_cache_slots(OpBuilder& op, Axis tokens) {
  const auto slots = std::make_shared<CacheSlots>();
  op->structures.push_back(slots);
  op.choice({"skips", "Whether some tokens have the slot -1", {"no", "yes"}});
  slots->tokens = tokens;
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
  ids->experts = experts;
  return op.operand({.name = "ids",
                     .doc = "Each token's experts. -1, for one on another rank, adds nothing",
                     .forms = {{{tokens, choices}}},
                     .format = "i32",
                     .owner = ids.get(),
                     .indexes = experts});
}

}  // namespace radiance
