// Fixtures are captures with provenance, kept under the `fixture.` names of their meta.
#include <fmt/format.h>

#include <algorithm>
#include <ctime>

#include "destinations.hpp"
#include "judge_flags.hpp"
#include "kernel_options.hpp"
#include "radiance/check/recorded.hpp"
#include "radiance/golden/naming.hpp"
#include "report_options.hpp"
#include "shrink_call.hpp"

namespace radiance::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::uintmax_t comfortable_bytes = 200'000;

std::string value_or(const Settings& settings, std::string_view name, std::string_view fallback = "") {
  const auto found = settings.find(name);
  return found == settings.end() ? std::string(fallback) : found->second;
}

std::string today() {
  const std::time_t now = std::time(nullptr);
  std::array<char, 16> text{};
  std::strftime(text.data(), text.size(), "%F", std::gmtime(&now));
  return text.data();
}

std::string kilobytes(const fs::path& path) {
  return fmt::format("{} kB", ceil_div(static_cast<Index>(fs::file_size(path)), 1000));
}

std::string expectation(const Capture& capture) {
  const std::string finding = value_or(capture.meta, "fixture.known_bad");
  if (!finding.empty()) return "known bad: " + finding;
  return capture.meta.contains("fixture.added") ? "known good" : "not judged";
}

struct Folder {
  std::string path = "golden/data";

  void declare(const Command& command) {
    command.option("--dir", path, "The folder of fixtures (default golden/data)");
  }

  fs::path file(const std::string& name) const { return fs::path(path) / (name + ".h5"); }

  /// A fixture's name, or else a path.
  std::string resolve(const std::string& name) const {
    std::error_code ignored;
    return fs::exists(file(name), ignored) || !fs::exists(name, ignored) ? file(name).string() : name;
  }

  CaptureListing listing(std::vector<std::string> names = {}) const {
    if (names.empty() && !fs::is_directory(path))
      throw InputError(fmt::format("there is no folder {}; see --dir", path));
    for (std::string& name : names) name = resolve(name);
    return list_captures(names.empty() ? std::vector{path} : names);
  }
};

struct AddCommand {
  std::string capture, name, source, note;
  Folder folder;
  JudgeFlags flags;
  ReportOptions reports;
  bool known_bad = false, shrink = false, force = false;

  void check_usage() const {
    const auto is_plain = [](unsigned char letter) {
      return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.';
    };
    if (name.empty() || name.size() > 120 || name[0] == '.' || name[0] == '-' || !std::ranges::all_of(name, is_plain)) {
      throw InputError(fmt::format(
          "--name takes up to 120 letters, digits, '_', '-' and '.', with neither of the last two first; not '{}'",
          name));
    }
    if (fs::exists(folder.path)) prepare_capture(folder.file(name), force, {capture});
  }

  // The verdict is not the one that the fixture is to keep. Returns the exit code.
  static int refuse(const Verdict& verdict) {
    if (verdict.status == Status::pass) throw InputError("not added: --known-bad is for a call that fails");
    fmt::print(stderr, "radiance-diff: not added: {}\n",
               verdict.status == Status::coarse
                   ? "these outputs are coarse; --accept " + printable(shell_word(verdict.accept)) +
                         " keeps them as right, and --known-bad as a regression"
               : verdict.is_wrong() ? "the reference rejects these outputs; --known-bad keeps them as a regression"
                                    : "an inconclusive call would test nothing");
    return verdict.is_wrong() ? 1 : 3;
  }

  Settings provenance(Settings meta, const Verdict& verdict, const std::string& cut) const {
    const std::string earlier_cut = value_or(meta, "fixture.cut");
    const Settings added{
        {"source", source.empty() ? value_or(meta, "source") : source},
        {"fixture.note", note.empty() ? value_or(meta, "fixture.note") : note},
        {"fixture.from", fs::path(capture).filename().string()},
        {"fixture.added", today()},
        {"fixture.judged", fmt::format("{}, recipe {}", radiance::name(verdict.basis), verdict.recipe)},
        {"fixture.known_bad", known_bad ? signature(verdict.findings.front()) : ""},
        {"fixture.recipe", flags.recipe},
        {"fixture.accept", join(flags.accept, "\n")},
        {"fixture.max_ulp", flags.max_ulp ? std::to_string(*flags.max_ulp) : ""},
        {"fixture.cut", earlier_cut + (earlier_cut.empty() || cut.empty() ? "" : "; then ") + cut}};
    for (const auto& [key, value] : added) {
      meta.erase(key);
      if (!value.empty()) meta[key] = value;
    }
    return meta;
  }

  int operator()() const {
    check_usage();
    const Capture recorded = naming(capture, [&] { return read_capture(capture); });
    const Call call = naming(capture, [&] { return recorded_call(recorded); });
    JudgeOptions options = flags.options(true);
    options.detail = reports.wants_detail();
    const Verdict verdict = judge_recorded(recorded, call, options);
    const Report report{.results = {{.op = call.op().name, .subject = capture, .recorded = true, .verdict = verdict}}};
    const bool is_expected = known_bad ? verdict.is_wrong() : verdict.status == Status::pass;
    if (!is_expected)
      return reports.deliver(report, to_text(report.results.front()), to_json(report)) == 2 ? 2 : refuse(verdict);
    const ShrunkCall kept = shrink ? shrink_call(call, verdict, flags.options(true)) : ShrunkCall{call, verdict};
    Capture fixture = kept.call.capture();
    fixture.meta = provenance(fixture.meta, verdict, kept.description);
    const fs::path path = folder.file(name);
    fs::create_directories(folder.path);
    write_capture(fixture, path, force ? Existing::replace : Existing::refuse, Purpose::fixture);
    std::FILE* const stream = reports.text_stream();
    fmt::print(stream, "added {} ({}, {})\n", printable(path.string()), kilobytes(path), expectation(fixture));
    if (!kept.description.empty()) fmt::print(stream, "  kept: {}\n", kept.description);
    if (fixture.graph) {
      fmt::print(stream, "  to replay it, give ro.op a function named {}, with the inputs that `golden show` lists\n",
                 printable(fixture.op));
    }
    if (fs::file_size(path) > comfortable_bytes) {
      fmt::print(stream, "  this is large for git{}\n",
                 shrink ? ", but no further cut keeps the verdict" : "; try --shrink");
    }
    return reports.deliver(report, "", to_json(report)) == 2 ? 2 : 0;
  }
};

int list(const Folder& folder) {
  const std::vector<fs::path> files = folder.listing().files;
  std::vector<std::string> names;
  std::size_t width = 0;
  for (const fs::path& path : files) {
    names.push_back(printable(path.lexically_relative(folder.path).replace_extension().string()));
    width = std::max(width, names.back().size());
  }
  int exit_code = 0;
  for (std::size_t i = 0; i < files.size(); ++i) {
    try {
      const Capture capture = read_capture(files[i]);
      fmt::print("{:<{}}  {:<22} {:>7}  {}  ({})\n", names[i], width, printable(capture.op), kilobytes(files[i]),
                 printable(expectation(capture)), printable(value_or(capture.meta, "source", "no source")));
    } catch (const InputError& error) {
      fmt::print(stderr, "radiance-diff: {}: {}\n", printable(files[i].string()), printable(error.what()));
      exit_code = 2;
    }
  }
  if (files.empty()) fmt::print("{} holds no fixtures\n", printable(folder.path));
  return exit_code;
}

// Shows what the file holds even if its op would not accept it, which is when one most needs to look.
int show(const std::string& path) {
  const Capture capture = naming(path, [&] { return read_capture(path); });
  const auto line = [](const std::string& key, const std::string& value) {
    fmt::print("  {:<26} {}\n", printable(key), printable(value));
  };
  fmt::print("{}: {}, {}, {}\n", printable(path), printable(capture.op), kilobytes(path),
             printable(expectation(capture)));
  for (const auto& [group, tensors] : {std::pair{"inputs/", &capture.inputs}, {"outputs/", &capture.outputs}}) {
    for (const auto& [operand, tensor] : *tensors) {
      const auto strides = capture.strides.find(operand);
      line(group + operand,
           fmt::format("{} {}{}", name(tensor.format), to_string(tensor.shape),
                       strides == capture.strides.end() ? "" : ", strides " + to_string(strides->second)));
    }
  }
  for (const auto& [pool, rest] : capture.pool_rests) line("kept slots of " + pool, to_string(rest.kept_slots));
  for (const auto& [key, value] : capture.params) line("params/" + key, value);
  for (const auto& [key, value] : capture.meta) line("meta/" + key, value);
  return 0;
}

// A known-bad fixture passes for as long as its fault is found.
Verdict verify(const Call& call, std::vector<std::string> accept, bool detail) {
  const Settings& meta = call.capture().meta;
  const std::string fault = value_or(meta, "fixture.known_bad");
  JudgeOptions options{.recipe = value_or(meta, "fixture.recipe"), .explain = fault.empty(), .detail = detail};
  options.profile = recorded_profile(meta);
  options.accept = split(value_or(meta, "fixture.accept"), "\n");
  if (fault.empty()) std::ranges::move(accept, std::back_inserter(options.accept));
  if (meta.contains("fixture.max_ulp")) options.max_ulp = parse_integer(meta.at("fixture.max_ulp"), "fixture.max_ulp");
  Verdict verdict = judge(call, options);
  if (fault.empty()) return verdict;
  if (const Finding* found = find_signature(verdict, fault)) {
    return {.basis = found->basis,
            .notes = {fmt::format("known bad, and still detected: {}: {}", found->operand, found->summary)}};
  }
  verdict.add({.kind = "undetected", .summary = fmt::format("the known fault ({}) is no longer detected", fault)});
  return verdict;
}

struct VerifyCommand {
  std::vector<std::string> names, accept;
  Folder folder;
  ReportOptions reports;

  int operator()() const {
    check_accepted(accept);
    Report report;
    const CaptureListing listing = folder.listing(names);
    listing.tell(report);
    for (const fs::path& path : listing.files) {
      Result& result = report.results.emplace_back(Result{.subject = path.string(), .recorded = true});
      try {
        const Capture capture = read_capture(path);
        const Call call = recorded_call(capture);
        result.op = call.op().name;
        result.meta = call.capture().meta;
        result.verdict = verify(call, accept, reports.wants_detail());
        note_defaults(capture, call, result.verdict);
      } catch (const InputError& error) {
        result.verdict = {.status = Status::unreadable, .notes = {error.what()}};
      }
    }
    return reports.deliver(report);
  }
};

void declare_add(const Command& command) {
  const auto add = std::make_shared<AddCommand>();
  declare_op_plugin(command);
  command.option("capture", add->capture, "The recorded call", true);
  command.option("--name", add->name, "The fixture is written to DIR/NAME.h5", true);
  add->folder.declare(command);
  command.flag("--shrink", add->shrink, "Cut the call down to the sequences, tokens, heads and channels that matter");
  command.flag("--known-bad", add->known_bad, "Keep a failing call, whose fault must keep being detected");
  command.option("--source", add->source, "What computed the outputs, if the capture does not say");
  command.option("--note", add->note, "Why this fixture is kept");
  command.flag("--force", add->force, "Replace a fixture of the same name");
  add->flags.declare(command);
  add->reports.declare(command);
  command.action([add] { return (*add)(); });
}

}  // namespace

void add_golden(const Command& root) {
  const Command golden = root.subcommand("golden", "Keep recorded calls as regression fixtures");
  golden.require_subcommand();
  declare_add(golden.subcommand("add", "Judge a capture, and keep it with its provenance"));

  const auto folder = std::make_shared<Folder>();
  const Command listing = golden.subcommand("list", "List the fixtures");
  folder->declare(listing);
  listing.action([folder] { return list(*folder); });

  const auto name = std::make_shared<std::string>();
  const Command showing = golden.subcommand("show", "Show the operands, parameters and provenance of a fixture");
  showing.option("name", *name, "A fixture's name, or the path of any capture", true);
  folder->declare(showing);
  showing.action([folder, name] { return show(folder->resolve(*name)); });

  const auto verifier = std::make_shared<VerifyCommand>();
  const Command verifying = golden.subcommand("verify", "Check that each fixture still gets its verdict");
  verifying.option("names", verifier->names, "Names or paths. By default, every fixture");
  verifying.option("--accept", verifier->accept, "Let this pass too, as for `check`");
  verifier->folder.declare(verifying);
  verifier->reports.declare(verifying);
  verifying.action([verifier] { return (*verifier)(); });
  for (const Command& command : {listing, showing, verifying}) declare_op_plugin(command);
}

}  // namespace radiance::cli
