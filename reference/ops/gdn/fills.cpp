#include "fills.hpp"

#include <array>
#include <cmath>
#include <numeric>

#include "gdn.hpp"

namespace radiance::ops::gdn_fills {
namespace {

using fills::Regime;

std::string_view setting(const Draw& draw, std::string_view name, std::string_view fallback) {
  const auto found = draw.settings.find(name);
  return found == draw.settings.end() ? fallback : found->second;
}

// The mean of -g. The strongest makes a chunk span 2000, far past where e^x leaves f32.
double decay_rate(const Draw& draw, Index head) {
  Random random = draw.shared.fork("decay").fork(head);
  std::string_view kind = draw.settings.at("decay");
  if (kind == "mixed") {
    constexpr std::array<std::string_view, 5> kinds{"none", "slow", "strong", "slow", "medium"};
    kind = kinds[(head + draw.shared.fork("first decay").between(0, 4)) % 5];
  }
  if (kind == "slow") return random.uniform(0.001, 0.02);
  if (kind == "medium") return random.uniform(0.05, 1.5);
  return kind == "strong" ? random.pick<double>({2.6, 4, 10, 31.25}) : 0;
}

// A head either decays evenly or, at the same mean, forgets in rare bursts and holds on between them.
double token_decay(const Draw& draw, Index token, Index head, double rate) {
  Random random = draw.shared.fork(-1).fork(head);
  const bool bursts = random.chance(0.4);
  random = random.fork(token);
  if (bursts) return random.chance(1.0 / 16) ? -16 * rate : -0.001 * rate * random.uniform();
  return -rate * random.uniform(0, 2);
}

double strength(const Draw& draw, Random& random, Index head) {
  const bool near_one =
      setting(draw, "keys", "independent") != "independent" && draw.shared.fork(-2).fork(head).chance(0.75);
  if (fills::regime(draw) == Regime::hostile && random.chance(0.1)) return static_cast<double>(random.between(0, 1));
  return near_one ? random.uniform(0.9, 1) : random.uniform();
}

// Which of a few words a token is, so that a repeated token repeats in q, k and v together.
Index word_of(const Draw& draw, Index token) {
  return draw.shared.fork(-3).fork(token).between(0, draw.shared.fork(-4).between(0, 3));
}

void unit_key(const Draw& draw, Index token, Index head, Random own, std::span<double> row) {
  const std::string_view kind = setting(draw, "keys", "independent");
  Random common = draw.shared.fork(-5).fork(head).fork(kind == "repeated" ? word_of(draw, token) : 0);
  const double of_common = kind == "independent" ? 0 : 1;
  const double of_own = kind == "repeated" ? 0 : kind == "correlated" ? 0.3 : 1;
  for (double& element : row) element = of_own * own.normal() + (of_common != 0 ? common.normal() : 0);
  if (fills::regime(draw) == Regime::hostile && draw.shared.fork(-6).chance(0.5)) {
    row[draw.shared.fork(-7).fork(head).between(0, std::ssize(row) - 1)] *= 20;
  }
  const double norm = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 1e-12));
  for (double& element : row) element /= norm;
}

// A rational stand-in for e^-g, the same on every platform.
double growth(double g) { return 1 - g * (1 - g / 2 * (1 - g / 3)); }

double solved_strength(const Draw& draw, Index token, Index head) {
  Random random = draw.shared.fork(-9).fork(token).fork(head);
  return strength(draw, random, head);
}

}  // namespace

void declare_decay(OpBuilder& op) {
  op.choice({"decay",
             "How fast heads forget. mixed gives each head its own kind",
             {"mixed", "mixed", "mixed", "none", "slow", "strong"},
             true});
}

void declare_keys(OpBuilder& op) {
  op.choice({"keys",
             "How keys relate across tokens. Related keys come with beta near 1",
             {"independent", "independent", "correlated", "repeated"},
             true});
}

Fill normal(double scale) {
  return [scale](Draw& draw, std::span<double> row) {
    for (double& element : row) element = scale * draw.random.normal();
  };
}

void key(Draw& draw, std::span<double> row) {
  unit_key(draw, draw.index[0], draw.index[1], draw.random, row);
  if (fills::regime(draw) == Regime::exact) {
    for (double& element : row) element = std::trunc(element * 64) / 64;
  }
  if (setting(draw, "l2norm", "0") != "1") return;
  // Short vectors show where epsilon is added.
  const Index lowest = fills::regime(draw) == Regime::hostile ? -12 : 0;
  const double length = std::ldexp(1.0, static_cast<int>(draw.random.between(lowest, 4)));
  for (double& element : row) element *= length;
}

void value(Draw& draw, std::span<double> row) {
  if (setting(draw, "keys", "") == "repeated" && draw.shared.fork(-8).chance(0.5)) {
    draw.random = draw.operand.fork(-1).fork(draw.index[1]).fork(word_of(draw, draw.index[0]));
  }
  fills::moderate()(draw, row);
}

void beta(Draw& draw, std::span<double> row) {
  for (Index head = 0; head < std::ssize(row); ++head) row[head] = strength(draw, draw.random, head);
}

void log_decay(Draw& draw, std::span<double> row) {
  for (Index head = 0; head < std::ssize(row); ++head) {
    row[head] = token_decay(draw, draw.index[0], head, decay_rate(draw, head));
    if (fills::regime(draw) == Regime::exact) row[head] = std::round(row[head] * 256) / 256;
  }
}

void summed_log_decay(Draw& draw, std::span<double> row) {
  const Index token = draw.index[0];
  for (Index head = 0; head < std::ssize(row); ++head) {
    const double rate = decay_rate(draw, head);
    row[head] = 0;
    for (Index t = token - draw.position % chunk_tokens; t <= token; ++t) row[head] += token_decay(draw, t, head, rate);
  }
}

void log_rate(Draw& draw, std::span<double> row) {
  // The logarithm to within a tenth, by arithmetic that is the same on every platform.
  for (Index head = 0; head < std::ssize(row); ++head) {
    int exponent = 0;
    const double mantissa = std::frexp(decay_rate(draw, head) + 0x1p-40, &exponent);
    row[head] = 0.6931 * (exponent + 2 * mantissa - 2);
  }
}

// Hostile values run from where 1 + e^x rounds to one, through the threshold at 20, to past the overflow of e^x.
void decay_projection(Draw& draw, std::span<double> row) {
  const bool is_hostile = fills::regime(draw) == Regime::hostile;
  for (double& element : row) {
    const Index kind = is_hostile ? draw.random.between(0, 3) : 3;
    element = kind == 0   ? draw.random.uniform(-100, 300)
              : kind == 1 ? draw.random.uniform(-25, 25)
                          : 2 * draw.random.normal();
  }
}

void strength_projection(Draw& draw, std::span<double> row) {
  const bool is_hostile = fills::regime(draw) == Regime::hostile;
  const double centre = setting(draw, "keys", "independent") == "independent" ? 0 : 4;
  for (double& element : row) {
    element =
        is_hostile && draw.random.chance(0.25) ? draw.random.uniform(-120, 120) : centre + 2 * draw.random.normal();
  }
}

void mixing(Draw& draw, std::span<double> row) {
  const Index token = draw.index[0];
  const Index head = draw.index[1];
  const Index place = draw.position % chunk_tokens;
  const auto short_key = [&](Index t) {
    std::array<double, 12> elements{};
    unit_key(draw, t, head, draw.operand.fork(-1).fork(head).fork(t), elements);
    return elements;
  };
  const auto own = short_key(token);
  const double rate = decay_rate(draw, head);
  double factor = strength(draw, draw.random, head);
  std::ranges::fill(row, 0);
  for (Index back = 1; back <= place && factor > 1e-60; ++back) {
    factor /= growth(token_decay(draw, token - back + 1, head, rate));
    const auto other = short_key(token - back);
    row[place - back] = factor * std::inner_product(own.begin(), own.end(), other.begin(), 0.0);
  }
}

void unit_lower(Draw& draw, std::span<double> row) {
  const Index place = draw.position % chunk_tokens;
  for (Index j = 0; j < std::ssize(row); ++j) row[j] = j < place ? 0.25 * draw.random.normal() : j == place ? 1 : 0;
}

void solved_key(Draw& draw, std::span<double> row) {
  draw.random = draw.shared.fork(-10).fork(draw.index[0]).fork(draw.index[1]);
  key(draw, row);
}

void solved_beta(Draw& draw, std::span<double> row) {
  for (Index head = 0; head < std::ssize(row); ++head) row[head] = solved_strength(draw, draw.index[0], head);
}

// Back substitution: y[j] = -k[j] . (the sum over m > j of y[m] beta[m] k[m], decayed back to j).
Fill solved_inverse(Axis key_size, Axis ratio) {
  return [=](Draw& draw, std::span<double> row) {
    const Index head = draw.index[1];
    const Index place = draw.position % chunk_tokens;
    const double rate = decay_rate(draw, head);
    std::vector<double> own(draw.sizes[key_size]);
    std::vector<double> later(own.size());
    Shape index{draw.index[0], head / draw.sizes[ratio]};
    Draw of_key{draw.settings, draw.sizes, draw.format, index, 0, draw.shared, draw.operand, draw.random};
    std::ranges::fill(row, 0);
    double left = 1;
    for (Index j = place; j >= 0 && left > 1e-45; --j, --index[0]) {
      solved_key(of_key, own);
      row[j] = j == place ? 1 : -std::inner_product(own.begin(), own.end(), later.begin(), 0.0);
      const double written = row[j] * solved_strength(draw, index[0], head);
      const double decay = 1 / growth(token_decay(draw, index[0], head, rate));
      for (std::size_t i = 0; i < own.size(); ++i) later[i] = (later[i] + written * own[i]) * decay;
      left *= decay;
    }
  };
}

}  // namespace radiance::ops::gdn_fills
