#include "radiance/reference/fills.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace radiance::fills {
namespace {

// One kind of hostility per case, the same for all operands, so that their values work together.
enum class Hostility : std::uint8_t {
  outliers,
  one_sign,
  cancelling_pairs,
  cancelling_halves,
  wide_range,
  sparse,
  tiny,
  huge
};

Hostility hostility(const Draw& draw) { return static_cast<Hostility>(draw.shared.fork("hostility").between(0, 7)); }

double power_of_two(Index exponent) { return std::bit_cast<double>((exponent + 1023) << 52); }

// Up to 15, so that products pass 8 bits and sums of 50,000 still fit in 24.
void fill_exact(Draw& draw, std::span<double> row, double scale) {
  const double unit = power_of_two(std::ilogb(scale) - draw.operand.between(2, 4));
  for (double& value : row) value = unit * static_cast<double>(draw.random.between(-15, 15));
}

// Repeats a value `distance` places on; a weight repeats it negated, so that the two products cancel.
void repeat(std::span<double> row, std::size_t distance, bool negate) {
  for (std::size_t i = 0; i + distance < row.size(); ++i) {
    if (i / distance % 2 == 0) row[i + distance] = negate ? -row[i] : row[i];
  }
}

void make_hostile(Draw& draw, std::span<double> row, bool is_weight, Index reach) {
  Random& random = draw.random;
  const auto each = [&](auto change) {
    for (double& value : row) value = change(value);
  };
  const auto magnitude = [](double value) { return std::abs(value); };
  const Hostility kind = hostility(draw);
  // The first row is never all zero or cancelled, so that some output always tells right from wrong.
  const bool cancels = kind == Hostility::cancelling_pairs || kind == Hostility::cancelling_halves;
  const bool is_first = std::ranges::count(draw.index, 0) == std::ssize(draw.index);
  if (is_first && (kind == Hostility::sparse || (is_weight && cancels))) return;
  switch (kind) {
    case Hostility::outliers:
      return each(
          [&](double value) { return random.chance(0.02) ? value * power_of_two(random.between(3, 6)) : value; });
    case Hostility::one_sign:
      return each(magnitude);
    case Hostility::cancelling_pairs:
      each(magnitude);
      return repeat(row, 1, is_weight);
    case Hostility::cancelling_halves:
      each(magnitude);
      return repeat(row, std::max<std::size_t>(row.size() / 2, 1), is_weight);
    case Hostility::wide_range:
      return each([&, factor = power_of_two(random.between(-reach, reach) / 2)](double value) {
        return value * factor * power_of_two(random.between(-reach, 0) / 2);
      });
    case Hostility::sparse:
      return each([&, share = random.pick<double>({0, 0.02, 0.5, 0.5})](double value) {
        return random.chance(share) ? value : 0 * value;
      });
    case Hostility::tiny:
      return each([&, factor = power_of_two(is_weight ? 0 : -reach - random.between(0, 4))](double value) {
        return value * factor;
      });
    case Hostility::huge:
      return each([factor = power_of_two(is_weight ? 1 : reach)](double value) { return value * factor; });
  }
}

// Sums of products pass 65504, where f16 ends, and so do single values in a format that holds them.
void make_large(const Draw& draw, std::span<double> row, Index exponent) {
  const double largest = largest_finite(draw.format);
  const double factor = power_of_two(exponent);
  for (double& value : row) value = std::clamp(value * factor, -largest, largest);
}

Fill numbers(double scale, bool is_weight, bool is_moderate) {
  return [=](Draw& draw, std::span<double> row) {
    const Regime kind = regime(draw);
    if (kind == Regime::exact) return fill_exact(draw, row, scale);
    draw_normals(draw.random, scale, row);
    const bool is_large = !is_weight && draw.settings.at("values") == "large";
    if (kind != Regime::hostile && !is_large) return;
    // f16 reaches its subnormals and, after a product, its overflow. The others reach far past both of those.
    const auto dtype = draw.settings.find("dtype");
    const bool is_f16 = draw.format == Format::f16 || (dtype != draw.settings.end() && dtype->second == "f16");
    if (is_large) return make_large(draw, row, is_moderate ? 8 : is_f16 ? 12 : 17);
    make_hostile(draw, row, is_weight, is_moderate ? 6 : is_f16 ? 14 : 40);
  };
}

}  // namespace

Regime regime(const Draw& draw) {
  const std::string& name = draw.settings.at("values");
  return name == "exact" ? Regime::exact : name == "hostile" ? Regime::hostile : Regime::ordinary;
}

Fill activation(double scale) { return numbers(scale, false, false); }
Fill weight(double scale) { return numbers(scale, true, false); }
Fill moderate(double scale) { return numbers(scale, false, true); }

Fill wide_state(double scale) {
  return [fill = moderate(scale)](Draw& draw, std::span<double> row) {
    fill(draw, row);
    if (draw.settings.at("values") == "large" && draw.format != Format::f16) make_large(draw, row, 9);
  };
}

Fill coded(Fill fill) {
  return [fill = std::move(fill)](Draw& draw, std::span<double> row) {
    fill(draw, row);
    if (domain_of(draw.format) != Domain::code) return;
    const double largest = largest_finite(draw.format);
    const double lowest = info(draw.format).is_signed ? -largest : 0;
    for (double& value : row) value = static_cast<double>(encode(draw.format, std::clamp(value, lowest, largest)));
  };
}

Fill within(double low, double high) {
  return coded([=](Draw& draw, std::span<double> row) {
    const Format format = draw.format;
    // Rounding must not carry a value past an end.
    const auto inward = [&](double end, double sign) {
      if (!is_float(format)) return sign * std::ceil(sign * end);
      const double rounded = round_to(format, std::clamp(end, -largest_finite(format), largest_finite(format)));
      return sign * rounded >= sign * end ? rounded : round_to(format, rounded + sign * ulp(format, rounded));
    };
    const auto [first, last] = std::pair(inward(low, 1), inward(high, -1));
    const double on_end = regime(draw) == Regime::hostile ? 0.25 : 0;
    for (double& value : row) {
      value = is_float(format) ? draw.random.uniform(first, last) : std::floor(draw.random.uniform(first, last + 1));
      if (draw.random.chance(on_end)) value = draw.random.chance(0.5) ? first : last;
    }
  });
}

Fill any_format(Fill reals) {
  return [reals = coded(std::move(reals))](Draw& draw, std::span<double> row) {
    if (is_float(draw.format)) return reals(draw, row);
    for (double& value : row)
      value = static_cast<double>(draw.random.between(0, draw.format == Format::boolean ? 1 : 255));
  };
}

}  // namespace radiance::fills
