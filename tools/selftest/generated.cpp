#include "radiance/selftest/generated.hpp"

#include <algorithm>

#include "radiance/reference/catalog.hpp"

namespace radiance::selftest {
namespace {

constexpr Index pairs_per_op = 4;

// What a launcher gets wrong about one operand.
struct Slip {
  Kind kind;
  const char* name;
  Strides needs;
  std::size_t least_rank;
  void (*make)(Tensor& operand);
};

constexpr std::array slips{
    Slip{Kind::stride, "-pitch-from-the-shape", Strides::pitched, 2,
         [](Tensor& t) {
           if (t.strides.back() == 1) t.strides[0] = dense_strides(t.shape)[0];
         }},
    Slip{Kind::stride, "-inner-stride-ignored", Strides::transposed, 2, [](Tensor& t) { t.strides.back() = 1; }},
    // The stride goes through the 24-bit multiplier that GPUs have for addresses.
    Slip{Kind::offset32, "-pitch-in-24-bits", Strides::pitched, 2, [](Tensor& t) { t.strides[0] %= 1 << 24; }},
    Slip{Kind::align, "-aligned-down", Strides::dense, 1,
         [](Tensor& t) { t.data -= reinterpret_cast<std::uintptr_t>(t.data) % 16; }}};

Subject copy_of(const Kernel& right, Kind kind, const std::string& name, std::function<void(const Launch&)> launch) {
  Subject subject{.kernel = right, .kind = kind, .is_generated = true};
  subject.kernel.name = right.op + "/" + name;
  subject.kernel.launch = std::move(launch);
  return subject;
}

}  // namespace

Subjects generated_faults(const Kernel& right, std::uint64_t seed) {
  const Op& op = find_op(right.op);
  Random random = Random(seed).fork(op.name);
  Subjects faults;
  for (const Slip& slip : slips) {
    std::vector<std::string> operands;
    for (const OperandSpec& spec : op.operands) {
      const auto has_rank = [&](const Form& form) { return form.axes.size() >= slip.least_rank; };
      if (spec.owner == nullptr && !spec.opt_in && spec.strides >= slip.needs &&
          std::ranges::all_of(spec.forms, has_rank))
        operands.push_back(spec.name);
    }
    if (operands.empty()) continue;
    const std::string operand = random.pick(operands);
    faults.push_back(copy_of(right, slip.kind, operand + slip.name, [=, launch = right.launch](Launch given) {
      if (given.find(operand) != nullptr) slip.make(given.operands[operand]);
      launch(given);
    }));
  }
  // The table of paths has a hole, so nothing is launched.
  for (const std::array<Trigger, 2>& pair : trigger_pairs(op, pairs_per_op, seed)) {
    const auto launch = [pair, launch = right.launch](const Launch& given) {
      if (!pair[0].holds(given) || !pair[1].holds(given)) launch(given);
    };
    faults.push_back(copy_of(right, Kind::dispatch, "no-path-if-" + pair[0].name + "-and-" + pair[1].name, launch));
  }
  return faults;
}

}  // namespace radiance::selftest
