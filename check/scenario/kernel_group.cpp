// Which kernels can serve the same states.
#include "kernel_group.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "ledger.hpp"
#include "radiance/core/error.hpp"
#include "radiance/fixtures/plan.hpp"
#include "radiance/reference/catalog.hpp"
#include "states.hpp"

namespace radiance {
namespace {

using namespace scenario;

const Op& op_of(const Kernel* kernel) { return find_op(kernel->op); }

// What a line-up's kernels must agree on to share them.
std::vector<std::string> pools_of(const Op& op) {
  std::vector<std::string> pools;
  for (const StateUse& use : state_uses(op)) pools.push_back(use.pool);
  for (const Operand cache : paged_caches(op)) pools.push_back(op[cache].name + to_string(op, op[cache].forms.front()));
  return pools;
}

// Whether the partner can fill states of the line-up that nothing fills yet, at any sizes of the first kernel.
bool can_join(KernelGroup kernel_group, const Kernel* partner) {
  const Op& first = op_of(kernel_group.front());
  const Op& op = op_of(partner);
  if (is_paged(first) && pools_of(first) != pools_of(op)) return false;
  for (const std::string& pool : pools_of(op)) {
    const auto serves_it = [&](const Kernel* kernel) { return contains(pools_of(op_of(kernel)), pool); };
    if (!serves_it(kernel_group.front()) || std::any_of(kernel_group.begin() + 1, kernel_group.end(), serves_it))
      return false;
  }
  for (const AxisSpec& axis : op.axes) {
    if (!axis.is_free()) continue;
    const std::optional<Axis> same = first.find_axis(axis.name);
    if (!same || (!first[*same].is_free() && partner->serves.contains(axis.name))) return false;
  }
  kernel_group.push_back(partner);
  try {
    jointly_served(kernel_group);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

void check_agreement(const Member& first, const StateUse& first_use, const Member& second, const StateUse& second_use) {
  if (decodes(*first.settings.op) == decodes(*second.settings.op))
    throw InputError(
        fmt::format("{} and {} would both write one state in the same steps", first.kernel, second.kernel));
  const auto slot_of = [&](const Member& member, const StateUse& use) {
    const Plan plan = plan_case(member.settings);
    const auto state =
        std::ranges::find(plan.operands, use.written.id, [](const OperandPlan& o) { return o.operand.id; });
    std::string shape = to_string(Shape(state->shape.begin() + 1, state->shape.end()));
    if (!first_use.in_place() || !second_use.in_place()) return shape;
    return fmt::format("{} of {}, with null_slot {}", shape, name(state->format), member.settings.integer("null_slot"));
  };
  if (slot_of(first, first_use) != slot_of(second, second_use)) {
    throw InputError(fmt::format("the kernels disagree on their state {}: it is {} for {}, but {} for {}",
                                 first_use.pool, slot_of(first, first_use), first.kernel, slot_of(second, second_use),
                                 second.kernel));
  }
}

std::string pages_of(const Member& member) {
  const Op& op = *member.settings.op;
  std::vector<std::string> pages;
  for (const OperandPlan& operand : plan_case(member.settings).operands) {
    if (std::ranges::count(paged_caches(op), operand.operand.id, &Operand::id) == 0) continue;
    pages.push_back(fmt::format("{} {} of {}", op[operand.operand].name,
                                to_string(Shape(operand.shape.begin() + 1, operand.shape.end())),
                                name(operand.format)));
  }
  return join(pages, " and ");
}

void check_pages(const std::vector<Member>& members) {
  const auto has_pages = [](const Member& member) { return is_paged(*member.settings.op); };
  if (members.size() < 2 || std::ranges::none_of(members, has_pages)) return;
  if (members.size() > 2 || !std::ranges::all_of(members, has_pages) ||
      reads_pages(*members[0].settings.op) == reads_pages(*members[1].settings.op))
    throw InputError("a schedule over a paged cache has one kernel that reads it, one that writes it, and no other");
  if (pages_of(members[0]) != pages_of(members[1])) {
    throw InputError(fmt::format("the kernels disagree on their pages: they are {} for {}, but {} for {}",
                                 pages_of(members[0]), members[0].kernel, pages_of(members[1]), members[1].kernel));
  }
}

}  // namespace

std::vector<KernelGroup> kernel_groups(const std::vector<Kernel>& kernels) {
  std::vector<KernelGroup> formed;
  KernelGroup leaders;
  KernelGroup partners;
  for (const Kernel& kernel : kernels) {
    if (carries_state(op_of(&kernel))) (leads(op_of(&kernel)) ? leaders : partners).push_back(&kernel);
  }
  std::set<const Kernel*> placed;
  const auto form = [&](KernelGroup kernel_group) {
    for (const bool is_placed : {false, true}) {
      for (const Kernel* partner : partners) {
        if (placed.contains(partner) == is_placed && can_join(kernel_group, partner)) kernel_group.push_back(partner);
      }
    }
    placed.insert(kernel_group.begin(), kernel_group.end());
    formed.push_back(kernel_group);
  };
  for (const Kernel* leader : leaders) form({leader});
  for (const Kernel* partner : partners) {
    if (placed.contains(partner)) continue;
    const auto leader = std::ranges::find_if(leaders, [&](const Kernel* first) { return can_join({first}, partner); });
    if (leader != leaders.end()) {
      form({*leader, partner});
    } else {
      formed.push_back({partner});
    }
  }
  return formed;
}

KernelGroup scenario::checked_group(const Schedule& schedule, const std::vector<Kernel>& kernels) {
  KernelGroup kernel_group;
  std::multimap<std::string, std::pair<const Member*, StateUse>> users;
  for (const Member& member : schedule.members) {
    const auto kernel = std::ranges::find(kernels, member.kernel, &Kernel::name);
    if (kernel == kernels.end())
      throw InputError(fmt::format("there is no kernel '{}'; if it is a plug-in's, add --plugin", member.kernel));
    if (kernel->op != member.settings.op->name)
      throw InputError(
          fmt::format("{} is a kernel of {}, not of {}", kernel->name, kernel->op, member.settings.op->name));
    kernel_group.push_back(&*kernel);
    for (const StateUse& use : state_uses(*member.settings.op)) {
      for (auto [other, end] = users.equal_range(use.pool); other != end; ++other)
        check_agreement(*other->second.first, other->second.second, member, use);
      users.insert({use.pool, {&member, use}});
    }
  }
  check_pages(schedule.members);
  Ledger ledger;
  for (const Step& step : schedule.steps) ledger.advance(step);
  return kernel_group;
}

}  // namespace radiance
