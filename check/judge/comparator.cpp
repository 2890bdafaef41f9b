#include "comparator.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ranges>

#include "coverage.hpp"

namespace radiance {
namespace {

void merge(Stragglers& into, const Stragglers& from) {
  into.expected += from.expected;
  into.values.insert(into.values.end(), from.values.begin(), from.values.end());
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
  faults.cells.resize(Grid(shape).size());
  return faults;
}

bool Comparator::is_worst(Faults& faults, const Region& region, Index row, Index column, Basis basis,
                          double severity) const {
  if (std::isnan(severity)) severity = HUGE_VAL;
  if (!is_worse(basis, severity, faults)) return false;
  const Tensor& tensor = *call_.output({region.operand});
  const Position position = region.position(row, column);
  faults.basis = basis;
  faults.severity = severity;
  faults.task = task_;
  faults.worst = {.index = Shape(position.begin(), position.begin() + tensor.rank()),
                  .format = tensor.format,
                  .bits = load_bits(tensor.address(position), tensor.element_bytes())};
  return true;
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
  locate(region, tile, observed, values);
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

void Comparator::locate(const Region& region, const Tile& tile, const Balls& observed, const Balls& values) {
  const Narrow to = rounding(region);
  const auto outside = [&](const double* radius) {
    return find_outside(observed, values.mid, radius, to, call_.op().propagates_nan);
  };
  const double* const tightest = values.plausible != nullptr ? values.plausible : values.radius;
  const std::vector<Index> proven = outside(values.radius);
  const std::vector<Index> plausible = values.plausible != nullptr ? outside(tightest) : std::vector<Index>();
  const std::vector<Index>& wrong = values.plausible != nullptr ? plausible : proven;
  if (wrong.empty()) return;
  const Tensor& tensor = *call_.output({region.operand});
  Faults& faults = faults_of("value", region);
  Grid(tensor.shape).count(region, tile.columns, wrong, faults);
  // A ULP, give or take a factor of two.
  const double least_step = ulp(tile.format, 0);
  const double relative_step = is_float(tile.format) ? ulp(tile.format, 1) : 0;
  Index worst = 0;
  double severity = -1;
  for (const Index i : proven.empty() ? wrong : proven) {
    const double reach = (tightest != nullptr ? tightest[i] : 0) + least_step + relative_step * std::abs(values.mid[i]);
    const double own = std::abs(observed.mid[i] - values.mid[i]) / reach;
    if (!(own <= severity)) std::tie(worst, severity) = std::pair(i, std::isnan(own) ? HUGE_VAL : own);
  }
  if (!is_worst(faults, region, worst / tile.columns, worst % tile.columns,
                proven.empty() ? Basis::statistical : Basis::proven, severity))
    return;
  if (is_packed(tile.format)) faults.worst.bits = (faults.worst.bits >> (is_high_nibble(tensor, region) ? 4 : 0)) & 15;
  const double* const radius = proven.empty() ? tightest : values.radius;
  const Balls range = accepted_values(values.mid + worst, radius != nullptr ? radius + worst : nullptr, 1, to);
  describe(faults.worst, values.mid[worst], range.mid[0], range.mid[2]);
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
  bool is_telling = outputs_[region.operand].copies_tell;
  std::vector<Index> wrong;
  const bool is_dense = tile.column_stride == width && source.column_stride == width;
  for (Index row = 0; row < tile.rows; ++row) {
    if (is_telling && is_dense && std::memcmp(source.address(row, 0), tile.address(row, 0), tile.columns * width) == 0)
      continue;
    for (Index column = 0; column < tile.columns; ++column) {
      const std::uint64_t expected = load_bits(source.address(row, column), width);
      is_telling |= expected != 0;
      if (load_bits(tile.address(row, column), width) != expected) wrong.push_back(row * tile.columns + column);
    }
  }
  outputs_[region.operand].copies_tell |= is_telling && kind == "bits";
  if (wrong.empty()) return;
  *wrong_ += std::ssize(wrong);
  Faults& faults = faults_of(kind, region);
  Grid(call_.output({region.operand})->shape).count(region, tile.columns, wrong, faults);
  const auto [row, column] = std::pair(wrong[0] / tile.columns, wrong[0] % tile.columns);
  if (!is_worst(faults, region, row, column, Basis::exact, 0)) return;
  const double value = decode(tile.format, load_bits(source.address(row, column), width));
  describe(faults.worst, value, value, value);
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

}  // namespace radiance
