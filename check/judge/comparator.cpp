#include "comparator.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <ranges>

#include "coverage.hpp"

namespace radiance {
namespace {

// The elements per position of the axes before `axis`. A scalar has one row of one.
Index extent_from(const Shape& shape, Index axis) {
  return element_count(Shape(shape.begin() + std::min(axis, std::ssize(shape)), shape.end()));
}
Index row_extent(const Shape& shape) { return shape.empty() ? 1 : shape[0]; }
Index column_extent(const Shape& shape) { return extent_from(shape, 1); }
Index side(Index extent) { return std::min(extent, CellMap::largest_side); }

// A fault on a firmer basis is the worse one, whatever its size.
bool is_worse(Basis basis, double severity, const Faults& than) {
  return than.severity < 0 || (basis != than.basis ? basis < than.basis : severity > than.severity);
}

void merge(Faults& into, const Faults& from) {
  into.count += from.count;
  into.cells.resize(std::max(into.cells.size(), from.cells.size()));
  for (std::size_t i = 0; i < from.cells.size(); ++i) into.cells[i] += from.cells[i];
  if (!is_worse(from.basis, from.severity, into)) return;
  into.basis = from.basis;
  into.severity = from.severity;
  into.worst = from.worst;
  into.task = from.task;
  into.detail = from.detail;
}

void merge(Stragglers& into, const Stragglers& from) {
  into.expected += from.expected;
  into.values.insert(into.values.end(), from.values.begin(), from.values.end());
}

void describe(Element& element, double expected, double low, double high) {
  element.expected = expected;
  element.low = low;
  element.high = high;
  const double nearest = accepted_values(&expected, nullptr, 1, {element.format}).mid[1];
  if (is_float(element.format) || !std::isnan(nearest))
    element.ulps = ulp_distance(element.format, element.bits, encode(element.format, nearest));
}

// Unrelated rows that land in one group only make the test more cautious.
constexpr std::size_t gain_groups = 1024;

// A row weighs the inverse of its relative variance, and less if the tile has fewer independent terms than rows.
void add_gain(Comparison& output, const NoisyTile& tile, Index row, const RowError& found) {
  if (tile.row_keys.empty() || found.size == 0 || !std::isfinite(found.error)) return;
  output.gains.resize(gain_groups);
  output.gain_bias = tile.bias;
  GainGroup& group = output.gains[Random(std::bit_cast<std::uint64_t>(tile.row_keys[row])).bits() % gain_groups];
  const double weight =
      std::min(1.0, tile.noise.terms / static_cast<double>(tile.values.rows)) * found.size / tile.row_variance[row];
  group.weighted_sum += weight * found.along / found.size;
  group.weight += weight;
  ++group.rows;
}

void count_coarse(Comparison& output, const Balls& observed) {
  for (const double value : std::span(observed.mid, observed.size())) {
    if (value == 0) continue;
    ++output.fine_values;
    if ((std::bit_cast<std::uint32_t>(static_cast<float>(value)) & 0xFFFF) == 0) ++output.coarse_values;
  }
}

bool is_high_nibble(const Tensor& tensor, const Region& region) {
  return is_packed(tensor.format) && region.origin[tensor.rank()] == 1;
}

Balls load_high_nibbles(const Tile& tile) {
  std::vector<std::byte> nibbles(tile.rows * tile.columns);
  for (Index row = 0; row < tile.rows; ++row) {
    for (Index column = 0; column < tile.columns; ++column)
      nibbles[row * tile.columns + column] = *tile.address(row, column) >> 4;
  }
  return load({tile.format, nibbles.data(), tile.rows, tile.columns, tile.columns, 1});
}

// A NaN that the reference only moved, such as the padding of a kernel's own scales, leaves no bound wanting.
void discount_copied_nans(const Balls& observed, const Balls& values, Screen& found) {
  for (Index i = 0; i < values.size(); ++i) {
    if (!std::isnan(values.mid[i]) || !std::isnan(observed.mid[i])) continue;
    if (values.radius != nullptr && values.radius[i] != 0) continue;
    --found.unbounded;
    --found.blind;
  }
}

}  // namespace

std::vector<Operand> outputs_of(const Call& call) {
  const Op& op = call.op();
  std::vector<Operand> outputs;
  for (int id = 0; id < std::ssize(op.operands); ++id) {
    if (op.operands[id].direction != Direction::input && call.output({id}) != nullptr) outputs.push_back({id});
  }
  return outputs;
}

CellMap empty_map(const Call& call, Operand operand) {
  const Shape& shape = call.output(operand)->shape;
  std::vector<std::string> items;
  for (const Axis axis : call.form(operand).axes) items.push_back(call.op()[axis].item);
  if (items.empty()) items.emplace_back();
  if (call.capture().pool_rests.contains(call.op()[operand].name)) items.front() = "kept " + items.front();
  return {items.front(),
          join({items.begin() + 1, items.end()}, " x "),
          row_extent(shape),
          column_extent(shape),
          side(row_extent(shape)),
          side(column_extent(shape)),
          {},
          extent_from(shape, 2)};
}

Index cell_of(const Tensor& tensor, const Position& position) {
  Index across = 0;
  Index extent = 1;
  for (Index axis = 1; axis < tensor.rank(); ++axis) {
    across = across * tensor.shape[axis] + position[axis];
    extent *= tensor.shape[axis];
  }
  const Index rows = row_extent(tensor.shape);
  return position[0] * side(rows) / rows * side(extent) + across * side(extent) / extent;
}

Comparator::Comparator(const Call& call, Rounding rounding, Index most_wrong)
    : call_(call),
      rounding_(rounding),
      most_wrong_(most_wrong),
      wrong_(std::make_shared<std::atomic<Index>>(0)),
      outputs_(call.op().operands.size()) {}

std::unique_ptr<Sink> Comparator::fork() {
  auto forked = std::make_unique<Comparator>(call_, rounding_, most_wrong_);
  forked->wrong_ = wrong_;
  return forked;
}

void Comparator::join(Sink& forked) {
  for (std::size_t id = 0; id < outputs_.size(); ++id) {
    Comparison& into = outputs_[id];
    Comparison& from = dynamic_cast<Comparator&>(forked).outputs_[id];
    into.screen += from.screen;
    merge(into.stragglers, from.stragglers);
    into.fine_values += from.fine_values;
    into.coarse_values += from.coarse_values;
    into.gain_bias = std::max(into.gain_bias, from.gain_bias);
    into.gains.resize(std::max(into.gains.size(), from.gains.size()));
    for (std::size_t i = 0; i < from.gains.size(); ++i) {
      into.gains[i].weighted_sum += from.gains[i].weighted_sum;
      into.gains[i].weight += from.gains[i].weight;
      into.gains[i].rows += from.gains[i].rows;
    }
    into.is_rough |= from.is_rough;
    into.left_f32_range |= from.left_f32_range;
    into.covered += from.covered;
    into.checksum += from.checksum;
    into.computed += from.computed;
    into.copies_tell |= from.copies_tell;
    into.reports.merge(from.reports);
    into.basis = std::max(into.basis, from.basis);
    into.noise_used = std::max(into.noise_used, from.noise_used);
    for (const auto& [kind, faults] : from.faults) merge(into.faults[kind], faults);
  }
}

std::optional<Focus> Comparator::worst_place() const {
  std::optional<Focus> place;
  Faults worst;
  for (int id = 0; id < std::ssize(outputs_); ++id) {
    for (const auto& [kind, faults] : outputs_[id].faults) {
      if (!is_worse(faults.basis, faults.severity, worst)) continue;
      worst = {.basis = faults.basis, .severity = faults.severity};
      place = {faults.task, {id}, faults.worst.index};
    }
  }
  return place;
}

bool Comparator::covers(Operand operand) const {
  return outputs_[operand.id].checksum == box_checksum({}, call_.output(operand)->shape);
}

bool Comparator::has_noise() const {
  return std::ranges::any_of(outputs_, [](const Comparison& output) { return output.noise_used > 0; });
}

bool Comparator::left_f32_range() const { return std::ranges::any_of(outputs_, &Comparison::left_f32_range); }

// A right kernel uses about a third of its limit, and 16 probes do not put a deviation at a ninth of what it is.
bool Comparator::is_statistical_close_call() const {
  const double most = std::ranges::max(outputs_ | std::views::transform(&Comparison::noise_used));
  return most > 0.8 && most < 3;
}

Narrow Comparator::rounding(const Region& region) const {
  const Operand operand{region.operand};
  return {call_.output(operand)->format, rounding_, call_.op()[operand].saturates};
}

Tile Comparator::open(const Region& region, Index rows, Index columns) {
  const Tensor& tensor = *call_.output({region.operand});
  const Tile tile = cut(tensor, region);
  if (tile.rows != rows || tile.columns != columns)
    throw std::logic_error("a reference's tile does not fit its region");
  Comparison& output = outputs_[region.operand];
  output.covered += rows * columns;
  Position extents;
  for (int axis = 0; axis < max_rank; ++axis)
    extents[axis] = axis == region.row_axis ? rows : axis == region.column_axis ? columns : 1;
  output.checksum += box_checksum(region.origin, std::span(extents).first(tensor.rank()));
  return tile;
}

Faults& Comparator::faults_of(const std::string& kind, const Region& region) {
  const Shape& shape = call_.output({region.operand})->shape;
  Faults& faults = outputs_[region.operand].faults[kind];
  faults.cells.resize(side(row_extent(shape)) * side(column_extent(shape)));
  return faults;
}

Faults* Comparator::mark(Faults& faults, const Region& region, Index row, Index column, Basis basis, double severity) {
  const Tensor& tensor = *call_.output({region.operand});
  const Position position = region.position(row, column);
  ++faults.cells[cell_of(tensor, position)];
  ++faults.count;
  if (std::isnan(severity)) severity = HUGE_VAL;
  if (!is_worse(basis, severity, faults)) return nullptr;
  faults.basis = basis;
  faults.severity = severity;
  faults.task = task_;
  faults.worst = {.index = Shape(position.begin(), position.begin() + tensor.rank()),
                  .format = tensor.format,
                  .bits = load_bits(tensor.address(position), tensor.element_bytes())};
  return &faults;
}

void Comparator::expect(const Region& region, const Balls& values) {
  // A byte is covered with its low nibble.
  const Tensor& tensor = *call_.output({region.operand});
  const bool is_high = is_high_nibble(tensor, region);
  const Tile tile = is_high ? cut(tensor, region) : open(region, values.rows, values.columns);
  const Balls observed = is_high ? load_high_nibbles(tile) : load(tile);
  Screen found = screen(observed, values, rounding(region), call_.op().propagates_nan);
  if (found.unbounded > 0) discount_copied_nans(observed, values, found);
  Comparison& output = outputs_[region.operand];
  output.computed += values.size();
  output.screen += found;
  if (found.inexact > 0)
    output.basis = std::max(output.basis, values.plausible != nullptr ? Basis::statistical : Basis::proven);
  if (values.typical != nullptr && found.outside == 0)
    merge(output.stragglers, find_stragglers(observed, values, rounding(region)));
  if (found.outside == 0) return;
  *wrong_ += static_cast<Index>(found.outside);
  locate(region, tile, observed, values, found);
}

void Comparator::settle(const Region& region, const Screen& found, Settled how) {
  const Tile tile = cut(*call_.output({region.operand}), region);
  open(region, tile.rows, tile.columns);
  Comparison& output = outputs_[region.operand];
  output.screen += found;
  output.computed += tile.rows * tile.columns;
  output.is_rough |= how.is_rough;
  output.basis = std::max(output.basis, how.is_statistical ? Basis::statistical : Basis::proven);
}

void Comparator::report(Operand output, const std::string& kind, const std::string& summary) {
  outputs_[output.id].reports.emplace(kind, summary);
}

void Comparator::locate(const Region& region, const Tile& tile, const Balls& observed, const Balls& values,
                        const Screen& screened) {
  const Narrow to = rounding(region);
  const auto outside = [&](const double* radius) {
    return find_outside(observed, values.mid, radius, to, call_.op().propagates_nan);
  };
  const double* const tightest = values.plausible != nullptr ? values.plausible : values.radius;
  const std::vector<Index> proven = outside(values.radius);
  Faults& faults = faults_of("value", region);
  const Basis firmest = screened.inexact + screened.unbounded > 0 ? Basis::proven : Basis::exact;
  for (const Index i : values.plausible != nullptr ? outside(tightest) : proven) {
    const bool is_proven = values.plausible == nullptr || std::ranges::binary_search(proven, i);
    const double reach = tightest != nullptr ? tightest[i] : 0;
    const double severity = std::abs(observed.mid[i] - values.mid[i]) / (reach + ulp(tile.format, values.mid[i]));
    const Basis basis = is_proven ? firmest : Basis::statistical;
    if (Faults* worst = mark(faults, region, i / tile.columns, i % tile.columns, basis, severity)) {
      if (is_packed(tile.format))
        worst->worst.bits =
            (worst->worst.bits >> (is_high_nibble(*call_.output({region.operand}), region) ? 4 : 0)) & 15;
      const double* const radius = is_proven ? values.radius : tightest;
      const Balls range = accepted_values(values.mid + i, radius != nullptr ? radius + i : nullptr, 1, to);
      describe(worst->worst, values.mid[i], range.mid[0], range.mid[2]);
    }
  }
}

void Comparator::expect_bits(const Region& region, const Tile& source) {
  if (source.format == call_.output({region.operand})->format) return compare_bits("bits", region, source);
  // A converted copy shows no more of the kernel's arithmetic than any other.
  Comparison& output = outputs_[region.operand];
  const auto before = std::tuple(output.computed, output.screen.telling, output.screen.blind);
  expect(region, load(source));
  output.copies_tell |= output.screen.telling > std::get<1>(before);
  std::tie(output.computed, output.screen.telling, output.screen.blind) = before;
}

void Comparator::compare_bits(const std::string& kind, const Region& region, const Tile& source) {
  const Tile tile = open(region, source.rows, source.columns);
  const Index width = info(tile.format).bytes;
  bool is_telling = false;
  for (Index row = 0; row < tile.rows; ++row) {
    for (Index column = 0; column < tile.columns; ++column) {
      const std::uint64_t expected = load_bits(source.address(row, column), width);
      is_telling |= expected != 0;
      if (load_bits(tile.address(row, column), width) == expected) continue;
      ++*wrong_;
      if (Faults* worst = mark(faults_of(kind, region), region, row, column, Basis::exact, 0)) {
        const double value = decode(tile.format, expected);
        describe(worst->worst, value, value, value);
      }
    }
  }
  outputs_[region.operand].copies_tell |= is_telling && kind == "bits";
}

void Comparator::compare_span(const std::string& kind, Operand operand, Index axis, Span span, const Tensor& source) {
  const Tensor& output = *call_.output(operand);
  if (same_bits(output.slice(axis, span.begin, span.count), source.slice(axis, span.begin, span.count)))
    return skip_span(operand, axis, span);
  for_each_row(output.slice(axis, span.begin, span.count).shape, [&](const Shape& index) {
    Region region{.operand = operand.id, .column_axis = static_cast<int>(output.rank()) - 1, .columns = -1};
    if (axis == region.column_axis) region.columns = span.count;
    std::ranges::copy(index, region.origin.begin());
    region.origin[axis] += span.begin;
    compare_bits(kind, region, cut(source, region));
  });
}

void Comparator::skip_span(Operand operand, Index axis, Span span) {
  Shape extents = call_.output(operand)->shape;
  extents[axis] = span.count;
  Position origin{};
  origin[axis] = span.begin;
  outputs_[operand.id].covered += element_count(extents);
  outputs_[operand.id].checksum += box_checksum(origin, extents);
}

double Comparator::expect_noisy(const Region& region, const NoisyTile& tile) {
  const Tile memory = open(region, tile.values.rows, tile.values.columns);
  // Truncation takes as much from the reference as from a kernel, on average, so what is left has no bias.
  const Balls values = rounding_ == Rounding::toward_zero ? narrow(tile.values, rounding(region)) : tile.values;
  const auto kept = [&](const Balls& balls) {
    return tile.lost_columns.empty() ? balls : with_columns(balls, tile.lost_columns, 0);
  };
  const Balls observed = kept(load(memory));
  Comparison& output = outputs_[region.operand];
  output.basis = Basis::statistical;
  output.computed += values.size();
  output.is_rough |= tile.is_rough;
  const double largest = largest_finite(memory.format);
  const auto columns = static_cast<double>(values.columns - std::ssize(tile.lost_columns));
  const double nothing = negligible(memory.format) * std::sqrt(columns);
  const std::vector<RowError> errors = row_errors(observed, kept(values));
  Screen found{.unbounded = static_cast<double>(values.rows * std::ssize(tile.lost_columns))};
  double unsure = 0;  // Elements of rows that would pass as zeros, each on its own.
  for (Index row = 0; row < values.rows; ++row) {
    const auto [error, size, along] = errors[row];
    const Noise noise{tile.row_variance[row]};
    const double reach = noise.limit() * std::sqrt(noise.variance);
    // In f32 the squares behind such a variance may have underflowed or overflowed.
    output.left_f32_range |= tile.is_rough && !(noise.variance > 0x1p-90 && std::isfinite(size + noise.variance));
    // Nothing is known of a row that had non-finite inputs, or that may overflow its format.
    if (!std::isfinite(size + noise.variance) ||
        (!std::isfinite(error) && (tile.may_be_nan || std::sqrt(size) + reach > largest))) {
      found.unbounded += columns;
      continue;
    }
    const double bound = std::sqrt(size) + reach;
    if (std::sqrt(size) > reach) {
      found.telling += columns;
    } else if (bound >= nothing) {
      unsure += columns;
      found.blind_squares += bound * bound;
    }
    add_gain(output, tile, row, errors[row]);
    Region one_row = region;
    one_row.origin = region.position(row, 0);
    one_row.rows = 1;
    const Balls expected = values.slice({row, 1});
    judge_noise(one_row, "row", noise, error, &expected);
    found.error_squares += std::isfinite(error) ? error : 0;
    found.reference_squares += size;
    if (tile.fills_f32 && memory.format == Format::f32) count_coarse(output, observed.slice({row, 1}));
  }
  judge_noise(region, "tile", tile.noise, found.error_squares, &values);
  const bool zeros_fail = found.reference_squares > tile.noise.limit() * tile.noise.limit() * tile.noise.variance;
  found.blind = found.unbounded;
  (zeros_fail ? found.telling : found.blind) += unsure;
  if (zeros_fail) found.blind_squares = 0;
  output.screen += found;
  return found.error_squares;
}

void Comparator::expect_noisy_total(const Region& region, Noise noise, double squared_error) {
  judge_noise(region, "group", noise, squared_error, nullptr);
}

void Comparator::judge_noise(const Region& region, const char* what, Noise noise, double squared_error,
                             const Balls* values) {
  if (noise.variance == 0 || !std::isfinite(noise.variance)) return;
  const double ratio = std::isnan(squared_error) ? HUGE_VAL : std::sqrt(squared_error / noise.variance);
  const double used = ratio / noise.limit();
  Comparison& output = outputs_[region.operand];
  output.noise_used = std::max(output.noise_used, used);
  if (used <= 1) return;
  ++*wrong_;
  // Only the finest level that fails is reported.
  if (what != std::string_view("row") && output.faults.contains("noise-row")) return;

  // The whole region is marked, and its largest error stands for it.
  const Tile tile = cut(*call_.output({region.operand}), region);
  const Balls observed = load(tile);
  Index worst = 0;
  const auto error = [&](Index i) {
    if (!std::isfinite(values->mid[i])) return 0.0;
    return std::isnan(observed.mid[i]) ? HUGE_VAL : std::abs(observed.mid[i] - values->mid[i]);
  };
  for (Index i = 1; values != nullptr && i < observed.size(); ++i) worst = error(i) > error(worst) ? i : worst;
  Faults& faults = faults_of(std::string("noise-") + what, region);
  const Tensor& tensor = *call_.output({region.operand});
  const auto cell = [&](Index i) { return cell_of(tensor, region.position(i / tile.columns, i % tile.columns)); };
  // Cells are in order along a row, so most runs of one lie in a single cell.
  constexpr Index longest_run = 32;
  for (Index i = 0, count = 0; i < observed.size(); i += count) {
    count = std::min(longest_run, tile.columns - i % tile.columns);
    while (cell(i + count - 1) != cell(i)) count /= 2;
    faults.cells[cell(i)] += static_cast<double>(count);
  }
  --faults.cells[cell(worst)];
  faults.count += observed.size() - 1;
  if (mark(faults, region, worst / tile.columns, worst % tile.columns, Basis::statistical, used) == nullptr) return;
  const double reach = noise.limit() * std::sqrt(noise.variance);
  if (values != nullptr)
    describe(faults.worst, values->mid[worst], values->mid[worst] - reach, values->mid[worst] + reach);
  faults.detail =
      fmt::format("{:.3g} times a right kernel's rounding noise, where the limit is {:.3g}", ratio, noise.limit());
}

}  // namespace radiance
