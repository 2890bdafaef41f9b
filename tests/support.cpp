#include "support.hpp"

#include <sys/wait.h>

#include <cmath>
#include <fstream>
#include <sstream>

#include "radiance/check/report.hpp"
#include "radiance/fixtures/fixture.hpp"
#include "radiance/reference/catalog.hpp"
#include "radiance/reference/evaluate.hpp"

namespace radiance::test {

Outcome run_program(const std::vector<std::string>& words) {
  const TemporaryFolder folder;
  std::string command;
  for (const std::string& word : words) command += shell_word(word) + " ";
  command += ">" + shell_word(folder / "output") + " 2>" + shell_word(folder / "errors");
  const int status = std::system(command.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read_file(folder / "output"),
          read_file(folder / "errors")};
}

Outcome radiance_diff(const std::vector<std::string>& arguments) {
  std::vector<std::string> words{RADIANCE_DIFF};
  words.insert(words.end(), arguments.begin(), arguments.end());
  return run_program(words);
}

std::filesystem::path radiance_diff_path() { return RADIANCE_DIFF; }
std::filesystem::path source_dir() { return RADIANCE_SOURCE_DIR; }

std::string read_file(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

::testing::AssertionResult mentions(std::string_view text, std::string_view part) {
  if (text.find(part) != std::string_view::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "no '" << part << "' in:\n" << text;
}

TemporaryFolder::TemporaryFolder() {
  std::string name = (std::filesystem::temp_directory_path() / "radiance-test-XXXXXX").string();
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make a temporary folder");
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Capture right_capture(std::string_view case_line) {
  const Op& op = find_op(case_op_name(case_line));
  const Call call = make_fixture(parse_case(op, case_line)).call;
  Capture capture = call.capture();
  // A reference that restarts from the kernel's snapshots needs them in place, one more on each round.
  for (bool changed = true; changed;) {
    changed = false;
    const Evaluation truth = evaluate(Call(op, capture));
    for (const auto& [name, exact] : truth.mid) {
      const Tensor& before = capture.inputs.at(name);
      const auto encoded = [&](const Tensor& from) {
        std::vector<double> values = from.values();
        const double largest = op[op.find_operand(name).value()].saturates ? largest_finite(before.format) : HUGE_VAL;
        for (double& value : values) value = std::clamp(value, -largest, largest);
        return Tensor::from_values(before.format, before.shape, values);
      };
      const Tensor rounded = encoded(exact);
      if (is_packed(before.format)) {
        const Tensor high = encoded(truth.high_nibbles.at(name));
        for (Index i = 0; i < before.size(); ++i)
          rounded.data[i] = (rounded.data[i] & std::byte{15}) | high.data[i] << 4;
      }
      const bool zeroes =
          call.param_or("pad_rows", "") == "zero" && op[op.find_operand(name).value()].direction == Direction::output;
      for (Index i = 0, width = before.element_bytes(); i < before.size(); ++i) {
        const bool is_specified = !std::isnan(decode(Format::f64, load_bits(exact.data + 8 * i, 8)));
        if (!is_specified)
          store_bits(rounded.data + i * width, width,
                     zeroes ? 0 : load_bits(capture.outputs.at(name).data + i * width, width));
      }
      changed |= !same_bits(rounded, capture.outputs.at(name));
      capture.outputs[name] = rounded;
    }
  }
  return capture;
}

Call call_of(const Capture& capture) { return {find_op(capture.op), capture}; }

}  // namespace radiance::test
