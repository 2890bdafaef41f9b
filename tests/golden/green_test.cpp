// A report is green only for what was checked, and says what was not.
#include "radiance/check/json.hpp"
#include "radiance/check/merge.hpp"
#include "samples.hpp"

namespace radiance::test {
namespace {

namespace fs = std::filesystem;

void expect_in_every_form(const Report& report, std::string_view text) {
  for (const std::string& form : {to_text(report), to_json(report), to_junit(report), to_html(report)})
    EXPECT_TRUE(mentions(form, text));
}

Result result_of(const std::string& kernel, Status status, const std::vector<std::string>& notes = {}) {
  return {"l2norm", kernel, "a case", false, {.status = status, .notes = notes}};
}

TEST(Green, NeedsAPassOfEveryKernel) {
  for (const Status status : {Status::declined, Status::inconclusive}) {
    const Report first{.results = {result_of("good", Status::pass), result_of("shy", status)}, .shard = {1, 2, "run"}};
    EXPECT_EQ(first.exit_code(), 3);
    expect_in_every_form(first, "shy passed no case");
    EXPECT_TRUE(mentions(to_junit(first), "<error"));
    const Report second{.results = {result_of("shy", Status::pass)}, .shard = {2, 2, "run"}};
    EXPECT_EQ(merge({{"1", first}, {"2", second}}).exit_code(), 0);
  }
}

TEST(Green, NotesAndGapsSurviveAMergeAndReachEveryForm) {
  const Report first{.results = {result_of("k", Status::pass, {"no graph"})},
                     .shard = {1, 2, "run"},
                     .coverage = {{"k", {{"x unaligned", 0}}}}};
  const Report second{.shard = {2, 2, "run"}, .notes = {"the device went away"}, .is_cut_short = true};
  const Report whole = merge({{"1", report_from_json(to_json(first))}, {"2", report_from_json(to_json(second))}});
  EXPECT_EQ(whole.exit_code(), 3);
  for (const char* text : {"no graph", "x unaligned", "the device went away", "cut short"})
    expect_in_every_form(whole, text);
}

class Folders : public ::testing::Test {
 protected:
  std::string add(const std::string& name, Index step = 0, bool is_right = true) {
    Capture capture = right_capture("l2norm");
    capture.meta["step"] = std::to_string(step);
    if (!is_right) capture.outputs.at("out").set({0, 0}, 99);
    fs::create_directories(fs::path(folder / name).parent_path());
    write_capture(capture, folder / name);
    return folder / name;
  }

  TemporaryFolder folder;
};

TEST_F(Folders, LinksAreFollowedOnce) {
  add("a/good.safetensors");
  add("b/good.safetensors");
  add("elsewhere/bad.safetensors", 1, false);
  fs::create_directory_symlink("../elsewhere", folder / "a/linked");
  fs::create_directory_symlink("../a", folder / "elsewhere/back");
  fs::create_directory_symlink("..", folder / "a/up");
  EXPECT_TRUE(mentions(radiance_diff({"check", folder / "a"}).output, "1 passed, 1 failed"));
  EXPECT_TRUE(mentions(radiance_diff({"compare", folder / "a", folder / "b"}).output, "1 matched, 1 differed"));
}

TEST_F(Folders, TensorFilesThatArePassedOverAreNamed) {
  add("good.safetensors");
  const std::vector<std::string> others{add("call.dat"), add(".hidden/call.h5"), save(folder / "x.npy", "")};
  save(folder / "notes.txt", "text");
  for (const Outcome& outcome :
       {radiance_diff({"check", folder.path()}), radiance_diff({"compare", folder.path(), folder.path()})}) {
    EXPECT_EQ(outcome.exit_code, 0);
    for (const std::string& path : others) EXPECT_TRUE(mentions(outcome.output, "passed over " + path));
    EXPECT_FALSE(mentions(outcome.output, "notes.txt"));
  }
}

TEST_F(Folders, ARecordingThatWasCutShortIsNotGreenAndNoDifference) {
  add("a/0.safetensors");
  add("b/0.safetensors");
  add("b/1.safetensors", 1);
  const std::string status = folder / "a/capture-status.json";
  save(status, R"({"finished": true, "ended": "", "skipped": {"warm-up": 2}})");
  EXPECT_EQ(radiance_diff({"check", folder / "a"}).exit_code, 0);
  EXPECT_TRUE(mentions(radiance_diff({"check", folder / "a"}).output, "skipped 2 calls: warm-up"));
  EXPECT_EQ(radiance_diff({"compare", folder / "a", folder / "b"}).exit_code, 1);
  for (const char* text : {R"({"finished": true, "ended": "the cap", "skipped": {}})",
                           R"({"finished": false, "ended": "", "skipped": {}})", ""}) {
    save(status, text);
    EXPECT_EQ(radiance_diff({"check", folder.path()}).exit_code, 3) << text;
    EXPECT_EQ(radiance_diff({"check", folder / "a/0.safetensors", status}).exit_code, 3) << text;
    EXPECT_EQ(radiance_diff({"compare", folder / "a", folder / "b"}).exit_code, 3) << text;
  }
  add("a/bad.safetensors", 0, false);
  EXPECT_EQ(radiance_diff({"check", folder / "a"}).exit_code, 1);
}

TEST_F(Folders, NotesOnPassesAreSummedUpInALongFolder) {
  Capture capture = right_capture("causal_conv1d_prefill extra_rows=2 pad_rows=untouched");
  capture.inputs.erase("out");
  for (int i = 0; i < 70; ++i) write_capture(capture, folder / fmt::format("{}.safetensors", i));
  EXPECT_TRUE(mentions(radiance_diff({"check", folder.path()}).output, "note on 70 passes: "));
}

TEST_F(Folders, AnEmptyFolderAmongOthersIsNotGreen) {
  add("a/0.safetensors");
  fs::create_directory(folder / "b");
  EXPECT_EQ(radiance_diff({"check", folder / "a", folder / "b"}).exit_code, 3);
}

}  // namespace
}  // namespace radiance::test
