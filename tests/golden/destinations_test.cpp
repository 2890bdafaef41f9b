// No report or save costs the user a file, and none is left green by a command that was not.
#include <csignal>

#include "radiance/golden/destination.hpp"
#include "samples.hpp"

namespace radiance::test {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

class Destinations : public ::testing::Test {
 protected:
  Destinations() { write_capture(right_capture("l2norm"), call); }

  static void expect_kept(const Words& words, const std::string& path) {
    const std::string before = read_file(path);
    const Outcome outcome = radiance_diff(words);
    EXPECT_EQ(outcome.exit_code, 2) << join(words, " ");
    EXPECT_TRUE(mentions(outcome.errors, "would overwrite"));
    EXPECT_EQ(read_file(path), before) << join(words, " ");
  }

  static int in_shell(const std::string& script, const Words& arguments) {
    Words words{"/bin/sh", "-c", script, radiance_diff_path()};
    words.insert(words.end(), arguments.begin(), arguments.end());
    return run_program(words).exit_code;
  }

  TemporaryFolder folder;
  std::string call = folder / "call.h5";
};

TEST_F(Destinations, NoCommandOverwritesTensorsOrALinksTarget) {
  fs::copy(call, folder / "renamed.json");
  save(folder / "ones", "\x80\x3f\x80\x3f");
  fs::create_symlink(save(folder / "notes.txt", "precious"), folder / "link.json");
  for (const Words& command : std::vector<Words>{{"bench", "--op", "l2norm", "--json"},
                                                 {"scenario", "--cases", "1", "--save"},
                                                 {"selftest", "--list", "--junit"},
                                                 {"compare", call, call, "--html"}}) {
    for (const char* name : {"call.h5", "renamed.json", "ones", "link.json"}) {
      Words words = command;
      words.push_back(folder / name);
      expect_kept(words, folder / name);
    }
  }
}

TEST_F(Destinations, NoCommandOverwritesItsInput) {
  const std::string shard = folder / "shard.json";
  ASSERT_EQ(radiance_diff({"run", "--op", "l2norm", "--cases", "2", "--shard", "1/2", "--json", shard}).exit_code, 0);
  expect_kept({"merge", shard, "--json=" + folder / "./shard.json"}, shard);
  expect_kept({"merge", "--json", shard, folder / "other.json"}, shard);
  const std::string raw = save(folder / "raw", "AAAA");
  expect_kept({"compare", raw + ":f32:1", raw + ":f32:1", "--json", raw}, raw);
  expect_kept({"pack", "--op", "l2norm", "--input", "x=" + call, "--output", "out=" + call, "-o", call, "--force"},
              call);
  expect_kept({"golden", "add", call, "--name", "call", "--dir", folder.path(), "--force"}, call);
}

TEST_F(Destinations, AFailedStartLeavesNoOldReport) {
  const Words reports{"--json", folder / "r.json", "--junit", folder / "r.xml", "--html", folder / "r.html"};
  const auto run = [&](Words words) {
    words.insert(words.end(), reports.begin(), reports.end());
    return radiance_diff(words).exit_code;
  };
  for (const Words& failing : std::vector<Words>{{"check"},
                                                 {"chekc", call},
                                                 {"run", "--cases", "many"},
                                                 {"run", "--plugin", "absent.so"},
                                                 {"scenario", "--steps", "2000000000"},
                                                 {"scenario", "--save", call}}) {
    ASSERT_EQ(run({"check", call}), 0);
    EXPECT_EQ(run(failing), 2);
    EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1) << join(failing, " ");
  }
}

TEST_F(Destinations, AFailedWriteIsExit2) {
  for (const char* script :
       {R"("$0" check "$1" >/dev/full)", R"("$0" check "$1" --json - >/dev/full)",
        R"("$0" golden show "$1" >/dev/full)", R"("$0" golden add "$1" --name a --dir "$1.d" --json /dev/full)",
        R"(ulimit -f 1; "$0" check "$1" --html "$1.html" >/dev/null)"})
    EXPECT_EQ(in_shell(script, {call}), 2) << script;
  EXPECT_FALSE(fs::exists(call + ".html"));
  EXPECT_EQ(in_shell(R"("$0" check "$1" --json /dev/stdout >"$1.out")", {call}), 0);
}

TEST_F(Destinations, ASignalLeavesNoPartOfAFile) {
  for (const int number : {SIGINT, SIGTERM, SIGUSR1}) {
    const auto write = [&] {
      std::signal(number, SIG_DFL);
      write_atomically(folder / "new.h5", Existing::refuse, [&](const fs::path&) { std::raise(number); });
    };
    GTEST_FLAG_SET(death_test_style, "fast");
    EXPECT_EXIT(write(), ::testing::KilledBySignal(number), "");
    EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
  }
}

}  // namespace
}  // namespace radiance::test
