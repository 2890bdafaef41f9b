#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "radiance/core/tensor.hpp"

namespace CLI {
class App;
}

namespace radiance::cli {

/// Past these, a count is a slip of the hand: the run would never end, or would exhaust the machine.
inline constexpr Index most_cases = 10'000'000;
inline constexpr Index most_processes = 1024;

/// A command of radiance-diff. It hides CLI11, which takes longer to compile than any command does.
class Command {
 public:
  Command(CLI::App& app, int& exit_code) : app_(app), exit_code_(exit_code) {}

  Command subcommand(const std::string& name, const std::string& help) const;
  void require_subcommand() const;

  /// A name without dashes is positional. The targets must outlive parsing.
  void option(const std::string& name, std::string& target, const std::string& help, bool required = false) const;
  void option(const std::string& name, std::vector<std::string>& target, const std::string& help,
              bool required = false) const;
  /// A whole number from `least` to `most`.
  void option(const std::string& name, std::optional<Index>& target, const std::string& help, Index least = 0,
              Index most = std::numeric_limits<Index>::max()) const;
  void flag(const std::string& name, bool& target, const std::string& help) const;
  /// A path that `take` sees while the command line is parsed.
  void option(const std::string& name, const std::function<void(const std::string&)>& take,
              const std::string& help) const;

  /// What the command does. It returns the exit code.
  void action(std::function<int()> run) const;

 private:
  CLI::App& app_;
  int& exit_code_;
};

void add_run(const Command& root);
void add_same_bits(const Command& root);
void add_scenario(const Command& root);
void add_check(const Command& root);
void add_replay(const Command& root);
void add_compare(const Command& root);
void add_pack(const Command& root);
void add_golden(const Command& root);
void add_selftest(const Command& root);
void add_ops(const Command& root);
void add_bench(const Command& root);
void add_merge(const Command& root);
void add_doctor(const Command& root);

}  // namespace radiance::cli
