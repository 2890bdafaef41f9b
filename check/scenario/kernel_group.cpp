// Which kernels can serve the same states.
#include "kernel_group.hpp"

#include <fmt/core.h>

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

// Whether the prefill kernel can fill states of the line-up that nothing fills yet, at any sizes of the first kernel.
bool can_join(KernelGroup kernel_group, const Kernel* partner) {
  const Op& first = op_of(kernel_group.front());
  const Op& op = op_of(partner);
  const auto serves_pool = [](const Kernel* kernel, const StateUse& use) {
    return std::ranges::count(state_uses(op_of(kernel)), use.pool, &StateUse::pool) > 0;
  };
  for (const StateUse& use : state_uses(op)) {
    if (!serves_pool(kernel_group.front(), use) ||
        std::any_of(kernel_group.begin() + 1, kernel_group.end(),
                    [&](const Kernel* other) { return serves_pool(other, use); }))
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

}  // namespace

std::vector<KernelGroup> kernel_groups(const std::vector<Kernel>& kernels) {
  std::vector<KernelGroup> formed;
  KernelGroup decoders;
  KernelGroup prefillers;
  for (const Kernel& kernel : kernels) {
    if (!state_uses(op_of(&kernel)).empty()) (decodes(op_of(&kernel)) ? decoders : prefillers).push_back(&kernel);
  }
  std::set<const Kernel*> placed;
  const auto form = [&](KernelGroup kernel_group) {
    for (const bool is_placed : {false, true}) {
      for (const Kernel* partner : prefillers) {
        if (placed.contains(partner) == is_placed && can_join(kernel_group, partner)) kernel_group.push_back(partner);
      }
    }
    placed.insert(kernel_group.begin(), kernel_group.end());
    formed.push_back(kernel_group);
  };
  for (const Kernel* decoder : decoders) form({decoder});
  for (const Kernel* partner : prefillers) {
    if (placed.contains(partner)) continue;
    const auto decoder =
        std::ranges::find_if(decoders, [&](const Kernel* first) { return can_join({first}, partner); });
    if (decoder != decoders.end()) {
      form({*decoder, partner});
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
  Ledger ledger;
  for (const Step& step : schedule.steps) ledger.advance(step);
  return kernel_group;
}

}  // namespace radiance
