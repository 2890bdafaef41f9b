#include "fills.hpp"

#include <cmath>

namespace radiance::ops {
namespace {

double power_of_two(Random& random, Index least, Index most) {
  return std::ldexp(1.0, static_cast<int>(random.between(least, most)));
}

// The unit of a group's values: its own, unless one scale serves the whole tensor.
double draw_unit(Draw& draw, bool is_shared) {
  Random shared = draw.shared.fork("unit");
  const bool is_large = draw.settings.at("values") == "large" && draw.settings.at("dtype") != "f16";
  return power_of_two(is_shared ? shared : draw.random, -8, is_large ? 12 : 2);
}

// Halfway between two neighbouring codes, or the input's next value on either side.
double near_midpoint(Draw& draw, Format codes, double unit) {
  const auto top = static_cast<Index>(encode(codes, largest_finite(codes)));
  const Index below = draw.random.between(0, top - 1);
  const double midpoint = unit * (decode(codes, below) + decode(codes, below + 1)) / 2;
  return draw.random.sign() * (midpoint + ulp(draw.format, midpoint) * draw.random.pick<double>({0, 0, -1, 1}));
}

// Zeros, a largest value from 1e-6 down to subnormal, or an outlier beside which the rest round to either zero.
void make_hostile(Draw& draw, std::span<double> group, double& largest, bool is_first) {
  // Unless all is zero, the first group keeps its size, so that some code tells right from wrong.
  const Index kind = draw.shared.fork("zeros").chance(0.03) ? 0
                     : is_first                             ? draw.random.between(3, 4)
                                                            : draw.random.pick<Index>({0, 0, 1, 1, 2, 3, 3, 4, 4, 4});
  const double factor = kind == 0   ? 0
                        : kind == 1 ? 0x1p-20 * power_of_two(draw.random, -20, 0)
                        : kind == 2 ? smallest_normal(draw.format) * power_of_two(draw.random, -4, 4)
                        : kind == 3 ? 0x1p-18
                                    : 1;
  const double kept = largest;
  for (double& value : group) value *= factor;
  if (kind == 3) largest = kept;
}

}  // namespace

Index group_channels(const Settings& params) {
  const std::string& group = params.at("group");
  return group == "token" || group == "tensor" ? 0 : parse_integer(group, "group");
}

Format codes_format(const Settings& settings) { return parse_format(settings.at("codes_dtype")).value(); }

void fill_quantized_values(Draw& draw, std::span<double> row) {
  const Format codes = codes_format(draw.settings);
  const bool is_shared = draw.settings.at("group") == "tensor" || draw.settings.at("static_scale") == "yes";
  const Index channels = group_channels(draw.settings) > 0 ? group_channels(draw.settings) : std::ssize(row);
  const fills::Regime regime = fills::regime(draw);
  const bool ends_with_peak = is_shared && std::to_string(draw.index[0] + 1) == draw.settings.at("tokens") &&
                              draw.shared.fork("peak").chance(0.5);
  for (Index first = 0; first < std::ssize(row); first += channels) {
    const std::span<double> group = row.subspan(first, channels);
    const double unit = draw_unit(draw, is_shared);
    // It may lie in any lane, and often in the last.
    double& largest = group[draw.random.chance(0.25) ? channels - 1 : draw.random.between(0, channels - 1)];
    if (regime == fills::Regime::exact) {
      // The scale comes to `unit` by most rules, so the quotients are exact and show the tie rule.
      for (double& value : group) value = near_midpoint(draw, codes, unit);
      largest = draw.random.sign() * unit * largest_finite(codes);
      continue;
    }
    for (double& value : group) value = 32 * unit * draw.random.normal();
    largest = draw.random.sign() * 32 * unit * (ends_with_peak ? 40 : draw.random.uniform(3.5, 30));
    if (regime == fills::Regime::hostile) make_hostile(draw, group, largest, first == 0 && draw.index[0] == 0);
  }
}

Fill fill_static_scale(bool is_fused) {
  return [=](Draw& draw, std::span<double> row) {
    const bool is_global = draw.settings.at("scale_rule") == "nvfp4";
    const int top = std::ilogb(largest_finite(codes_format(draw.settings)));
    const double unit =
        is_fused ? power_of_two(draw.random, is_global ? -6 : -top, is_global ? -2 : 2 - top) : draw_unit(draw, true);
    const bool is_exact = fills::regime(draw) == fills::Regime::exact;
    row[0] = (is_global ? 1 / unit : unit) * (is_exact ? 1 : draw.random.uniform(0.2, 1));
  };
}

}  // namespace radiance::ops
