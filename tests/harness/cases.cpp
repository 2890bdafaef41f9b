// Case lines, the generator and the shrinker.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <set>

#include "kernels.hpp"
#include "radiance/core/error.hpp"
#include "radiance/fixtures/coverage.hpp"
#include "radiance/fixtures/plan.hpp"
#include "radiance/fixtures/rapidcheck.hpp"

namespace radiance::test {
namespace {

Case any_case() { return *cases_of(**rc::gen::elementOf(all_ops()), {.budget = 1 << 14}); }

std::vector<Case> default_series(const std::string& op, std::uint64_t seed) {
  std::vector<Case> series;
  for (Index index = 0; index < RunOptions().cases; ++index) series.push_back(generate_case(find_op(op), seed, index));
  return series;
}

TEST(Cases, EveryDefaultSeriesReachesLongSequencesAndLargeBatches) {
  for (const Op* op : all_ops()) {
    for (std::uint64_t seed = 0; op->batch && seed < 10; ++seed) {
      Index longest = 0;
      Index most = 0;
      for (const Case& drawn : default_series(op->name, seed)) {
        const std::vector<SequencePlan> sequences = parse_lengths(drawn.settings.at("lengths"));
        longest = std::max(longest, std::ranges::max(sequences, {}, &SequencePlan::length).length);
        most = std::max(most, std::ssize(sequences));
      }
      EXPECT_GT(longest, op->find_operand(Role::num_accepted) ? 16 : 4096) << op->name << " " << seed;
      EXPECT_GT(most, op->batch->chunk > 0 ? 256 : 1024) << op->name << " " << seed;
    }
  }
}

TEST(Cases, ACrowdIsWrittenShortAndShrinksToItsLimit) {
  const Case crowd = case_of("causal_conv1d_prefill lengths=2fx400,0,1px300,1,1,1,1,1,1,1,1,2x340");
  EXPECT_EQ(crowd.settings.at("lengths"), "2fx400,0,1px300,1x8,2x340");
  const auto has_over_64 = [](const Case& drawn) { return parse_lengths(drawn.settings.at("lengths")).size() > 64; };
  EXPECT_EQ(shrink(crowd, has_over_64, {}, 100).text(), "causal_conv1d_prefill lengths=1x65");
  for (const char* lengths : {"1x0", "1x", "1x1000000,1x1000000"})
    EXPECT_THROW(case_of(std::string("gdn_cumsum lengths=") + lengths), InputError);
}

RC_GTEST_PROP(Cases, ALineGivesItsCaseBack, ()) {
  const Case drawn = any_case();
  RC_ASSERT(case_of(drawn.text()).settings == drawn.settings);
}

RC_GTEST_PROP(Cases, LayoutsDoNotChangeValues, ()) {
  const Case drawn = any_case();
  Case dense = drawn;
  for (auto& [name, value] : dense.settings) value = name.ends_with(".layout") ? "dense" : value;
  const Fixture expected = make_fixture(dense);
  for (const Buffer& buffer : place(make_fixture(drawn)))
    RC_ASSERT(same_bits(buffer.view, *expected.call.input(buffer.operand)));
}

RC_GTEST_PROP(Cases, ASmallerBatchFitsTheSameBuffers, ()) {
  const Fixture fixture = make_fixture(any_case());
  const Fixture smaller = with_smaller_batch(fixture);
  for (const auto& [name, tensor] : fixture.call.capture().inputs)
    RC_ASSERT(smaller.call.capture().inputs.at(name).shape == tensor.shape);
  RC_ASSERT(smaller.call.capture().strides == fixture.call.capture().strides);
  RC_ASSERT(smaller.call.capture().params == fixture.call.capture().params);
}

RC_GTEST_PROP(Cases, SimplerCasesAreValidAndDiffer, ()) {
  const Case drawn = any_case();
  for (const Case& simpler : simpler_cases(drawn))
    RC_ASSERT(is_consistent(simpler) && simpler.settings != drawn.settings);
}

RC_GTEST_PROP(Cases, ShrinkingFindsTheBoundary, ()) {
  const Case drawn = *cases_of(find_op("skinny_gemm"));
  const Index least = *rc::gen::inRange<Index>(1, drawn.integer("k") + 1);
  RC_ASSERT(shrink(drawn, [&](const Case& candidate) { return candidate.integer("k") >= least; }).text() ==
            simplest_case(*drawn.op).with("k", std::to_string(least)).text());
}

RC_GTEST_PROP(Cases, DrawingAndShrinkingKeepToTheNarrowing, ()) {
  const GenerateOptions options{{{"dtype", {"f16"}}, {"layout", {"dense"}}, {"channels", {"64", "128"}}}};
  const Case drawn = *cases_of(find_op("causal_conv1d_prefill"), options);
  for (const Case& kept : {drawn, shrink(drawn, [](const Case&) { return true; }, options.narrowing)}) {
    RC_ASSERT(kept.settings.at("dtype") == "f16" && kept.settings.at("x.layout") == "dense");
    RC_ASSERT(kept.integer("channels") % 64 == 0);
  }
}

TEST(Cases, GemmCasesReachBothSidesOfEachEdgeAndLongSums) {
  std::set<Index> rows;
  Index longest = 0;
  for (const Case& drawn : default_series("skinny_gemm", 0)) {
    rows.insert(drawn.integer("m"));
    longest = std::max(longest, drawn.integer("k"));
  }
  for (const Index edge : {5, 6, 16, 17}) EXPECT_TRUE(rows.contains(edge)) << edge;
  EXPECT_GE(longest, 20000);
}

TEST(Cases, ADefaultSeriesHasEveryFeature) {
  for (const char* op : {"causal_conv1d_prefill", "causal_conv1d_update", "skinny_gemm"}) {
    std::map<std::string, bool> seen;
    for (const Case& drawn : default_series(op, 0)) {
      for (const auto& [feature, has] : features_of(drawn)) seen[feature] |= has;
    }
    for (const auto& [feature, has] : seen) EXPECT_TRUE(has) << op << ": " << feature;
  }
}

TEST(Cases, EverySeedTakesEachRowOperandPastTwoToThe32) {
  for (std::uint64_t seed = 0; seed < 5; ++seed) {
    std::set<std::string> far;
    for (const Case& drawn : default_series("skinny_gemm", seed)) {
      for (const OperandPlan& operand : plan_case(drawn).operands) {
        if (spanned_elements(operand.shape, operand.layout.strides(operand.shape)) > 0x1p32)
          far.insert((*drawn.op)[operand.operand].name);
      }
    }
    EXPECT_EQ(far, (std::set<std::string>{"out", "weight", "x"})) << seed;
  }
}

TEST(Cases, ABadLineNamesItsFault) {
  const std::vector<std::pair<const char*, const char*>> lines{
      {" ", "empty"},
      {"skinny_gemm m", "NAME=VALUE"},
      {"skinny_gemm q=1", "no setting 'q'"},
      {"skinny_gemm m=0", "m must be from 1"},
      {"skinny_gemm m=two", "whole number"},
      {"skinny_gemm m=2 m=3", "twice"},
      {"skinny_gemm dtype=i32", "one of bf16, f16"},
      {"skinny_gemm repeats=0", "repeats must be from 1"},
      {"skinny_gemm launch=later", "eager, alternate, graph"},
      {"skinny_gemm x.layout=pitch", "a layout is made of"},
      {"skinny_gemm x.layout=pitch:-1", "out of range"},
      {"skinny_gemm n=1000000 k=1000000", "GiB"},
      {"causal_conv1d_prefill lengths=3x", "5, 5p, 5f, 5a2 or 5x100"},
      {"causal_conv1d_update lengths=3", "cu_seqlens"}};
  for (const auto& [line, cause] : lines) {
    try {
      case_of(line);
      ADD_FAILURE() << line;
    } catch (const InputError& error) {
      EXPECT_TRUE(mentions(error.what(), cause));
    }
  }
}

}  // namespace
}  // namespace radiance::test
