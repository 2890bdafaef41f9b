#include <omp.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "calls.hpp"
#include "radiance/golden/files.hpp"

namespace radiance::test {
namespace {

// Ten steps of ten layers, listed backwards, with faults at step 9 of layer 2 and from step 2 on in layer 7.
Shelf long_folder() {
  Shelf shelf;
  for (Index index = 99; index >= 0; --index) {
    Capture& call = shelf.add(std::to_string(index), conv_call(index / 10, index % 10));
    if (index == 92 || (index % 10 == 7 && index > 20)) spoil(call);
  }
  return shelf;
}

TEST(Check, LeadsWithTheEarliestFailureWhateverTheFileOrder) {
  const Shelf shelf = long_folder();
  const Report report = check_captures(shelf.files, shelf.recordings(false));
  const std::string text = to_text(report);
  EXPECT_TRUE(
      text.starts_with("First bad call: step 2, layer 7, rank 0, causal_conv1d_update\n"
                       "  where: out at request 3, token 0 (row 3), channel 17\n"
                       "  cause: this kernel broke it"))
      << text;
  EXPECT_TRUE(mentions(text, "bad cells"));
  EXPECT_TRUE(text.ends_with("91 passed, 9 failed\n"));
  EXPECT_LT(std::ranges::count(text, '\n'), 40);
  EXPECT_EQ(report.results.size(), 9U) << "passes are only counted";
}

TEST(Check, GivesOneReportForEveryThreadCount) {
  const Shelf shelf = long_folder();
  const auto page_with = [&](int threads) {
    omp_set_num_threads(threads);
    const Report report = check_captures(shelf.files, shelf.recordings(), {.detail = true});
    return to_json(report) + to_html(report);
  };
  const std::string page = page_with(1);
  EXPECT_EQ(page, page_with(5));
  for (const char* chart :
       {"Least margin by layer and step", "Largest error, in ULPs", "ULP histogram", "closest passes"})
    EXPECT_TRUE(mentions(page, chart));
}

TEST(Check, AnEarlyCallOfALaterRankComesFirst) {
  Shelf shelf;
  for (const auto& [rank, layer] : {std::pair{0, 6}, {1, 2}}) {
    Capture& call = shelf.add(std::to_string(rank), conv_call(0, layer));
    call.meta["rank"] = std::to_string(rank);
    call.meta["layer"] = "model.layers." + call.meta["layer"] + ".linear_attn";
    spoil(call);
  }
  const Report report = check_captures(shelf.files, shelf.recordings());
  EXPECT_EQ(first_bad_call(report)->subject, "1");
}

TEST(Check, ANanInALiveRowIsBadInputAndInAPadRowIsNot) {
  for (const Index row : {1, 2}) {
    Shelf shelf;
    shelf.add("clean", conv_call(0, 0));
    Capture& call = shelf.add("nan", conv_call(0, 1));
    const Tensor& x = call.inputs.at("x");
    x.set({row, 5}, NAN);
    call.outputs.at("out").set({row, 5}, NAN);
    if (row == 1) {
      const auto slot = static_cast<Index>(call.inputs.at("slot").value({row}));
      copy_elements(x.select(0, row), call.outputs.at("conv_state").select(0, slot).select(1, 2));
    }
    const Report report = check_captures(shelf.files, shelf.recordings());
    EXPECT_EQ(report.count(Status::fail), 0) << to_text(report);
    EXPECT_EQ(report.results[1].bad_input, row == 1 ? "inputs/x is NaN at sequence 1, token 0 (row 1), channel 5" : "");
    EXPECT_EQ(to_text(report).find("cause: bad input arrived") != std::string::npos, row == 1);
  }
}

TEST(Check, FollowsAWrongOutputIntoTheCallThatItFeeds) {
  Shelf shelf = long_folder();
  const Tensor wrong = shelf.captures.at("27").outputs.at("out");
  Capture& fed = shelf.captures.at("28");
  fed.inputs.at("x") = wrong;
  const Report before = check_captures(shelf.files, shelf.recordings(false));
  EXPECT_EQ(before.results[1].subject, "28");
  EXPECT_EQ(before.results[1].bad_input,
            "inputs/x holds the wrong out of the failed causal_conv1d_update (step 2, layer 7, rank 0)");

  // A call that is right on that input is named too, and still counted once.
  Capture norm = right_capture("l2norm rows=1 channels=64");
  norm.meta = fed.meta;
  norm.inputs.at("x") = wrong.slice(0, 3, 1);
  double squares = 1e-6;
  for (const double value : norm.inputs.at("x").values()) squares += value * value;
  for (Index i = 0; i < 64; ++i) norm.outputs.at("out").set({0, i}, wrong.value({3, i}) / std::sqrt(squares));
  fed = norm;
  const Report after = check_captures(shelf.files, shelf.recordings(false));
  EXPECT_EQ(after.results[1].verdict.status, Status::pass);
  EXPECT_TRUE(mentions(after.results[1].bad_input, "holds the wrong out"));
  EXPECT_EQ(after.count(Status::pass), 91);
}

TEST(Check, OneCallOnTwoKernelsIsNoChain) {
  Shelf shelf;
  Capture right = conv_call(0, 0);
  right.meta.clear();
  Capture& stale = shelf.add("stale", right);
  stale.outputs.at("conv_state") = right.inputs.at("conv_state");
  shelf.add("right", right);
  const Report report = check_captures(shelf.files, shelf.recordings());
  EXPECT_TRUE(report.results[0].verdict.is_wrong());
  EXPECT_EQ(report.results[1].bad_input, "");
}

TEST(CheckCommand, NamesAnUnreadableFileAndJudgesTheRest) {
  const TemporaryFolder folder;
  EXPECT_EQ(radiance_diff({"check", folder.path()}).exit_code, 3);
  Capture call = conv_call(0, 0);
  write_capture(call, folder / "right.h5");
  std::ofstream(folder / "broken.safetensors") << "cut short";
  const Outcome outcome = radiance_diff({"check", folder.path()});
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_TRUE(mentions(outcome.errors, "broken.safetensors"));
  EXPECT_TRUE(mentions(outcome.output, "1 passed, 0 failed, 1 unreadable"));
  spoil(call);
  write_capture(call, folder / "wrong.safetensors");
  EXPECT_EQ(radiance_diff({"check", folder.path()}).exit_code, 1);
}

TEST(ReportFlags, EachGoesAloneToStandardOutput) {
  const TemporaryFolder folder;
  write_capture(conv_call(0, 0), folder / "call.h5");
  for (const auto& [flag, start] : {std::pair{"--json", "{"}, {"--junit", "<?xml"}, {"--html", "<!DOCTYPE"}}) {
    const Outcome outcome = radiance_diff({"check", folder.path(), flag, "-"});
    EXPECT_EQ(outcome.exit_code, 0);
    EXPECT_TRUE(outcome.output.starts_with(start)) << outcome.output;
    EXPECT_TRUE(mentions(outcome.errors, "1 passed"));
    EXPECT_EQ(outcome.text().find('\x1b'), std::string::npos);
  }
  EXPECT_EQ(radiance_diff({"check", folder.path(), "--json", "-", "--html", "-"}).exit_code, 2);
}

TEST(ReportFlags, ABadPathIsRefusedBeforeTheWork) {
  const TemporaryFolder folder;
  write_capture(conv_call(0, 0), folder / "call.h5");
  const std::string capture = read_file(folder / "call.h5");
  for (const std::string& path : {folder / "absent/page.html", folder.path().string(), folder / "call.h5"}) {
    const Outcome outcome = radiance_diff({"check", "--html", path, folder / "call.h5"});
    EXPECT_EQ(outcome.exit_code, 2);
    EXPECT_TRUE(mentions(outcome.errors, path));
    EXPECT_EQ(outcome.output, "");
  }
  EXPECT_EQ(read_file(folder / "call.h5"), capture);
  EXPECT_EQ(radiance_diff({"check", folder.path(), "--junit", "/dev/full"}).exit_code, 2);
}

TEST(Reports, TextFromFilesStaysText) {
  const std::string text = "<script>\"&'\x1b[2J\n\x01\xff\xc2\x9b]]>é";
  Result result{text, text, text, true, {.notes = {text}}, Shrunk{text}, text, {{"step", "1" + text}}, text};
  result.verdict.add({text, text, text, Basis::exact, 1, Element{.place = text}});
  const Report report{.device = text, .results = {result, result}, .coverage = {{text, {{text, 0}}}}};
  for (const std::string& output : {to_text(report), to_junit(report), to_html(report)}) {
    EXPECT_EQ(output.find_first_of("\x1b\x01\xff\x9b"), std::string::npos);
    EXPECT_TRUE(mentions(output, "\\x1b[2J\\x0a\\x01\\xff\\u009b"));
    EXPECT_TRUE(mentions(output, "é"));
  }
  for (const std::string& output : {to_junit(report), to_html(report)}) {
    for (const char* raw : {"<script", "\"&'", "]]>"}) EXPECT_EQ(output.find(raw), std::string::npos) << raw;
  }
}

TEST(Reports, JunitIsNotGreenWhenNothingWasShown) {
  const Result declined{.kernel = "k", .verdict = {.status = Status::declined}};
  EXPECT_TRUE(mentions(to_junit({.results = {declined}}), R"(tests="2" failures="0" errors="1" skipped="1")"));
  EXPECT_TRUE(
      mentions(to_junit({.results = {declined, {.kernel = "k"}}}), R"(tests="2" failures="0" errors="0" skipped="1")"));
}

TEST(Reports, NameTheGapsInCoverage) {
  const Report report{.results = {{.kernel = "k"}}, .coverage = {{"k", {{"x unaligned", 0}, {"pad rows", 4}}}}};
  EXPECT_TRUE(mentions(to_text(report), "not covered: x unaligned\n"));
  EXPECT_TRUE(mentions(to_text(report), "1 of 2 features"));
  EXPECT_TRUE(mentions(to_html(report), "x unaligned"));
}

TEST(Reports, ColourOnlyTheStatusWords) {
  EXPECT_EQ(coloured("FAIL a\n  pass\n\npass b"), "\x1b[1;31mFAIL\x1b[0m a\n  pass\n\n\x1b[32mpass\x1b[0m b");
}

}  // namespace
}  // namespace radiance::test
