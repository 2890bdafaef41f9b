// What reports say of a recording as a whole, and of the platform that it was made on.
#include <fstream>

#include "calls.hpp"
#include "radiance/check/json.hpp"
#include "radiance/golden/files.hpp"
#include "radiance/reference/evaluate.hpp"

namespace radiance::test {
namespace {

TEST(NotSeen, IsInEveryReport) {
  const TemporaryFolder folder;
  // Enough for the text report to keep no passes.
  for (Index call = 0; call < 66; ++call)
    write_capture(conv_call(call / 2, 2 * (call % 2)), folder / (std::to_string(call) + ".safetensors"));
  std::ofstream(folder / "unseen-7.json") << R"({"layers": [0, 1, 2], "not_seen": {"a.rope": 1000, "<b>\u001b": 2}})";
  std::ofstream(folder / "unseen-8.json") << R"({"layers": [3, 4], "not_seen": {"a.rope": 80}})";
  for (const std::string flag : {"", "--json", "--junit", "--html"}) {
    std::vector<std::string> words{"check", folder.path()};
    if (!flag.empty()) words.insert(words.end(), {flag, "-"});
    const auto outcome = radiance_diff(words);
    EXPECT_EQ(outcome.exit_code, 0);
    EXPECT_TRUE(mentions(outcome.output, "judged 66 calls; not seen: a.rope (1,080), ")) << flag;
    EXPECT_TRUE(mentions(outcome.output, "(2); no captures of layers 1, 3-4")) << flag;
    EXPECT_FALSE(mentions(outcome.output, "\x1b"));
    EXPECT_EQ(mentions(outcome.output, "<b>\\x1b"), flag.empty());
    EXPECT_EQ(mentions(outcome.output, "step 32, layer 4: no captures"), flag == "--html");
    EXPECT_FALSE(mentions(outcome.output, "layer 2: no captures"));
  }
  EXPECT_TRUE(mentions(radiance_diff({"compare", folder.path(), folder.path()}).output,
                       "compared 66 calls; not seen: a.rope (1,080)"));
  const Report read = report_from_json(to_json(Report{.not_seen = {{{"a", 3}}}, .layers = {5}}));
  EXPECT_TRUE(mentions(to_text(read), "judged 0 calls; not seen: a (3); no captures of layer 5"));
}

TEST(NotSeen, IsUnknownIfItsFileIsDamaged) {
  const TemporaryFolder folder;
  for (const std::string text : {"", "[]", R"({"layers": [], "not_seen": {"a": -1}})",
                                 R"({"layers": [], "not_seen": [1]})", R"({"layers": [1e30], "not_seen": {}})"}) {
    std::ofstream(folder / "unseen-1.json") << text;
    const CaptureListing listing = list_captures({folder / "unseen-1.json"});
    EXPECT_TRUE(listing.files.empty() && !listing.not_seen) << text;
    EXPECT_TRUE(mentions(join(listing.notes, ""), "what its process did not see is unknown")) << text;
  }
}

TEST(Platform, SaysWhetherItIsKnownForTheRecipeThatMatches) {
  Capture capture = right_capture("causal_conv1d_update channels=256 taps=4 lengths=1,1,1,1,1,1,1,1 dtype=bf16 seed=1");
  const Call call = recorded_call(capture);
  const Tensor cut = evaluate(call, parse_recipe(call.op(), "truncate-products")).mid.at("out");
  capture.outputs.at("out") = Tensor::from_values(Format::bf16, cut.shape, cut.values());
  const auto text_on = [&](const std::string& architecture, const std::string& triton) {
    capture.meta = {{"architecture", architecture}, {"triton", triton}};
    const Verdict verdict = judge_recorded(capture, recorded_call(capture), {});
    EXPECT_TRUE(verdict.is_wrong());
    return join(verdict.notes, "\n");
  };
  EXPECT_TRUE(
      mentions(text_on("gfx1201", "3.7.0"), "gfx1201 with Triton 3.7.0, which is known to give truncate-products"));
  EXPECT_TRUE(mentions(text_on("gfx1201", "3.5.1"), "not known to give truncate-products"));
  EXPECT_TRUE(mentions(text_on("sm_90", "3.7.0"), "not known to give truncate-products"));
}

TEST(Platform, Gfx11IsJudgedAsItIsWhenKernelsRunOnIt) {
  Capture capture = right_capture("skinny_gemm seed=1");
  for (const std::string architecture : {"gfx1100", "gfx1201"}) {
    capture.meta = {{"architecture", architecture}};
    EXPECT_EQ(mentions(judge_recorded(capture, recorded_call(capture), {}).recipe, "rdna3"), architecture == "gfx1100");
  }
}

}  // namespace
}  // namespace radiance::test
