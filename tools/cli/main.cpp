#include <CLI/CLI.hpp>
#include <cstdio>

#include "command.hpp"
#include "commands_page.hpp"
#include "destinations.hpp"
#include "radiance/check/report.hpp"
#include "radiance/core/error.hpp"

namespace radiance::cli {

Command Command::subcommand(const std::string& name, const std::string& help) const {
  return {*app_.add_subcommand(name, help), exit_code_};
}
void Command::require_subcommand() const { app_.require_subcommand(1); }

void Command::option(const std::string& name, std::string& target, const std::string& help, bool required) const {
  app_.add_option(name, target, help)->required(required);
}

void Command::option(const std::string& name, std::vector<std::string>& target, const std::string& help,
                     bool required) const {
  app_.add_option(name, target, help)->required(required)->allow_extra_args(!name.starts_with('-'));
}

void Command::option(const std::string& name, std::optional<Index>& target, const std::string& help, Index least,
                     Index most) const {
  const auto parse = [name, least, most, &target](const std::string& text) {
    target = parse_integer(text, name);
    if (target < least) throw InputError(name + " must be at least " + std::to_string(least));
    if (target > most) throw InputError(name + " must be at most " + std::to_string(most));
  };
  app_.add_option_function<std::string>(name, parse, help)->type_name("N");
}

void Command::option(const std::string& name, const std::function<void(const std::string&)>& take,
                     const std::string& help) const {
  app_.add_option_function<std::string>(name, take, help)->type_name("FILE");
}

void Command::flag(const std::string& name, bool& target, const std::string& help) const {
  app_.add_flag(name, target, help);
}

void Command::action(std::function<int()> run) const {
  app_.callback([run = std::move(run), &exit_code = exit_code_] { exit_code = run(); });
}

namespace {

int run_program(int count, char** arguments) {
  prepare_reports({arguments + 1, arguments + count});
  CLI::App app("Judges LLM-serving GPU kernels against derived bounds.", "radiance-diff");
  app.set_version_flag("--version", RADIANCE_VERSION);
  app.add_flag_callback(
      "--help-all", [&app] { throw CLI::CallForVersion(commands_page(app), 0); },
      "Describe every command, as Markdown");
  app.footer(
      "Exit codes: 0 passed; 1 a wrong result, crash or hang; 2 bad usage, unreadable input or a failed write; "
      "3 nothing failed, but not everything was checked.");
  int exit_code = 0;
  const Command root(app, exit_code);
  root.require_subcommand();
  // Declaring every command's options takes longer than judging a small call, and scripts run `check` by the thousand.
  if (count > 1 && std::string_view(arguments[1]) == "check") {
    add_check(root);
  } else {
    for (const auto add : {add_run, add_same_bits, add_scenario, add_check, add_replay, add_compare, add_pack,
                           add_golden, add_selftest, add_ops, add_bench, add_merge, add_doctor})
      add(root);
  }
  try {
    app.parse(count, arguments);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return exit_code;
}

}  // namespace
}  // namespace radiance::cli

int main(int count, char** arguments) {
  try {
    const int exit_code = radiance::cli::run_program(count, arguments);
    if (exit_code != 2 && (std::fflush(stdout) != 0 || std::ferror(stdout) != 0))
      throw radiance::InputError("cannot write to standard output");
    return exit_code;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "radiance-diff: %s\n", radiance::printable(error.what()).c_str());
    return dynamic_cast<const radiance::NoDevice*>(&error) != nullptr ? 3 : 2;
  }
}
