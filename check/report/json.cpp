// Reports as JSON. Each struct's fields are listed once, for both writing and reading.
#include "radiance/check/json.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "radiance/core/error.hpp"
#include "unseen.hpp"

namespace radiance {
namespace {

using Json = nlohmann::ordered_json;
// The ordered kind copies its members by recursion as it grows, so deeply nested text would overflow the stack.
using Parsed = nlohmann::json;

constexpr Index report_version = 1;
constexpr std::array statuses{Status::pass,         Status::fail,     Status::coarse,    Status::crashed,
                              Status::inconclusive, Status::declined, Status::unreadable};
constexpr std::array bases{Basis::exact, Basis::proven, Basis::statistical};

/// T, with or without const.
template <class Value, class T>
concept Is = std::same_as<std::remove_const_t<Value>, T>;

// `io` has three kinds of field: those always there, those left out when empty, and those derived from others.
void fields(auto& io, Is<Element> auto& element) {
  io("index", element.index);
  io("place", element.place);
  io("dtype", element.format);
  io("bits", element.bits);
  io.derived("value", element.value());
  io("expected", element.expected);
  io("low", element.low);
  io("high", element.high);
  io("ulps", element.ulps);
}

void fields(auto& io, Is<CellMap> auto& map) {
  io("row_label", map.row_label);
  io("column_label", map.column_label);
  io("row_extent", map.row_extent);
  io("column_extent", map.column_extent);
  io("rows", map.rows);
  io("columns", map.columns);
  io("cells", map.cells);
  const auto is_side = [](Index cells, Index extent) {
    return cells >= 1 && cells <= CellMap::largest_side && extent >= cells && extent <= Index{1} << 48;
  };
  io.require(is_side(map.rows, map.row_extent) && is_side(map.columns, map.column_extent) &&
                 std::ssize(map.cells) == map.rows * map.columns,
             "the cells of a map do not match its sides");
}

void fields(auto& io, Is<Finding> auto& finding) {
  io("kind", finding.kind);
  io("operand", finding.operand);
  io("summary", finding.summary);
  io("basis", finding.basis);
  io("count", finding.count);
  io("worst", finding.worst);
  io.optional("map", finding.map, !finding.map.cells.empty());
}

void fields(auto& io, Is<OutputSummary> auto& output) {
  io("operand", output.operand);
  io("checked", output.checked);
  io("misrounded", output.misrounded);
  io("unbounded", output.unbounded);
  io("ulps", output.ulps);
  io("relative_l2", output.relative_l2);
  io("margin", output.margin);
  io.optional("heat", output.heat, !output.heat.cells.empty());
  io.optional("ulp_histogram", output.ulp_histogram, !output.ulp_histogram.empty());
}

void fields(auto& io, Is<Verdict> auto& verdict) {
  io("status", verdict.status);
  io("basis", verdict.basis);
  io("recipe", verdict.recipe);
  io("margin", verdict.margin);
  io("findings", verdict.findings);
  io("outputs", verdict.outputs);
  io("notes", verdict.notes);
  io.optional("marks", verdict.marks, !verdict.marks.empty());
  io.optional("unchecked", verdict.unchecked, !verdict.unchecked.empty());
  io.optional("accept", verdict.accept, !verdict.accept.empty());
  io.require(!verdict.is_wrong() || !verdict.findings.empty(), "a failure has no findings");
}

void fields(auto& io, Is<Shrunk> auto& shrunk) {
  io("case", shrunk.line);
  io("verdict", shrunk.verdict);
}

void fields(auto& io, Is<ElementPair> auto& pair) {
  io("index", pair.index);
  io("place", pair.place);
  io("left", pair.left);
  io("right", pair.right);
}

void fields(auto& io, Is<Difference> auto& difference) {
  io("name", difference.name);
  io("mismatch", difference.mismatch);
  io("dtype", difference.format);
  io("compared", difference.compared);
  io("differing", difference.differing);
  io("beyond_limit", difference.beyond_limit);
  io("nan_mismatches", difference.nan_mismatches);
  io("ulps", difference.ulps);
  io("absolute", difference.absolute);
  io("relative", difference.relative);
  io("relative_l2", difference.relative_l2);
  io("bias", difference.bias);
  io("first", difference.first);
  io("worst", difference.worst);
  io("ulp_histogram", difference.ulp_histogram);
  io.optional("heat", difference.heat, !difference.heat.cells.empty());
}

void fields(auto& io, Is<Result> auto& result) {
  io("op", result.op);
  io("kernel", result.kernel);
  io.optional("recorded", result.recorded, result.recorded);
  io(result.recorded ? "path" : "case", result.subject);
  fields(io, result.verdict);
  io.optional("shrunk", result.shrunk, result.shrunk.has_value());
  io.optional("rerun", result.rerun, !result.rerun.empty());
  io.optional("meta", result.meta, !result.meta.empty());
  io.optional("bad_input", result.bad_input, !result.bad_input.empty());
  io.optional("other", result.other, !result.other.empty());
  io.optional("differences", result.differences, !result.differences.empty());
}

void fields(auto& io, Is<Shard> auto& shard) {
  io("index", shard.index);
  io("count", shard.count);
  io("run", shard.run);
  io.require(shard.index >= 1 && shard.index <= shard.count, "the shard's index is not from 1 to its count");
}

// All but the results, which are many and so are written one at a time.
void fields(auto& io, Is<Report> auto& report) {
  io.derived("report_version", report_version);
  io.derived("ok", report.ok());
  io.derived("exit_code", report.exit_code());
  io("device", report.device);
  Json counts;
  for (const Status status : statuses) counts[std::string(name(status))] = report.count(status);
  io.derived("counts", counts);
  if (const Result* bad = first_bad_call(report)) io.derived("first_bad_call", bad->subject);
  io("shard", report.shard);
  io("coverage", report.coverage);
  io.derived("shortfalls", report.shortfalls());
  io.derived("unchecked", report.unchecked());
  io.derived("accept", report.to_accept());
  io.optional("notes", report.notes, true);
  io.optional("cut_short", report.is_cut_short, report.is_cut_short);
  if (report.not_seen) io.derived("scope", describe_unseen(report));
  io.optional("not_seen", report.not_seen, report.not_seen.has_value());
  io.optional("layers", report.layers, !report.layers.empty());
}

template <class T>
concept Named = std::is_enum_v<T>;
template <class T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;
template <class T>
concept List = std::same_as<T, std::vector<typename T::value_type>>;
template <class T>
concept Native =
    std::integral<T> || std::same_as<T, std::string> || std::same_as<T, Json> || requires { typename T::key_type; };

struct Writer {
  Json json = Json::object();

  void operator()(const char* key, const auto& value) { json[key] = write(value); }
  void derived(const char* key, const auto& value) { (*this)(key, value); }
  void optional(const char* key, const auto& value, bool is_set) {
    if (is_set) (*this)(key, value);
  }
  void require(bool /*holds*/, const char* /*complaint*/) {}

  template <class T>
  static Json write(const T& value) {
    if constexpr (std::same_as<T, double>) {
      // JSON has no NaN or infinity. Maps are mostly whole numbers, which need no ".0".
      if (!std::isfinite(value)) return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
      const bool is_count = !std::signbit(value) && value < 0x1p53 && value == std::floor(value);
      return is_count ? Json(static_cast<Index>(value)) : Json(value);
    } else if constexpr (Native<T>) {
      return value;
    } else if constexpr (Named<T>) {
      return name(value);
    } else if constexpr (Optional<T>) {
      return value ? write(*value) : Json();
    } else if constexpr (List<T>) {
      Json list = Json::array();
      for (const auto& item : value) list.push_back(write(item));
      return list;
    } else {
      Writer writer;
      fields(writer, value);
      return std::move(writer.json);
    }
  }
};

template <class Enum, std::size_t Count>
Enum named(const Parsed& json, const std::array<Enum, Count>& values) {
  for (const Enum value : values) {
    if (json.get<std::string>() == name(value)) return value;
  }
  throw InputError(fmt::format("'{}' is no status or basis", json.get<std::string>()));
}

struct Reader {
  const Parsed& json;

  void operator()(const char* key, auto& value) {
    if (!json.contains(key)) throw InputError(fmt::format("the field '{}' is missing", key));
    read(json[key], value);
  }
  void derived(const char* /*key*/, const auto& /*value*/) {}
  void optional(const char* key, auto& value, bool /*is_set*/) {
    if (json.contains(key)) (*this)(key, value);
  }
  static void require(bool holds, const char* complaint) {
    if (!holds) throw InputError(complaint);
  }

  static void read(const Parsed& source, double& value) {
    const std::string word = source.is_string() ? source.get<std::string>() : "";
    value = word == "nan" ? NAN : word == "inf" ? INFINITY : word == "-inf" ? -INFINITY : source.get<double>();
  }
  static void read(const Parsed& source, Status& value) { value = named(source, statuses); }
  static void read(const Parsed& source, Basis& value) { value = named(source, bases); }
  static void read(const Parsed& source, Format& value) {
    const std::optional<Format> format = parse_format(source.get<std::string>());
    if (!format) throw InputError(fmt::format("'{}' is no dtype", source.get<std::string>()));
    value = *format;
  }
  template <class T>
  static void read(const Parsed& source, T& value) {
    if constexpr (Native<T>) {
      source.get_to(value);
    } else if constexpr (Optional<T>) {
      if (!source.is_null()) read(source, value.emplace());
    } else if constexpr (List<T>) {
      for (const Parsed& item : source.get_ref<const Parsed::array_t&>()) read(item, value.emplace_back());
    } else {
      Reader reader{source};
      fields(reader, value);
    }
  }
};

std::string compact(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

void parse(std::string_view text, const std::function<void(Reader)>& read) {
  try {
    read({Parsed::parse(text)});
  } catch (const Parsed::exception& error) {
    throw InputError(error.what());
  }
}

}  // namespace

// One line per field and per result: small, yet fit for grep and diff.
std::string to_json(const Report& report) {
  std::string text = "{\n";
  const Json head = Writer::write(report);
  for (const auto& [key, value] : head.items()) text += fmt::format("  \"{}\": {},\n", key, compact(value));
  text += "  \"results\": [";
  for (const Result& result : report.results)
    text += (&result == report.results.data() ? "\n    " : ",\n    ") + to_json(result);
  text += "\n  ]\n}\n";
  return text;
}

std::string to_json(const Result& result) { return compact(Writer::write(result)); }

Report report_from_json(std::string_view text) {
  Report report;
  parse(text, [&](Reader reader) {
    if (const Index version = reader.json.value("report_version", report_version); version != report_version)
      throw InputError(fmt::format("its report_version is {}, but this program reads {}", version, report_version));
    fields(reader, report);
    reader("results", report.results);
  });
  return report;
}

Result result_from_json(std::string_view text) {
  Result result;
  parse(text, [&](Reader reader) { fields(reader, result); });
  return result;
}

}  // namespace radiance
