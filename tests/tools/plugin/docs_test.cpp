#include "radiance/core/settings.hpp"
#include "support.hpp"

namespace radiance::test {
namespace {

std::string without_blanks(const std::string& text) { return join(split(text, " \n"), ""); }

TEST(Docs, SnippetsComeFromTheTestedExamples) {
  std::string examples;
  for (const char* folder : {"examples/plugins", "examples/consumer", "examples/schedules"}) {
    for (const auto& entry : std::filesystem::directory_iterator(source_dir() / folder)) {
      if (entry.is_regular_file()) examples += without_blanks(read_file(entry));
    }
  }
  for (const char* name : {"plugins.md", "cmake.md", "scenario.md"}) {
    const std::string page = read_file(source_dir() / "docs" / name);
    int checked = 0;
    for (std::size_t fence = page.find("```"); fence != std::string::npos;) {
      const std::size_t begin = page.find('\n', fence);
      const std::size_t end = page.find("```", begin);
      if (page.substr(fence, begin - fence) != "```sh") {
        const std::string snippet = page.substr(begin, end - begin);
        EXPECT_NE(examples.find(without_blanks(snippet)), std::string::npos) << name << snippet;
        ++checked;
      }
      fence = page.find("```", page.find('\n', end));
    }
    EXPECT_GT(checked, 0) << name;
  }
}

TEST(Docs, CommandReferenceIsCurrent) {
  EXPECT_EQ(radiance_diff({"--help-all"}).output, read_file(source_dir() / "docs/commands.md"))
      << "run: radiance-diff --help-all > docs/commands.md";
}

}  // namespace
}  // namespace radiance::test
