#include "states.hpp"

#include <algorithm>

#include "radiance/check/run.hpp"
#include "radiance/fixtures/constraint.hpp"
#include "radiance/fixtures/plan.hpp"
#include "radiance/reference/catalog.hpp"
#include "radiance/reference/structures.hpp"

namespace radiance::scenario {
namespace {

std::string slot_axes(const Op& op, Operand operand) {
  const std::vector<Axis>& axes = op[operand].forms.front().axes;
  return to_string(op, Form{{axes.begin() + 1, axes.end()}});
}

// Changes the settings, if it must and can, so that they carry the operand.
bool carry(Case& settings, const Narrowing& serves, std::optional<Operand> operand) {
  if (!operand) return false;
  const Condition& present = (*settings.op)[*operand].present;
  if (holds(present, settings.settings)) return true;
  const auto served = serves.find(present.setting);
  const auto value = std::ranges::find_if(present.values, [&](const std::string& candidate) {
    return served == serves.end() || contains(served->second, candidate);
  });
  if (value != present.values.end()) settings.settings.at(present.setting) = *value;
  return value != present.values.end();
}

// The steps choose the batch, and a kernel declines those that break a constraint on it.
bool binds_model_sizes(const Op& op, const std::string& constraint) {
  try {
    return std::ranges::none_of(Constraint(op, constraint).axes(),
                                [&](Axis axis) { return op[axis].owner != nullptr || op[axis].name == "tokens"; });
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

std::vector<StateUse> state_uses(const Op& op) {
  std::vector<StateUse> uses;
  if (ragged_spec(op) == nullptr) return uses;
  for (int id = 0; id < std::ssize(op.operands); ++id) {
    if (op.operands[id].direction != Direction::state || !op.table_of(op.operands[id])) continue;
    std::string pool = slot_axes(op, {id});
    while (std::ranges::count(uses, pool, &StateUse::pool) > 0) pool += "'";
    uses.push_back({pool, {id}, {id}});
  }
  const std::optional<Operand> initial = op.find_operand("initial_state");
  const std::optional<Operand> final = op.find_operand("final_state");
  if (initial && final) uses.push_back({slot_axes(op, *initial), *initial, *final});
  return uses;
}

bool decodes(const Op& op) { return op.find_operand("slot") && !op.find_operand("has_initial_state"); }

std::vector<Operand> paged_caches(const Op& op) {
  std::vector<Operand> caches;
  for (int id = 0; id < std::ssize(op.operands); ++id) {
    const std::vector<Axis>& axes = op.operands[id].forms.front().axes;
    if (axes.size() > 2 && op[axes[0]].name == "blocks" && op[axes[0]].owner != nullptr &&
        op[axes[1]].name == "page_size" && !op.operands[id].optional)
      caches.push_back({id});
  }
  return caches;
}

bool reads_pages(const Op& op) { return ragged_spec(op) != nullptr && op.find_operand("block_table"); }

bool is_paged(const Op& op) {
  const std::vector<Operand> caches = paged_caches(op);
  const auto is_served = [&](Operand cache) {
    if (reads_pages(op)) return op[cache].direction == Direction::input;
    return op[cache].direction == Direction::state && op.find_operand("slot") && op.find_axis("tokens") &&
           rows_of(op, op[cache].name);
  };
  return !caches.empty() && std::ranges::all_of(caches, is_served);
}

std::optional<Operand> rows_of(const Op& op, const std::string& cache) {
  return cache.ends_with("_cache") ? op.find_operand(cache.substr(0, cache.rfind('_'))) : std::nullopt;
}

std::optional<Case> case_for(Case settings, const Narrowing& serves, std::vector<SequencePlan> sequences,
                             bool speculates) {
  const Op& op = *settings.op;
  const bool continues = !std::ranges::all_of(sequences, &SequencePlan::fresh);
  bool is_served = true;
  for (SequencePlan& sequence : sequences) {
    if (sequence.length != 1) is_served &= carry(settings, serves, op.find_operand("cu_seqlens"));
    speculates |= sequence.accepted > 1;
    sequence.fresh &= op.find_operand("has_initial_state").has_value();
  }
  if (speculates) is_served &= carry(settings, serves, op.find_operand("num_accepted"));
  for (const StateUse& use : state_uses(op)) {
    if (continues) is_served &= carry(settings, serves, use.read);
  }
  return is_served ? std::optional(settings.with("lengths", to_string(sequences))) : std::nullopt;
}

bool is_shared(const Op& partner, const std::string& setting) {
  if (partner.find_axis(setting) || setting == "seed" || setting == constraints_name) return true;
  // A state that is copied in and out is converted on the way. One that is used in place has one format and layout.
  if (!partner.find_operand("slot") || contains({"pad_rows", "lengths", "launch"}, setting)) return false;
  if (!setting.ends_with(".layout")) return true;
  const std::optional<Operand> operand = partner.find_operand(setting.substr(0, setting.rfind('.')));
  return operand && partner[*operand].direction == Direction::state;
}

Settings shared_settings(const Case& first, const Op& partner) {
  const Sizes sizes = plan_case(first).sizes;
  Settings shared;
  for (const SettingSpec& spec : setting_specs(partner)) {
    if (!is_shared(partner, spec.name)) continue;
    if (const std::optional<Axis> axis = first.op->find_axis(spec.name)) {
      shared[spec.name] = std::to_string(sizes[*axis]);
    } else if (first.settings.contains(spec.name)) {
      shared[spec.name] = first.settings.at(spec.name);
    }
  }
  return shared;
}

Narrowing restricted_to(const Op& op, Narrowing narrowing) {
  const std::vector<SettingSpec> specs = setting_specs(op);
  std::erase_if(narrowing, [&](const auto& setting) {
    return setting.first != "layout" && setting.first != constraints_name &&
           std::ranges::count(specs, setting.first, &SettingSpec::name) == 0;
  });
  if (const auto constraints = narrowing.find(constraints_name); constraints != narrowing.end())
    std::erase_if(constraints->second, [&](const std::string& text) { return !binds_model_sizes(op, text); });
  return narrowing;
}

Narrowing jointly_served(const std::vector<const Kernel*>& kernel_group) {
  const Op& first = find_op(kernel_group.front()->op);
  Narrowing joint;
  for (const Kernel* kernel : kernel_group) {
    const Op& op = find_op(kernel->op);
    Narrowing served = kernel->serves;
    std::vector<Operand> states = paged_caches(op);
    for (const StateUse& use : state_uses(op)) states.push_back(use.read);
    for (const Operand state : states) {
      if (served.contains("layout")) served.insert({op[state].name + ".layout", served.at("layout")});
    }
    if (kernel != kernel_group.front())
      std::erase_if(served,
                    [&](const auto& setting) { return setting.first == "layout" || !is_shared(op, setting.first); });
    joint = intersect(first, joint, restricted_to(first, served));
  }
  return joint;
}

}  // namespace radiance::scenario
