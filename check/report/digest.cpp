#include "digest.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "radiance/check/call_order.hpp"
#include "radiance/fixtures/coverage.hpp"

namespace radiance {
namespace {

std::string number(double value, Format format) {
  const int bytes = info(format).bytes;
  return fmt::format("{:.{}g}", value, bytes > 4 ? 17 : bytes > 2 ? 9 : 6);
}

// In a server, each sequence of a batch is a request.
std::string by_request(const std::string& operand, std::string place) {
  constexpr std::string_view word = "sequence ";
  if (const std::size_t at = place.find(word); at != std::string::npos) place.replace(at, word.size(), "request ");
  return operand.empty() ? place : operand + " at " + place;
}

std::string where_of(const Result& result) {
  for (const Difference& difference : result.differences) {
    if (difference.first) return by_request(difference.name, difference.first->place);
  }
  for (const Finding& finding : result.verdict.findings) {
    if (finding.worst) return by_request(finding.operand, finding.worst->place);
  }
  if (result.verdict.findings.empty() || !result.other.empty() || result.verdict.status == Status::crashed) return "";
  const Finding& finding = result.verdict.findings.front();
  return by_request("", finding.operand + ": " + finding.summary);
}

std::string cause_of(const Result& result) {
  if (!result.other.empty()) {
    if (!result.bad_input.empty()) return "the inputs already differed, so it began earlier: " + result.bad_input;
    const bool has_values = std::ranges::any_of(result.differences, [](const Difference& difference) {
      return difference.first && difference.name.starts_with("outputs/");
    });
    return has_values ? "the inputs still agreed, so the two kernels differ" : result.verdict.findings.front().summary;
  }
  if (result.verdict.status == Status::crashed) return "this kernel crashed";
  if (result.bad_input.empty() && !result.verdict.is_broken())
    return "a loss of precision, or a slip in the formula that is as small. No call is further off";
  if (result.bad_input.empty()) return "this kernel broke it: its outputs do not follow from its inputs";
  return fmt::format(
      "bad input arrived: {}. {}", result.bad_input,
      result.verdict.is_broken() ? "The kernel is wrong on that input too" : "Look at what ran before this call");
}

// One layer has several calls of one op, and these tell them apart.
std::string source_of(const Result& result) {
  std::string text;
  for (const auto& [key, before] :
       {std::pair{"source", ""}, {"module", " in "}, {"architecture", " on "}, {"triton", " with Triton "}}) {
    if (result.meta.contains(key)) text += before + result.meta.at(key);
  }
  return result.meta.contains("source") ? text : "";
}

}  // namespace

Status Group::status() const {
  if (counts.wrong() > 0) return Status::fail;
  if (counts[Status::coarse] > 0) return Status::coarse;
  return counts[Status::pass] > 0 ? Status::pass : Status::inconclusive;
}

std::vector<Group> groups_of(const Report& report) {
  std::vector<Group> groups;
  std::map<std::string, std::size_t> positions;
  const auto group_named = [&](const std::string& name) -> Group& {
    const auto [entry, is_new] = positions.emplace(name, groups.size());
    return is_new ? groups.emplace_back(Group{name}) : groups[entry->second];
  };
  const auto add = [](Group& group, const Passes& passes) {
    group.counts[Status::pass] += passes.count;
    group.margin = std::min(group.margin, passes.margin);
    group.bases.insert(passes.basis);
    for (const auto& [note, count] : passes.notes) group.notes[note] += count;
  };
  for (const Result& result : report.results) {
    const Verdict& verdict = result.verdict;
    Group& group = group_named(!result.kernel.empty() ? result.kernel : !result.op.empty() ? result.op : "files");
    group.results.push_back(&result);
    if (verdict.status == Status::pass) {
      add(group, {1, verdict.margin, verdict.basis});
      for (const std::string& note : verdict.notes) ++group.notes[note];
    } else {
      ++group.counts[verdict.status];
    }
  }
  for (const auto& [op, passes] : report.unlisted) add(group_named(op), passes);
  if (std::ranges::all_of(report.results, &Result::recorded)) std::ranges::sort(groups, {}, &Group::name);
  return groups;
}

Counts counts_of(const Report& report) {
  Counts counts;
  for (std::size_t i = 0; i < counts.values.size(); ++i) counts.values[i] = report.count(static_cast<Status>(i));
  return counts;
}

bool is_comparison(const Report& report) {
  return std::ranges::any_of(report.results, [](const Result& result) { return !result.other.empty(); });
}

std::string totals(const Counts& counts, bool comparison) {
  std::string text = comparison ? fmt::format("{} matched, {} differed", counts[Status::pass], counts.wrong())
                                : fmt::format("{} passed, {} failed", counts[Status::pass], counts.wrong());
  for (const Status status : {Status::coarse, Status::inconclusive, Status::declined, Status::unreadable}) {
    if (counts[status] > 0) text += fmt::format(", {} {}", counts[status], name(status));
  }
  return text;
}

std::string status_word(const Result& result) {
  const Status status = result.verdict.status;
  if (status == Status::pass) return result.other.empty() ? "pass" : "match";
  if (status == Status::fail && !result.other.empty()) return "DIFFER";
  std::string word(name(status));
  for (char& letter : word) letter = static_cast<char>(letter - 'a' + 'A');
  return word;
}

std::string call_name(const Result& result) {
  const std::string moment = describe_order(result.meta);
  return moment.empty() || result.op.empty() ? moment + result.op : moment + ", " + result.op;
}

std::string basis_names(const Group& group) {
  std::vector<std::string> names;
  for (const Basis basis : group.bases) names.emplace_back(name(basis));
  return join(names, ", ");
}

std::optional<Lead> lead_of(const Report& report) {
  const Result* const first = first_bad_call(report);
  if (first == nullptr) return std::nullopt;
  const bool is_alone = report.results.size() == 1 && report.unlisted.empty();
  const bool is_plain = first->other.empty() ? describe_order(first->meta).empty() : first->op.empty();
  if (is_alone && is_plain && first->bad_input.empty()) return std::nullopt;
  const std::string op = first->other.empty() || first->op.empty() ? "" : ", " + first->op;
  const std::string name = describe_order(first->meta).empty() ? first->subject + op : call_name(*first);
  const char* const title = first->other.empty() ? "First bad call: " : "First divergence: ";
  Lead lead{first, title + name, where_of(*first), cause_of(*first), source_of(*first)};
  const auto wrong = std::ranges::find_if(report.results, [](const Result& r) { return r.verdict.is_broken(); });
  if (wrong != report.results.end() && &*wrong != first) lead.first_wrong = &*wrong;
  return lead;
}

std::string accept_flags(const std::vector<std::string>& entries) {
  std::vector<std::string> flags;
  flags.reserve(entries.size());
  for (const std::string& entry : entries) flags.push_back("--accept " + shell_word(entry));
  return join(flags, " ");
}

std::string describe_coarse(const std::vector<const Result*>& results) {
  Index count = 0;
  double error = 0;
  for (const Result* result : results) {
    if (result->verdict.status != Status::coarse) continue;
    ++count;
    for (const OutputSummary& output : result->verdict.outputs) error = std::max(error, output.relative_l2);
  }
  if (count == 0) return "";
  return fmt::format("{} coarse result{}, with a relative L2 error of {}{:.2g}", count, count == 1 ? "" : "s",
                     count == 1 ? "" : "up to ", error);
}

std::string describe_coarse(const Report& report) {
  std::vector<const Result*> results;
  results.reserve(report.results.size());
  for (const Result& result : report.results) results.push_back(&result);
  return describe_coarse(results);
}

std::vector<std::string> unchecked_lines(const Report& report) {
  std::vector<std::string> lines;
  for (const auto& [rule, count] : report.unchecked()) {
    if (count > 0) lines.push_back(fmt::format("in {} {}: {}", count, count == 1 ? "pass" : "passes", rule));
  }
  return lines;
}

std::vector<std::string> notes_of_passes(const Group& group) {
  std::vector<std::pair<std::string, Index>> notes(group.notes.begin(), group.notes.end());
  std::ranges::stable_sort(notes, std::greater(), &std::pair<std::string, Index>::second);
  std::vector<std::string> lines;
  for (const auto& [note, count] : notes) {
    if (count > 0) lines.push_back(fmt::format("{} {}: {}", count, count == 1 ? "pass" : "passes", note));
  }
  return lines;
}

std::vector<std::string> coverage_gaps(const Report& report, const std::string& kernel) {
  std::vector<std::string> gaps;
  const auto features = report.coverage.find(kernel);
  if (features == report.coverage.end()) return gaps;
  for (const auto& [feature, cases] : features->second) {
    if (cases == 0) gaps.push_back(feature);
  }
  // Single features say most, and the count of further pairs least.
  std::ranges::stable_sort(gaps, {}, [](const std::string& gap) {
    return gap.ends_with(further_pairs) ? 2 : gap.starts_with(pair_prefix) ? 1 : 0;
  });
  return gaps;
}

std::string ulp_bucket(std::size_t bucket) {
  if (bucket < 2) return std::to_string(bucket);
  return bucket < 20 ? fmt::format("{}-{}", 1 << (bucket - 1), (1 << bucket) - 1) : fmt::format("2^{}+", bucket - 1);
}

std::string describe_value(const Element& element) {
  const auto show = [&](double value) { return number(value, element.format); };
  const std::string range = element.low == element.high || element.low != element.low
                                ? show(element.low)
                                : fmt::format("[{}, {}]", show(element.low), show(element.high));
  if (!is_float(element.format)) return fmt::format("value {}, accepted {}", show(element.value()), range);
  if (std::isnan(element.value()) && std::isnan(element.low))
    return fmt::format("value nan (0x{:x}), where a NaN with other bits belongs", element.bits);
  const std::string distance =
      element.ulps ? fmt::format("{} ULP{} from", *element.ulps, *element.ulps == 1 ? "" : "s") : "against";
  return fmt::format("value {} (0x{:0{}x}), accepted {}, {} the reference {:.9g}", show(element.value()), element.bits,
                     2 * info(element.format).bytes, range, distance, element.expected);
}

std::string describe_pair(const ElementPair& pair, Format format) {
  // Sides of different formats can differ by less than the coarser one's digits show.
  if (pair.left != pair.right && number(pair.left, format) == number(pair.right, format)) format = Format::f64;
  return fmt::format("{}: A {}, B {}", pair.place, number(pair.left, format), number(pair.right, format));
}

std::vector<std::pair<std::string, std::string>> figures_of(const Difference& difference) {
  const auto brief = [](double value) { return fmt::format("{:.3g}", value); };
  return {{fmt::format("max {} ULPs", name(difference.format)), std::to_string(difference.ulps)},
          {"max absolute error", brief(difference.absolute)},
          {"max relative error", brief(difference.relative)},
          {"relative L2", brief(difference.relative_l2)},
          {"bias", brief(difference.bias)}};
}

std::string markup(std::string_view text) {
  std::string result;
  for (const char letter : printable(text)) {
    if (std::string_view("&<>\"'").find(letter) == std::string_view::npos) {
      result += letter;
    } else {
      result += fmt::format("&#{};", static_cast<int>(letter));
    }
  }
  return result;
}

std::string markup_lines(std::string_view text) {
  std::vector<std::string> lines = split(text, "\n");
  std::ranges::transform(lines, lines.begin(), markup);
  return join(lines, "\n");
}

}  // namespace radiance
