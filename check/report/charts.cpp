#include "charts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "digest.hpp"
#include "radiance/check/call_order.hpp"

namespace radiance {
namespace {

// From calm to alarming. Both get darker as they go, so they read without colour too.
constexpr std::array<std::string_view, 8> heat_colours{"#f1f4f8", "#fde9b8", "#fcca75", "#f8a04e",
                                                       "#ec6d3c", "#cf3e3e", "#98204b", "#54103f"};
constexpr std::array<std::string_view, 5> margin_colours{"#d6efe6", "#a5dbca", "#6dc0ad", "#3a9c93", "#1f6f78"};
constexpr std::string_view wrong_colour = "#d62839";
constexpr std::string_view coarse_colour = "#8a4fbf";
constexpr std::string_view bad_input_colour = "#f5a623";
constexpr std::string_view open_colour = "#aab2bf";
constexpr std::string_view unseen_colour = "#ece6da";
// Three fit side by side.
constexpr double chart_width = 256;
constexpr double chart_height = 128;

std::string label(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor, markup(text));
}

std::string box(double x, double y, double width, double height, std::string_view colour, std::string_view tip = "") {
  return fmt::format(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}">{}</rect>)", x, y, width,
                     height, colour, tip.empty() ? "" : "<title>" + markup(tip) + "</title>");
}

// An area with room for axes to its left and below it, and a legend under them.
class Plot {
 public:
  Plot(double width, double height) : width(width), height(height) {}

  void add(const std::string& shape) { body_ += shape; }

  /// Marks at most `most` of `count` positions, each at its middle.
  void axis(bool is_vertical, std::string_view title, Index count, Index most,
            const std::function<std::string(Index)>& name) {
    Index stride = 1;
    while (ceil_div(count, stride) > most) stride *= 2;
    for (Index i = 0; i < count; i += stride) {
      const double share = (static_cast<double>(i) + 0.5) / static_cast<double>(count);
      add(is_vertical ? label(-6, share * height + 4, "end", name(i))
                      : label(share * width, height + 15, "middle", name(i)));
    }
    add(is_vertical ? "<g transform=\"rotate(-90)\">" + label(-height / 2, -40, "middle", title) + "</g>"
                    : label(width / 2, height + 31, "middle", title));
  }

  void legend(std::string_view colour, std::string_view text) {
    add(box(legend_end_, height + 42, 10, 10, colour) + label(legend_end_ + 14, height + 51, "start", text));
    legend_end_ += 21 + 7.2 * static_cast<double>(text.size());
  }

  std::string svg(std::string_view title) const {
    return fmt::format(R"(<figure><figcaption>{0}</figcaption><svg role="img" aria-label="{0}" width="{1:.0f}" )"
                       R"(viewBox="-54 -14 {1:.0f} {2:.0f}">{3}</svg></figure>)",
                       markup(title), std::max(width + 10, legend_end_) + 54, height + 72, body_);
  }

  const double width;
  const double height;

 private:
  std::string body_;
  double legend_end_ = -40;
};

std::string decimal(Index value) { return std::to_string(value); }

std::string power_of_two(Index exponent) {
  if (exponent < 10) return decimal(1 << exponent);
  return exponent < 20 ? decimal(1 << (exponent - 10)) + "k" : "2^" + decimal(exponent);
}

// From `first`, each colour stands for twice the last, or for more if it must to reach the largest cell.
std::string map_chart(const CellMap& map, std::string_view title, int first) {
  if (map.cells.empty() || std::ssize(map.cells) != map.rows * map.columns) return "";
  double largest = 1;
  for (const double cell : map.cells) largest = std::isfinite(cell) ? std::max(largest, cell) : largest;
  constexpr int last = heat_colours.size() - 1;
  const double bits = std::max(1.0, std::ceil(std::log2(largest + 1) / (last - first + 1)));
  const auto shade = [&](double cell) {
    if (!std::isfinite(cell)) return last;
    return cell <= 0 ? 0 : std::clamp(first + static_cast<int>(std::log2(cell) / bits), first, last);
  };

  Plot plot(chart_width, chart_height);
  std::array<std::string, heat_colours.size()> paths;
  for (Index i = 0; i < std::ssize(map.cells); ++i) {
    if (shade(map.cells[i]) > 0)
      paths[shade(map.cells[i])] += fmt::format("M{} {}h1v1h-1z", i % map.columns, i / map.columns);
  }
  plot.add(box(0, 0, plot.width, plot.height, heat_colours[0]));
  plot.add(fmt::format(R"svg(<g shape-rendering="crispEdges" transform="scale({:.4f} {:.4f})">)svg",
                       plot.width / static_cast<double>(map.columns), plot.height / static_cast<double>(map.rows)));
  for (int i = 1; i <= last; ++i) {
    if (!paths[i].empty()) plot.add(fmt::format(R"(<path fill="{}" d="{}"/>)", heat_colours[i], paths[i]));
  }
  plot.add("</g>");
  plot.axis(true, map.row_label, map.row_extent, 8, decimal);
  const Index group = std::max<Index>(1, map.column_group);
  const Index across = map.column_extent / group;
  plot.axis(false, group > 1 ? map.column_label.substr(0, map.column_label.find(" x ")) : map.column_label, across,
            across > 100 ? 5 : 12, decimal);
  for (int i = 1; i <= last; ++i) {
    if (!paths[i].empty()) plot.legend(heat_colours[i], power_of_two((i - first) * static_cast<Index>(bits)) + "+");
  }
  return plot.svg(title);
}

// The distinct steps or layers, gathered into at most `most` bins.
class Bins {
 public:
  Bins(const std::set<Index>& values, Index most)
      : values_(values.begin(), values.end()), size_(ceil_div(std::ssize(values), most)) {}

  Index count() const { return ceil_div(std::ssize(values_), size_); }
  Index of(Index value) const { return (std::ranges::lower_bound(values_, value) - values_.begin()) / size_; }
  std::string name(Index bin) const { return values_[bin * size_] < 0 ? "-" : decimal(values_[bin * size_]); }

 private:
  std::vector<Index> values_;
  Index size_;
};

// Larger is worse: a pass is below 1, by its margin.
double severity(const Result& result) {
  if (result.verdict.is_broken()) return result.bad_input.empty() || result.other.empty() ? 4 : 3;
  if (!result.bad_input.empty()) return 3;
  if (result.verdict.status == Status::coarse) return 2.5;
  return result.verdict.status == Status::pass ? std::clamp(1 - result.verdict.margin, 0.0, 0.999) : 2;
}

std::string_view colour_of(double severity) {
  if (severity < 1) return margin_colours[static_cast<std::size_t>(severity * margin_colours.size())];
  return severity == 4 ? wrong_colour : severity == 3 ? bad_input_colour : severity > 2 ? coarse_colour : open_colour;
}

}  // namespace

std::string ulp_map_chart(const CellMap& map) { return map_chart(map, "Largest error, in ULPs", 1); }
std::string fault_map_chart(const CellMap& map) { return map_chart(map, "Wrong elements", 5); }

std::string ulp_histogram_chart(const std::vector<Index>& histogram) {
  if (histogram.empty() || std::ranges::max(histogram) == 0) return "";
  Index bars = std::ssize(histogram);
  while (histogram[bars - 1] == 0) --bars;
  Plot plot(chart_width, chart_height);
  const Index places = std::max<Index>(bars, 6);
  const double pitch = plot.width / static_cast<double>(places);
  const double top = std::log1p(static_cast<double>(std::ranges::max(histogram)));
  for (Index bar = 0; bar < bars; ++bar) {
    if (histogram[bar] == 0) continue;
    const double height = plot.height * std::log1p(static_cast<double>(histogram[bar])) / top;
    const double middle = (static_cast<double>(bar) + 0.5) * pitch;
    plot.add(box(middle - 0.42 * pitch, plot.height - height, 0.84 * pitch, height, bar == 0 ? "#6dc0ad" : "#5b7fb5",
                 fmt::format("{} ULPs: {} elements", ulp_bucket(bar), histogram[bar])));
    if (places <= 6) plot.add(label(middle, plot.height - height - 3, "middle", decimal(histogram[bar])));
  }
  plot.add(box(0, plot.height, plot.width, 1, open_colour));
  plot.axis(false, "ULPs, from", places, 9, [](Index bar) { return bar == 0 ? "0" : power_of_two(bar - 1); });
  plot.axis(true, "elements, log scale", 0, 1, decimal);
  return plot.svg("ULP histogram");
}

std::string timeline_chart(const Report& report) {
  std::set<Index> step_values;
  std::set<Index> layer_values = report.layers;
  for (const Result& result : report.results) {
    const CallOrder moment(result.meta);
    if (moment.step < 0) continue;
    step_values.insert(moment.step);
    layer_values.insert(moment.layer);
  }
  if (step_values.empty()) return "";
  const Bins steps(step_values, 96);
  const Bins layers(layer_values, 64);
  std::map<std::pair<Index, Index>, const Result*> worst;
  for (const Result& result : report.results) {
    const CallOrder moment(result.meta);
    if (moment.step < 0) continue;
    const Result*& kept = worst[{steps.of(moment.step), layers.of(moment.layer)}];
    if (kept == nullptr || severity(result) > severity(*kept)) kept = &result;
  }

  const double across = std::min(150.0, 900.0 / static_cast<double>(steps.count()));
  const double down = std::clamp(320.0 / static_cast<double>(layers.count()), 7.0, 15.0);
  Plot plot(across * static_cast<double>(steps.count()), down * static_cast<double>(layers.count()));
  const bool comparison = is_comparison(report);
  const auto draw = [&](Index step, Index layer, std::string_view colour, const std::string& tip) {
    plot.add(
        box(static_cast<double>(step) * across, static_cast<double>(layer) * down, across - 1, down - 1, colour, tip));
  };
  bool has_gaps = false;
  for (Index step = 0; step < steps.count(); ++step) {
    for (Index layer = *layer_values.begin() < 0 ? 1 : 0; layer < layers.count(); ++layer) {
      if (worst.contains({step, layer})) continue;
      has_gaps = true;
      draw(step, layer, unseen_colour,
           fmt::format("step {}, layer {}: no captures", steps.name(step), layers.name(layer)));
    }
  }
  for (const auto& [cell, result] : worst) {
    const bool has_margin = result->verdict.status == Status::pass && !comparison;
    draw(cell.first, cell.second, colour_of(severity(*result)),
         fmt::format("{}: {}{}", call_name(*result), status_word(*result),
                     has_margin ? fmt::format(", margin {:.0f}%", 100 * result->verdict.margin) : ""));
  }
  plot.axis(true, "layer", layers.count(), 16, [&](Index bin) { return layers.name(bin); });
  plot.axis(false, "step", steps.count(), 24, [&](Index bin) { return steps.name(bin); });
  if (comparison) plot.legend(margin_colours[0], "match");
  for (std::size_t i = 0; !comparison && i < margin_colours.size(); ++i)
    plot.legend(margin_colours[i], fmt::format("{}-{}%", 80 - 20 * i, 100 - 20 * i));
  plot.legend(wrong_colour, comparison ? "differ on the same inputs" : "failed");
  plot.legend(bad_input_colour, comparison ? "inputs differ" : "bad input");
  if (report.count(Status::coarse) > 0) plot.legend(coarse_colour, "coarse");
  plot.legend(open_colour, "nothing shown");
  if (has_gaps) plot.legend(unseen_colour, "no captures");
  return plot.svg(comparison ? "Divergence by layer and step" : "Least margin by layer and step");
}

}  // namespace radiance
