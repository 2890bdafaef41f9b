#include "swiglu.hpp"

#include <radiance/fixtures/rapidcheck.hpp>
#include <radiance/gtest.hpp>

// It needs GoogleTest and RapidCheck to come first.
#include <rapidcheck/gtest.h>

namespace {

using namespace radiance;

const Op& swiglu() {
  static const Op& op = add_op(swiglu_op());
  return op;
}

Kernel my_kernel() {
  const auto launch = [](const Launch& call) {
    for (Index row = 0; row < call["out"].shape[0]; ++row) {
      const auto start = [&](const char* name) { return reinterpret_cast<float*>(call[name].select(0, row).data); };
      swiglu_row(start("gate"), start("up"), start("out"), call["out"].shape[1]);
    }
  };
  return {.name = "my_swiglu", .op = swiglu().name, .launch = launch, .serves = {{"dtype", {"f32"}}}};
}

TEST(Swiglu, IsCorrect) {
  RADIANCE_OPEN_OR_SKIP(backend, open_backend("emulator"));
  EXPECT_TRUE(gtest::is_correct(my_kernel(), *backend.device));
  EXPECT_TRUE(gtest::passes_case(my_kernel(), *backend.device, "swiglu rows=3 channels=65 dtype=f32"));
}

RC_GTEST_PROP(Swiglu, NeverFails, ()) {
  const Case drawn = *cases_of(swiglu(), {.narrowing = my_kernel().serves});
  RC_ASSERT(!try_kernel(make_fixture(drawn), my_kernel(), *open_backend("emulator").device).is_wrong());
}

}  // namespace
