#include <fmt/format.h>

#include <algorithm>

#include "charts.hpp"
#include "digest.hpp"
#include "unseen.hpp"

namespace radiance {
namespace {

constexpr std::string_view page_start = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>radiance-diff report</title>
<style>
body { font: 14px/1.5 system-ui, sans-serif; color: #1d2533; background: #f4f6f9; margin: 0 auto; padding: 20px;
       max-width: 1040px; overflow-wrap: anywhere }
header { display: flex; flex-wrap: wrap; align-items: baseline; gap: 4px 14px }
h1 { font-size: 22px; margin: 0 }
h2 { font-size: 16px; margin: 24px 0 8px }
h3 { font-size: 14px; margin: 12px 0 0 }
p { margin: 4px 0 }
section, details { background: #fff; border: 1px solid #dde2ea; border-radius: 8px; padding: 12px 16px; margin: 10px 0 }
summary { cursor: pointer }
.lead { border-left: 5px solid #d62839 }
.lead h2 { margin: 0 0 4px; font-size: 18px }
.status { font-size: 12px; font-weight: 700; text-transform: uppercase; border-radius: 4px; padding: 2px 8px;
          white-space: nowrap; color: #6b4a00; background: #fdeec6 }
.pass { color: #0d5c4a; background: #d6efe6 }
.fail, .crashed { color: #fff; background: #d62839 }
.coarse { color: #fff; background: #8a4fbf }
.lead.mild { border-left-color: #8a4fbf }
.quiet, figcaption, th, dt { color: #5a6577; font-weight: 400 }
code, pre { font: 12.5px/1.5 ui-monospace, monospace; white-space: pre-wrap; margin: 0 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 14px; margin: 6px 0 }
dd { margin: 0; white-space: pre-wrap }
.charts { display: flex; flex-wrap: wrap; gap: 0 16px }
figure { margin: 6px 0 0; max-width: 100% }
svg { max-width: 100%; display: block }
svg text { font-size: 11px; fill: #5a6577 }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: 5px 14px 5px 0; vertical-align: top }
td { border-top: 1px solid #e9edf2; overflow-wrap: break-word }
td code { overflow-wrap: anywhere }
td:first-child { width: 1% }
meter { width: 70px; margin-right: 6px }
</style></head><body>
)";

std::string badge(Status status, std::string_view word) {
  return fmt::format(R"(<span class="status {}">{}</span>)", name(status), word);
}

std::string badge(const Result& result) { return badge(result.verdict.status, status_word(result)); }
std::string code(std::string_view text) { return text.empty() ? "" : "<code>" + markup(text) + "</code>"; }

std::string entry(std::string_view term, const std::string& html) {
  return html.empty() ? "" : fmt::format("<dt>{}</dt><dd>{}</dd>", markup(term), html);
}

std::string row(const std::vector<std::string>& cells) { return "<tr><td>" + join(cells, "<td>") + "\n"; }

std::string table(const std::vector<std::string>& titles, const std::string& rows) {
  return fmt::format("<table><tr><th>{}\n{}</table>", join(titles, "<th>"), rows);
}

std::string panel(std::string_view title, const std::string& figures, const std::string& charts) {
  return fmt::format(R"(<h3>{} <span class="quiet">{}</span></h3><div class="charts">{}</div>)", markup(title),
                     markup(figures), charts);
}

std::string title_of(const Result& result) { return result.kernel.empty() ? call_name(result) : result.kernel; }

std::string facts(const Result& result) {
  const Verdict& verdict = result.verdict;
  std::string html = entry(!result.other.empty() ? "A"
                           : result.recorded     ? "file"
                                                 : "case",
                           code(result.subject)) +
                     entry("B", code(result.other));
  for (const Finding& finding : verdict.findings) {
    std::string text = markup_lines(finding.summary);
    if (finding.worst)
      text += fmt::format("<br>worst: {}<br>{}", markup(finding.worst->place), code(describe_value(*finding.worst)));
    html += entry(finding.operand.empty() ? finding.kind : finding.operand, text);
  }
  if (result.other.empty()) html += entry("bad input", markup(result.bad_input));
  for (const std::string& note : verdict.notes) html += entry("note", markup(note));
  if (!verdict.accept.empty()) html += entry("passes with", code(accept_flags({verdict.accept})));
  if (result.shrunk) html += entry("shrunk", code(result.shrunk->line));
  return "<dl>" + html + entry("rerun", code(result.rerun)) + "</dl>";
}

std::string pictures(const Result& result) {
  const Verdict& verdict = result.verdict;
  std::string html;
  for (const OutputSummary& output : verdict.outputs) {
    std::string charts;
    for (const Finding& finding : verdict.findings) {
      if (finding.operand == output.operand) charts += fault_map_chart(finding.map);
    }
    charts += ulp_map_chart(output.heat) + ulp_histogram_chart(output.ulp_histogram);
    html += panel(output.operand,
                  fmt::format("{} elements, relative L2 error {:.3g}", output.checked, output.relative_l2), charts);
  }
  for (const Difference& difference : result.differences) {
    if (difference.differing == 0) continue;
    std::vector<std::string> figures;
    for (const auto& [label, value] : figures_of(difference)) figures.push_back(label + " " + value);
    if (difference.worst) figures.push_back("worst at " + describe_pair(*difference.worst, difference.format));
    html += panel(difference.name, join(figures, ", "),
                  ulp_map_chart(difference.heat) + ulp_histogram_chart(difference.ulp_histogram));
  }
  return html;
}

std::string card(const Result& result, bool is_open) {
  const Verdict& verdict = result.verdict;
  std::string basis = verdict.recipe.empty() ? "" : fmt::format("{}, recipe {}", name(verdict.basis), verdict.recipe);
  if (verdict.status == Status::pass && !basis.empty()) basis += fmt::format(", margin {:.0f}%", 100 * verdict.margin);
  return fmt::format("<details{}><summary>{} <b>{}</b> <span class=\"quiet\">{}</span></summary>{}{}</details>\n",
                     is_open ? " open" : "", badge(result), markup(title_of(result)), markup(basis), facts(result),
                     pictures(result));
}

std::string header(const Report& report) {
  constexpr std::array<std::string_view, 4> words{"pass", "fail", "unreadable input", "incomplete"};
  constexpr std::array statuses{Status::pass, Status::fail, Status::unreadable, Status::inconclusive};
  const bool is_only_coarse = report.exit_code() == 1 && counts_of(report).wrong() == 0;
  std::string html = fmt::format(
      "<header><h1>radiance-diff</h1>{}<span>{}</span><span class=\"quiet\">{}</span></header>\n",
      is_only_coarse ? badge(Status::coarse, "coarse") : badge(statuses[report.exit_code()], words[report.exit_code()]),
      totals(counts_of(report), is_comparison(report)), markup(report.device));
  if (const std::optional<Lead> lead = lead_of(report)) {
    html += fmt::format("<section class=\"lead{}\"><h2>{}</h2><dl>{}{}{}{}</dl></section>\n",
                        is_only_coarse ? " mild" : "", markup(lead->title), entry("where", markup(lead->where)),
                        entry("cause", markup(lead->cause)), entry("source", markup(lead->source)),
                        entry("first wrong kernel", lead->first_wrong ? markup(call_name(*lead->first_wrong)) : ""));
  }
  std::string remarks = entry("scope", markup(describe_unseen(report)));
  if (report.exit_code() == 3) remarks += entry("incomplete", markup(join(report.shortfalls(), "; ")));
  for (const std::string& line : unchecked_lines(report)) remarks += entry("unchecked", markup(line));
  if (const std::string coarse = describe_coarse(report); !coarse.empty())
    remarks += entry("coarse", markup(coarse) + ". To let that pass, add " + code(accept_flags(report.to_accept())));
  for (const std::string& note : report.notes) remarks += entry("note", markup(note));
  return html + (remarks.empty() ? "" : "<section><dl>" + remarks + "</dl></section>\n");
}

std::string overview(const Report& report, const std::vector<Group>& groups) {
  const bool comparison = is_comparison(report);
  std::string rows;
  std::string gaps;
  std::string notes;
  for (const Group& group : groups) {
    const std::string margin = group.bases.empty() || comparison
                                   ? ""
                                   : fmt::format(R"(<meter value="{:.2f}"></meter>{:.0f}%, {})", group.margin,
                                                 100 * group.margin, basis_names(group));
    rows += row({badge(group.status(), group.status() == Status::inconclusive ? "none" : name(group.status())),
                 markup(group.name), totals(group.counts, comparison), margin});
    for (const std::string& note : notes_of_passes(group)) notes += entry(group.name, markup(note));
    gaps += entry(group.name, markup(join(coverage_gaps(report, group.name), "; ")));
  }
  std::string html = "<h2>Summary</h2><section>" + table({"", "", "results", comparison ? "" : "least margin"}, rows);
  if (!notes.empty()) html += "</section><h2>Notes on passes</h2><section><dl>" + notes + "</dl>";
  if (!gaps.empty()) html += "</section><h2>Not covered by a passing case</h2><section><dl>" + gaps + "</dl>";
  return html + "</section>\n";
}

// Of each group, the pass with the least margin among those that have pictures.
std::string closest_passes(const std::vector<Group>& groups, bool opens_first) {
  std::string html;
  for (const Group& group : groups) {
    const Result* closest = nullptr;
    for (const Result* result : group.results) {
      const Verdict& verdict = result->verdict;
      const bool has_pictures = std::ranges::any_of(result->differences, &Difference::differing) ||
                                (!verdict.outputs.empty() && !verdict.outputs.front().ulp_histogram.empty());
      if (verdict.status != Status::pass || !has_pictures) continue;
      if (closest == nullptr || verdict.margin < closest->verdict.margin) closest = result;
    }
    if (closest != nullptr) html += card(*closest, opens_first && html.empty());
  }
  return html.empty() ? "" : "<h2>The closest passes</h2>" + html;
}

std::string listing(std::string_view title, const std::vector<const Result*>& results, bool is_open) {
  if (results.empty()) return "";
  std::string rows;
  for (const Result* result : results) {
    const Verdict& verdict = result->verdict;
    std::vector<std::string> remarks;
    if (!verdict.findings.empty())
      remarks.push_back(verdict.findings.front().operand + ": " + verdict.findings.front().summary);
    if (!result->bad_input.empty()) remarks.push_back(result->bad_input);
    remarks.insert(remarks.end(), verdict.notes.begin(), verdict.notes.end());
    rows += row({badge(*result), markup(title_of(*result)), code(result->subject), markup(join(remarks, "; "))});
  }
  return fmt::format("<details{}><summary>{} ({})</summary><table>{}</table></details>\n", is_open ? " open" : "",
                     title, results.size(), rows);
}

}  // namespace

std::string to_html(const Report& report) {
  std::string html = std::string(page_start) + header(report);
  if (const std::string timeline = timeline_chart(report); !timeline.empty())
    html += "<section>" + timeline + "</section>\n";
  Index drawn = 0;
  std::vector<const Result*> undrawn, fed, coarse, open, passed;
  for (const Result& result : report.results) {
    if (result.verdict.is_broken() && drawn < most_failures_drawn) {
      html += card(result, drawn++ == 0);
    } else if (result.verdict.is_broken()) {
      undrawn.push_back(&result);
    } else if (!result.bad_input.empty()) {
      fed.push_back(&result);
    } else if (result.verdict.status == Status::coarse) {
      coarse.push_back(&result);
    } else if (result.verdict.status != Status::pass) {
      open.push_back(&result);
    } else if (result.recorded) {
      passed.push_back(&result);
    }
  }
  const std::vector<Group> groups = groups_of(report);
  html += listing("Further failures", undrawn, false) + listing("Given bad input", fed, fed.size() <= 10);
  if (!coarse.empty()) html += card(*coarse.front(), drawn++ == 0) + listing("Coarse", coarse, false);
  html += overview(report, groups) + closest_passes(groups, drawn == 0);
  html += listing("Unreadable, inconclusive or declined", open, report.exit_code() > 1);
  return html + listing("Passed", passed, false) + "</body></html>\n";
}

}  // namespace radiance
