// One input that is not finite spreads differently in each kind of prefill kernel, and fails none of them.
#include <cmath>

#include "kernels.hpp"
#include "radiance/check/execute.hpp"
#include "radiance/reference/catalog.hpp"
#include "radiance/selftest/subject.hpp"

namespace radiance::selftest {
namespace {

TEST(BadInput, FailsNoRightPrefill) {
  const std::string line = "gdn_prefill key_size=16 value_size=16 ratio=2 lengths=150,20 initial_state=yes";
  Random random(0);
  for (const Subject& subject : emulator_subjects()) {
    if (subject.is_fault() || subject.kernel.op != "gdn_prefill") continue;
    for (const char* name : {"q", "k", "v", "g", "beta", "initial_state"}) {
      for (const double bad : {double{NAN}, HUGE_VAL, -HUGE_VAL}) {
        const Fixture fixture = make_fixture(parse_case(find_op("gdn_prefill"), line));
        const Tensor& input = fixture.call.capture().inputs.at(name);
        Shape index;
        for (const Index extent : input.shape) index.push_back(random.between(0, extent - 1));
        input.set(index, bad);
        const Call call = execute(fixture, subject.kernel, *test::emulated().device).call;
        const Verdict verdict = judge(call, {.recipe = subject.kernel.recipe});
        SCOPED_TRACE(subject.kernel.name + ": " + name + to_string(index) + " is " + std::to_string(bad));
        EXPECT_FALSE(verdict.is_wrong()) << verdict.findings[0].summary;
        EXPECT_GT(verdict.outputs.at(0).unbounded, 0);
      }
    }
  }
}

}  // namespace
}  // namespace radiance::selftest
