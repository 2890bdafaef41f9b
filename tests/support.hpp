// What all test programs share.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <string>
#include <vector>

#include "radiance/core/call.hpp"

namespace radiance::test {

struct Outcome {
  int exit_code;  ///< 128 plus the signal, if one ended it.
  std::string output;
  std::string errors;

  std::string text() const { return output + errors; }
};

Outcome run_program(const std::vector<std::string>& words);
Outcome radiance_diff(const std::vector<std::string>& arguments);
std::filesystem::path radiance_diff_path();
std::filesystem::path source_dir();

std::string read_file(const std::filesystem::path& path);
::testing::AssertionResult mentions(std::string_view text, std::string_view part);

/// A folder that is removed with its contents.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  std::string operator/(std::string_view name) const { return (path_ / name).string(); }

 private:
  std::filesystem::path path_;
};

/// The call of a case line, with the correctly rounded reference as its outputs. Its tensors are dense and its own.
Capture right_capture(std::string_view case_line);
Call call_of(const Capture& capture);

}  // namespace radiance::test
