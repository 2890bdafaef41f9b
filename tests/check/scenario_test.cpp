#include "radiance/check/scenario.hpp"

#include <algorithm>
#include <fstream>
#include <set>

#include "radiance/core/error.hpp"
#include "radiance/core/shared_memory.hpp"
#include "radiance/device/backend.hpp"
#include "support.hpp"

namespace radiance::test {
namespace {

class Scenario : public ::testing::Test {
 protected:
  Kernel built_in(std::string_view op) const { return *std::ranges::find(backend.kernels, op, &Kernel::op); }

  // The op's built-in kernel, given other arguments than the server's.
  Kernel tampered(std::string_view op, const std::function<void(Launch&)>& tamper) const {
    Kernel kernel = built_in(op);
    kernel.name = "tampered";
    kernel.launch = [launch = kernel.launch, tamper](Launch call) {
      tamper(call);
      launch(call);
    };
    return kernel;
  }

  // The steps that the first failure shrinks to, with every request called r.
  std::string shortest_failure(const std::vector<Kernel>& kernels) const {
    const Report report = run_scenarios(kernels, *backend.device, options);
    if (report.exit_code() != 1) return to_text(report);
    Schedule shrunk = parse_schedule(report.results.back().shrunk.value().line);
    EXPECT_TRUE(run_schedule(shrunk, kernels, *backend.device, {{.shrink = false}}).verdict.is_wrong());
    shrunk.members.clear();
    for (Step& step : shrunk.steps) {
      for (Entry& entry : step.entries) entry.request = entry.request.empty() ? "" : "r";
    }
    return shrunk.text();
  }

  Backend backend = open_backend("emulator");
  ScenarioOptions options{{.cases = 30, .generate = {.budget = 1 << 11}, .failure_limit = 1}};
};

TEST_F(Scenario, RightKernelsPass) {
  options.run.cases = 3;
  options.most_steps = 10;
  const Report report = run_scenarios(backend.kernels, *backend.device, options);
  EXPECT_TRUE(report.ok()) << to_text(report);
  std::set<std::string> passed;
  for (const Result& result : report.results) {
    if (result.verdict.status != Status::pass) continue;
    for (const Member& member : parse_schedule(result.subject).members) passed.insert(member.settings.op->name);
  }
  for (const char* op : {"causal_conv1d_prefill", "causal_conv1d_update", "gdn_decode", "gdn_prefill", "gdn_conv_prep",
                         "gdn_fused_update", "kv_cache_write", "paged_attention"})
    EXPECT_TRUE(passed.contains(op)) << op;
}

TEST_F(Scenario, SchedulesHaveEveryKindOfStepAndSurviveAsText) {
  const std::vector<Kernel> kernels{built_in("gdn_prefill"), built_in("gdn_decode")};
  const std::vector<KernelGroup> formed = kernel_groups(kernels);
  ASSERT_EQ(formed, (std::vector<KernelGroup>{{&kernels[1], kernels.data()}}));
  std::string all;
  for (Index index = 0; index < 20; ++index) {
    const Schedule schedule = generate_schedule(formed.front(), index, options);
    EXPECT_EQ(parse_schedule(schedule.text("\n")).text(), schedule.text());
    EXPECT_EQ(generate_schedule(formed.front(), index, options).text(), schedule.text());
    all += schedule.text();
  }
  for (const char* part : {"prefill a=", "decode ", "=4/2", "free ", " pad", "pad=0", "extra_rows="})
    EXPECT_TRUE(mentions(all, part));
}

TEST_F(Scenario, KeepsToWhatAKernelServes) {
  std::vector<Kernel> kernels{built_in("causal_conv1d_update"), built_in("causal_conv1d_prefill")};
  kernels[0].serves["mode"] = {"plain"};
  kernels[1].serves["taps"] = {"3"};
  for (Index index = 0; index < 10; ++index) {
    const Schedule schedule = generate_schedule(kernel_groups(kernels).front(), index, options);
    EXPECT_FALSE(mentions(schedule.text(), "verify"));
    for (const Member& member : schedule.members) EXPECT_EQ(member.settings.integer("taps"), 3);
  }
  kernels[0].serves["taps"] = {"4"};
  EXPECT_EQ(kernel_groups(kernels).size(), 2);
}

TEST_F(Scenario, IgnoredRollbackShrinksToPartialAcceptance) {
  const Kernel kernel = tampered("causal_conv1d_update", [](Launch& call) { call.operands.erase("num_accepted"); });
  EXPECT_TRUE(mentions(shortest_failure({kernel, built_in("causal_conv1d_prefill")}), "prefill r=1; verify r=2/1"));
}

// It is right in every first call of a slot, as in any test of one call.
TEST_F(Scenario, StateHiddenInTheKernelShowsOnReuseOfASlot) {
  const auto seen = std::make_shared<std::set<double>>();
  const Kernel kernel = tampered("causal_conv1d_prefill", [seen](Launch& call) {
    const Tensor flags = call["has_initial_state"].clone();
    for (Index n = 0; n < flags.size(); ++n) {
      if (!seen->insert(call["slot"].value({n})).second) flags.set({n}, 1);
    }
    call.operands["has_initial_state"] = flags;
  });
  EXPECT_EQ(shortest_failure({kernel}), "prefill r=1; free r; prefill r=1");
}

TEST_F(Scenario, SlotsBakedIntoAGraphShowOnItsReplay) {
  const Kernel kernel = tampered("causal_conv1d_update", [](Launch& call) {
    static std::vector<Tensor> copies;
    call.operands["slot"] = copies.emplace_back(call["slot"].clone());
  });
  const Report report = run_scenarios({kernel}, *backend.device, options);
  EXPECT_EQ(report.exit_code(), 1);
  EXPECT_TRUE(mentions(to_text(report), "replay of an earlier step's graph"));
}

TEST_F(Scenario, CrashCostsOneScheduleAndIsShrunk) {
  const Kernel kernel = tampered("causal_conv1d_update", [calls = std::make_shared<int>()](Launch&) {
    if (++*calls == 2) std::abort();
  });
  options.run.generate.narrowing = {{"launch", {"eager"}}};
  EXPECT_EQ(shortest_failure({kernel}), "prefill r=1; decode r; decode r");
}

TEST_F(Scenario, PadThatWritesTheNullSlotIsCaught) {
  options.run.generate.narrowing = {{"null_slot", {"0"}}, {"pad_rows", {"free"}}};
  const Kernel kernel = tampered("causal_conv1d_update", [](Launch& call) { call.params["null_slot"] = "-1"; });
  EXPECT_TRUE(mentions(shortest_failure({kernel}), "pad"));
}

TEST_F(Scenario, ChunkedPrefillCarriesTheState) {
  const Kernel kernel = tampered("gdn_prefill", [](Launch& call) { call.operands.erase("initial_state"); });
  EXPECT_EQ(shortest_failure({kernel}), "prefill r=1; prefill r=1");
}

TEST_F(Scenario, KernelThatAlwaysDeclinesShowsNothing) {
  const Kernel kernel = tampered("causal_conv1d_update", [](Launch&) { throw Decline("never"); });
  options.run.cases = 2;
  const Report report = run_scenarios({kernel, built_in("causal_conv1d_prefill")}, *backend.device, options);
  EXPECT_EQ(report.exit_code(), 3) << to_text(report);
}

TEST_F(Scenario, KeepsToConstraintsOnTheModelButNotOnTheBatch) {
  std::vector<Kernel> kernels{built_in("gdn_decode"), built_in("gdn_prefill")};
  kernels[0].serves["where"] = {"tokens>100"};
  kernels[1].serves["where"] = {"key_size==value_size"};
  for (Index index = 0; index < 10; ++index) {
    for (const Member& member : generate_schedule(kernel_groups(kernels).front(), index, options).members)
      EXPECT_EQ(member.settings.integer("key_size"), member.settings.integer("value_size"));
  }
}

// It serves one model in a process, as a server does.
TEST_F(Scenario, WhatAKernelKeepsFromAnotherScheduleIsNoFailure) {
  const Kernel kernel = tampered("causal_conv1d_prefill", [](Launch& call) {
    static const Shape first = call["weight"].shape;
    if (call["weight"].shape != first) throw DeviceError("another model");
  });
  options.run.cases = 6;
  options.run.isolation.workers = 1;
  const Report report = run_scenarios({kernel}, *backend.device, options);
  EXPECT_EQ(report.count(Status::pass), 6) << to_text(report);
}

TEST_F(Scenario, FailureThatDoesNotComeAgainStands) {
  const auto calls = shared_with_children<Index>();
  const Kernel kernel = tampered("causal_conv1d_prefill", [calls](Launch&) {
    if (++*calls == 25) throw DeviceError("a race");
  });
  options.run.isolation.workers = 1;
  options.run.shrink = false;
  const Report report = run_scenarios({kernel}, *backend.device, options);
  EXPECT_EQ(report.exit_code(), 1);
  EXPECT_TRUE(mentions(to_text(report), "points to a race"));
}

const std::string page_lines =
    "kernel paged_attention paged_attention page_size=2 head_size=8\n"
    "kernel tampered kv_cache_write page_size=2 head_size=8 skips=yes\n";

TEST_F(Scenario, RejectedDraftsAndFreedRequestsGiveTheirRowsBack) {
  std::vector<std::vector<double>> slots;
  const Kernel writer = tampered("kv_cache_write", [&](Launch& call) { slots.push_back(call["slot"].values()); });
  options.run.isolation.workers = 0;
  const Schedule schedule = parse_schedule(page_lines + "prefill a=2; verify a=3/1; decode a pad; free a; prefill b=4");
  const Result result = run_schedule(schedule, {built_in("paged_attention"), writer}, *backend.device, options);
  EXPECT_EQ(result.verdict.status, Status::pass) << to_text(result);
  ASSERT_EQ(slots.size(), 4);
  EXPECT_EQ(slots[2], (std::vector<double>{slots[1][1], -1}));
  EXPECT_EQ(slots[3], (std::vector<double>{slots[0][0], slots[0][1], slots[1][0], slots[1][1]}));
}

TEST_F(Scenario, AttentionReadsWhatTheWriterLeft) {
  Tensor written;
  Kernel writer = built_in("kv_cache_write");
  writer.name = "tampered";
  writer.launch = [&, launch = writer.launch](const Launch& call) {
    written = call["v"].select(0, 0).clone();
    launch(call);
  };
  Index reads = 0;
  Kernel reader = tampered("paged_attention", [&](Launch& call) {
    const auto last = static_cast<Index>(call["kv_lengths"].value({0})) - 1;
    const auto block = static_cast<Index>(call["block_table"].value({0, last / 2}));
    EXPECT_EQ(last, reads++);
    EXPECT_TRUE(same_bits(call["v_cache"].select(0, block).select(0, last % 2), written));
  });
  reader.name = "paged_attention";
  options.run.isolation.workers = 0;
  run_schedule(parse_schedule(page_lines + "prefill a=1; decode a; decode a"), {reader, writer}, *backend.device,
               options);
  EXPECT_EQ(reads, 3);
}

TEST_F(Scenario, BlockTableBakedIntoAGraphShowsOnItsReplay) {
  const Kernel kernel = tampered("paged_attention", [](Launch& call) {
    static std::vector<Tensor> copies;
    call.operands["block_table"] = copies.emplace_back(call["block_table"].clone());
  });
  const Schedule schedule = parse_schedule(
      "kernel tampered paged_attention page_size=2 head_size=8 launch=graph; prefill a=1; decode a; decode a");
  options.run.shrink = false;
  const std::string text = to_text(run_schedule(schedule, {kernel}, *backend.device, options));
  EXPECT_TRUE(mentions(text, "replay of an earlier step's graph"));
  EXPECT_TRUE(mentions(text, "2 cached tokens of a"));
}

const std::string conv_line = "kernel causal_conv1d_update causal_conv1d_update channels=3\n";

Outcome run_file(const std::string& text) {
  const TemporaryFolder folder;
  std::ofstream(folder / "schedule.txt") << text;
  return radiance_diff({"scenario", "--backend", "emulator", folder / "schedule.txt"});
}

TEST(ScheduleFile, MayBeSavedAsEditorsDo) {
  const std::string clean = parse_schedule(conv_line + "prefill a=5 b=2\nverify a=3/2 pad=0\nfree b").text();
  EXPECT_EQ(
      parse_schedule("\xEF\xBB\xBF# a; b\r\n" + conv_line + "\r\n  Prefill\ta=5  b=2 # two\rverify a=3/2 PAD=0;free b;")
          .text(),
      clean);
}

TEST(ScheduleFile, MistakeIsNamed) {
  const Settings causes{
      {"prefill a", "line 2: 'a' lacks its tokens"},
      {"prefil a=1", "not 'prefil'"},
      {"decode a", "request a is not live"},
      {"prefill a=1 a=2", "names a twice"},
      {"prefill a=9999999999", "must be from 1 to"},
      {"prefill a=1\r\nverify a=2/3", "line 3: the accepted tokens of a must be from 1 to 2"},
      {"prefill a=1\nverify a=2/2\nprefill a=1", "decode it first"},
      {"prefill pad", "names no request"},
      {"", "no step"},
      {std::string("p\0r\0", 4), "UTF-8"},
      {"kernel absent gdn_decode\nprefill a=1", "no kernel 'absent'"},
      {"kernel l2norm l2norm", "carries no state"},
      {"kernel kv_cache_write kv_cache_write tokens=2", "come from the steps"},
      {"kernel paged_attention paged_attention\nprefill a=1", "one kernel that reads it"},
      {conv_line + "prefill a=1", "would both write"},
      {"kernel causal_conv1d_prefill causal_conv1d_prefill channels=4\nprefill a=1", "disagree on their state"}};
  for (const auto& [steps, cause] : causes) {
    const Outcome outcome = run_file(conv_line + steps);
    EXPECT_EQ(outcome.exit_code, 2) << steps;
    EXPECT_TRUE(mentions(outcome.text(), "schedule.txt"));
    EXPECT_TRUE(mentions(outcome.text(), cause));
  }
}

TEST(ScheduleFile, KernelsMustAgreeOnTheirPages) {
  const Outcome outcome =
      run_file("kernel paged_attention paged_attention page_size=4\nkernel kv_cache_write kv_cache_write\nprefill a=1");
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_TRUE(mentions(outcome.text(), "disagree on their pages"));
}

TEST(ScheduleFile, ExamplesRun) {
  for (const auto& entry : std::filesystem::directory_iterator(source_dir() / "examples/schedules")) {
    const Outcome outcome = run_file(read_file(entry));
    EXPECT_EQ(outcome.exit_code, 0) << outcome.text();
  }
}

TEST(ScheduleFile, SavedFailureReruns) {
  const TemporaryFolder folder;
  const std::string saved = folder / "saved.txt";
  EXPECT_EQ(radiance_diff({"scenario", "--backend", "emulator", "--kernel", "causal_conv1d_update", "--cases", "1",
                           "--set", "channels=40", "--set", "dtype=bf16", "--set", "values=ordinary", "--recipe",
                           "truncate", "--save", saved})
                .exit_code,
            1);
  EXPECT_EQ(radiance_diff({"scenario", "--backend", "emulator", saved, "--recipe", "truncate"}).exit_code, 1);
  EXPECT_EQ(radiance_diff({"scenario", "--backend", "emulator", saved}).exit_code, 0);
  EXPECT_TRUE(mentions(radiance_diff({"scenario", saved, "--save", saved}).errors, "would overwrite"));
}

}  // namespace
}  // namespace radiance::test
