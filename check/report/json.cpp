#include <cmath>
#include <nlohmann/json.hpp>

#include "radiance/check/report.hpp"

namespace radiance {
namespace {

using Json = nlohmann::ordered_json;

// JSON has no NaN or infinity.
Json real(double value) {
  return std::isfinite(value) ? Json(value) : Json(std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf");
}

Json json_of(const Element& element) {
  return {{"index", element.index},
          {"place", element.place},
          {"dtype", name(element.format)},
          {"bits", element.bits},
          {"value", real(element.value())},
          {"expected", real(element.expected)},
          {"low", real(element.low)},
          {"high", real(element.high)},
          {"ulps", element.ulps ? Json(*element.ulps) : Json()}};
}

Json json_of(const Verdict& verdict) {
  Json json{{"status", name(verdict.status)}, {"basis", name(verdict.basis)}, {"recipe", verdict.recipe},
            {"margin", verdict.margin},       {"findings", Json::array()},    {"outputs", Json::array()},
            {"notes", verdict.notes}};
  for (const Finding& finding : verdict.findings) {
    json["findings"].push_back({{"kind", finding.kind},
                                {"operand", finding.operand},
                                {"summary", finding.summary},
                                {"basis", name(finding.basis)},
                                {"count", finding.count},
                                {"worst", finding.worst ? json_of(*finding.worst) : Json()}});
  }
  for (const OutputSummary& output : verdict.outputs) {
    json["outputs"].push_back({{"operand", output.operand},
                               {"checked", output.checked},
                               {"misrounded", output.misrounded},
                               {"unbounded", output.unbounded},
                               {"ulps", output.ulps},
                               {"relative_l2", real(output.relative_l2)},
                               {"margin", output.margin}});
  }
  return json;
}

}  // namespace

std::string to_json(const Report& report) {
  Json json{{"ok", report.ok()}, {"exit_code", report.exit_code()}, {"device", report.device}};
  for (const Status status :
       {Status::pass, Status::fail, Status::crashed, Status::inconclusive, Status::declined, Status::unreadable}) {
    json["counts"][std::string(name(status))] = report.count(status);
  }
  json["results"] = Json::array();
  for (const Result& result : report.results) {
    Json entry{{"op", result.op}, {"kernel", result.kernel}, {result.recorded ? "path" : "case", result.subject}};
    entry.update(json_of(result.verdict));
    if (result.shrunk) entry["shrunk"] = {{"case", result.shrunk->line}, {"verdict", json_of(result.shrunk->verdict)}};
    if (!result.rerun.empty()) entry["rerun"] = result.rerun;
    if (!result.meta.empty()) entry["meta"] = result.meta;
    json["results"].push_back(std::move(entry));
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace radiance
