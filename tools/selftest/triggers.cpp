#include <fmt/format.h>

#include <algorithm>
#include <bitset>
#include <set>

#include "radiance/fixtures/generate.hpp"
#include "radiance/fixtures/plan.hpp"
#include "radiance/selftest/generated.hpp"

namespace radiance::selftest {
namespace {

using Test = std::function<bool(const Tensor&)>;

Trigger on_operand(const std::string& operand, std::string name, std::string topic, Test test) {
  return {std::move(name), std::move(topic), [operand, test = std::move(test)](const Launch& launch) {
            return launch.find(operand) != nullptr && test(launch[operand]);
          }};
}

void add_sizes(const OperandSpec& spec, std::size_t place, const std::string& axis, std::vector<Trigger>& triggers) {
  const auto add = [&](const char* words, bool (*test)(Index)) {
    triggers.push_back(
        on_operand(spec.name, axis + words, axis, [=](const Tensor& t) { return test(t.shape[place]); }));
  };
  add("-is-1", [](Index size) { return size == 1; });
  add("-is-odd", [](Index size) { return size > 1 && size % 2 == 1; });
  add("-is-5-to-12", [](Index size) { return size >= 5 && size <= 12; });
  add("-is-a-multiple-of-32", [](Index size) { return size > 0 && size % 32 == 0; });
  add("-is-over-100", [](Index size) { return size > 100; });
  add("-is-over-1000", [](Index size) { return size > 1000; });
}

void add_layouts(const OperandSpec& spec, std::vector<Trigger>& triggers) {
  const auto add = [&](const char* words, Test test) {
    triggers.push_back(on_operand(spec.name, spec.name + words, spec.name + ".layout", std::move(test)));
  };
  const auto is_aligned = [](const Tensor& t) { return reinterpret_cast<std::uintptr_t>(t.data) % 16 == 0; };
  add("-is-dense-and-aligned", [=](const Tensor& t) { return t.is_dense() && is_aligned(t); });
  add("-is-unaligned", std::not_fn(is_aligned));
  add("-has-a-pitch", [](const Tensor& t) { return t.rank() > 1 && !t.is_dense() && t.strides.back() == 1; });
  add("-has-an-inner-stride",
      [](const Tensor& t) { return t.rank() > 0 && t.shape.back() > 1 && t.strides.back() > 1; });
}

std::vector<Trigger> triggers_of(const Op& op) {
  std::vector<Trigger> triggers;
  std::set<std::string> topics;
  for (const OperandSpec& spec : op.operands) {
    if (spec.optional) {
      for (const bool is_given : {false, true}) {
        triggers.push_back({spec.name + (is_given ? "-is-given" : "-is-absent"), spec.name,
                            [=, name = spec.name](const Launch& l) { return is_given == (l.find(name) != nullptr); }});
      }
    }
    if (spec.owner != nullptr) continue;
    add_layouts(spec, triggers);
    for (std::size_t place = 0; spec.forms.size() == 1 && place < spec.forms[0].axes.size(); ++place) {
      const std::string& axis = op[spec.forms[0].axes[place]].name;
      if (topics.insert(axis).second) add_sizes(spec, place, axis, triggers);
    }
    if (!topics.insert(spec.format).second) continue;
    for (const Format format : op.formats_of(spec)) {
      triggers.push_back(on_operand(spec.name, fmt::format("{}-is-{}", spec.name, name(format)), spec.format,
                                    [=](const Tensor& t) { return t.format == format; }));
    }
  }
  for (const ParamSpec& param : op.params) {
    for (const std::string& value : std::set(param.values.begin(), param.values.end())) {
      if (value == "auto") continue;
      triggers.push_back({fmt::format("{}-is-{}", param.name, value), param.name,
                          [=, name = param.name](const Launch& l) { return l.word(name) == value; }});
    }
  }
  return triggers;
}

}  // namespace

Launch outline_of(const Case& generated) {
  const Plan plan = plan_case(generated);
  Launch launch{.params = plan.sizes.params};
  for (const OperandPlan& operand : plan.operands) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): only its alignment is ever looked at.
    auto* const address = reinterpret_cast<std::byte*>(operand.layout.offset * info(operand.format).bytes);
    launch.operands[(*generated.op)[operand.operand].name] = {operand.format, operand.shape,
                                                              operand.layout.strides(operand.shape), address};
  }
  return launch;
}

// The witnesses are never run, so they can be far larger than the cases of any run.
std::vector<std::array<Trigger, 2>> trigger_pairs(const Op& op, Index count, std::uint64_t seed) {
  constexpr std::size_t witnesses = 256;
  const std::vector<Trigger> triggers = triggers_of(op);
  std::vector<std::bitset<witnesses>> seen(triggers.size());
  Random random = Random(seed).fork("triggers").fork(op.name);
  for (std::size_t number = 0; number < witnesses; ++number) {
    const Launch launch = outline_of(generate_case(op, random.bits(), 0, {.budget = 1 << 26, .reaches_far = false}));
    for (std::size_t i = 0; i < triggers.size(); ++i) seen[i][number] = triggers[i].holds(launch);
  }
  std::vector<std::array<std::size_t, 2>> possible;
  for (std::size_t i = 0; i < triggers.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      // A trigger that follows from the other adds no condition.
      const std::bitset<witnesses> both = seen[i] & seen[j];
      if (triggers[i].topic != triggers[j].topic && both.any() && both != seen[i] && both != seen[j])
        possible.push_back({j, i});
    }
  }
  random.shuffle(possible);
  possible.resize(std::min<std::size_t>(possible.size(), count));
  std::vector<std::array<Trigger, 2>> pairs;
  pairs.reserve(possible.size());
  for (const auto& [first, second] : possible) pairs.push_back({triggers[first], triggers[second]});
  return pairs;
}

}  // namespace radiance::selftest
