// Nodes that move elements: joins, gathers and scatters.
#include "../dense.hpp"
#include "radiance/core/error.hpp"
#include "rules.hpp"

namespace radiance::numerics {
namespace {

// An uncertain index gives a ball around all that it may pick, up to so many. Past that, nothing is known.
constexpr Index most_candidates = 64;

Value value_at(const Block& block, Index offset) {
  if (block.raw == nullptr) return run_of(block, offset, 1)[0];
  const Index bytes = info(block.format).bytes;
  const double value = decode(block.format, load_bits(block.raw + offset * bytes, bytes));
  const double lost = std::abs(value) < flushed ? std::abs(value) : 0;
  return {value, lost, lost * lost};
}

// The positions that an index may plausibly hold.
Span candidates(Value index, Index extent, double deviations) {
  const double reach = index.radius == 0 ? 0 : index.reach(deviations);
  if (reach == 0 && index.mid == index.mid) {
    if (!(index.mid >= -static_cast<double>(extent) && index.mid < static_cast<double>(extent)))
      throw InputError("the index " + std::to_string(std::llround(index.mid)) + " is outside an axis of " +
                       std::to_string(extent));
    return {static_cast<Index>(index.mid) + (index.mid < 0 ? extent : 0), 1};
  }
  const double first = std::ceil(index.mid - reach);
  if (!(first >= 0 && first < static_cast<double>(extent))) return {0, extent};
  return {static_cast<Index>(first),
          static_cast<Index>(smaller(index.mid + reach + 1, static_cast<double>(extent)) - first)};
}

// `count` elements of a block, as a block of one axis.
Block line_of(const Block& block, Index offset, Index count, Index step) {
  Block line = block.advanced(offset);
  line.box = {.rank = 1, .count = {count}};
  line.strides = {step};
  return line;
}

Block concatenated(const Node& node, std::span<const Block> parts, const Box& box) {
  const Index axis = node.integers[0];
  const Block result =
      Block::allocate(box, std::ranges::all_of(parts, [](const Block& part) { return part.radius == nullptr; }));
  Index position = box.begin[axis];
  for (const Block& part : parts) {
    if (part.mid == nullptr) continue;
    copy(part, result.part(box.with(axis, {position, part.box.count[axis]})));
    position += part.box.count[axis];
  }
  return result;
}

// Room for elements that stay in their operand's format.
Block raw_block(const Box& box, Format format) {
  const Index words = ceil_div(Block::checked_size(box) * info(format).bytes, sizeof(double));
  const Block room = Block::allocate({.rank = 1, .count = {words}}, true);
  return {.box = box,
          .strides = dense_strides(box),
          .raw = reinterpret_cast<const std::byte*>(room.mid),
          .format = format,
          .storage = room.storage};
}

// Fills `result` with runs of `count` elements. Those of a paged cache lie anywhere, so later ones are asked for early.
void copy_bits(const Block& source, std::span<const Index> starts, Index step, Index count, const Block& result) {
  constexpr std::size_t runs_ahead = 24;
  const Index bytes = info(source.format).bytes;
  auto* to = const_cast<std::byte*>(result.raw);
  for (std::size_t run = 0; run < starts.size(); ++run, to += count * bytes) {
    const std::byte* const from = source.raw + starts[run] * bytes;
    for (Index i = 0; run + runs_ahead < starts.size() && step == 1 && i < std::min<Index>(count * bytes, 1024);
         i += 64)
      __builtin_prefetch(source.raw + starts[run + runs_ahead] * bytes + i, 0, 2);
    if (step == 1) std::memcpy(to, from, count * bytes);
    for (Index i = 0; step != 1 && i < count; ++i) std::memcpy(to + i * bytes, from + i * step * bytes, bytes);
  }
}

// Through a gather's result, its source and its indices. Whole rows are taken at once where the indices stay the same
// along them.
struct GatherWalk {
  GatherWalk(const Shape& axes, std::span<const Block> arguments, const Box& box)
      : walk(box, strides_of(axes, arguments, box)), length(walk.length()) {
    for (std::size_t i = 0; i < axes.size(); ++i) length = walk.step(i + 2) == 0 ? length : 1;
  }
  static std::vector<Place> strides_of(const Shape& axes, std::span<const Block> arguments, const Box& box) {
    std::vector<Place> strides{dense_strides(box)};
    for (const Block& argument : arguments) strides.push_back(broadcast_to(argument, box).strides);
    for (const Index axis : axes) strides[1][axis] = 0;
    return strides;
  }

  Walk walk;
  Index length;
};

// Of an operand, at exact indices.
Block gathered_bits(const Shape& axes, std::span<const Block> arguments, const Box& box) {
  const Block& source = arguments[0];
  const Block result = raw_block(box, source.format);
  auto [walk, length] = GatherWalk(axes, arguments, box);
  std::vector<Index> starts(box.size() / length);
  // The runs lie along the walk's first axis, or else along its second.
  const bool is_along = length < walk.length();
  const Index count = is_along ? walk.length() : walk.rows();
  Index* to = starts.data();
  do {
    const auto step = [&, &walk = walk](std::size_t array) { return is_along ? walk.step(array) : walk.pitch(array); };
    for (Index run = 0, first = walk.offset(1), stride = step(1); run < count; ++run) to[run] = first + run * stride;
    for (std::size_t i = 0; i < axes.size(); ++i) {
      const double* const index = arguments[i + 1].mid + walk.offset(i + 2);
      const auto [extent, stride, next] = std::tuple(source.box.count[axes[i]], source.strides[axes[i]], step(i + 2));
      for (Index run = 0; run < count; ++run) {
        const double at = index[run * next];
        const bool is_plain = at >= 0 && at < static_cast<double>(extent);
        to[run] += (is_plain ? static_cast<Index>(at) : candidates({at}, extent, 0).begin) * stride;
      }
    }
    to += count;
  } while (walk.next(is_along ? 1 : 2));
  copy_bits(source, starts, walk.step(1), length, result);
  return result;
}

Block gathered(const Node& node, std::span<const Block> arguments, const Box& box, double deviations) {
  const Block& source = arguments[0];
  const Shape& axes = node.integers;
  const auto is_known = [](const Block& index) {
    const Block all = dense(index);
    return all.radius == nullptr && std::none_of(all.mid, all.mid + all.box.size(), [](double at) { return at != at; });
  };
  if (source.raw != nullptr && std::ranges::all_of(arguments.subspan(1), is_known))
    return gathered_bits(axes, arguments, box);
  Block result = Block::allocate(box);
  auto [walk, length] = GatherWalk(axes, arguments, box);
  do {
    for (Index first = 0; first < walk.length(); first += length) {
      Index from = walk.offset(1) + first * walk.step(1);
      Index others = 1;
      Index other_step = 0;
      bool is_proven = true;
      for (std::size_t i = 0; i < axes.size(); ++i) {
        const Value index = value_at(arguments[i + 1], walk.offset(i + 2) + first * walk.step(i + 2));
        const Span span = candidates(index, source.box.count[axes[i]], deviations);
        from += span.begin * source.strides[axes[i]];
        is_proven &= index.radius == 0;
        if (span.count == 1) continue;
        others = others > 1 || span.count == 0 ? most_candidates + 1 : span.count;
        other_step = source.strides[axes[i]];
      }
      const Index to = walk.offset(0) + first;
      if (is_proven && others == 1 && length >= 8) {
        copy(line_of(source, from, length, walk.step(1)), line_of(result, to, length, 1));
        continue;
      }
      for (Index i = 0; i < length; ++i, from += walk.step(1)) {
        Value value = others <= most_candidates ? value_at(source, from) : unknown;
        for (Index other = 1; other < others && others <= most_candidates; ++other)
          value = hull(value, value_at(source, from + other * other_step));
        put(result, to + i, {value.mid, is_proven ? value.radius : infinity, value.variance});
      }
    }
  } while (walk.next());
  const bool is_exact =
      std::all_of(result.radius, result.radius + box.size(), [](double radius) { return radius == 0; });
  return is_exact ? Block{.box = box, .strides = result.strides, .mid = result.mid, .storage = result.storage} : result;
}

// Writes to one place come in any order, so their result is a ball around them all. Additions there are a sum, whose
// partial sums are at most as large as all its magnitudes.
class Scatter final : public BlockScatter {
 public:
  Scatter(const Node& node, const Block& base)
      : axis_(node.integers[0]),
        extent_(node.shape[axis_]),
        adds_(node.integers[1] != 0),
        roundoff_(node.is_integer ? 0 : std::max(2 * u, ulp(node.format, 1) / 2)),
        largest_(node.is_integer ? infinity : largest_finite(node.format)),
        result_(base),
        writes_(Dense<int>::zeros(1, base.box.size())),
        magnitudes_(Dense<double>::allocate(1, adds_ ? base.box.size() : 0)) {
    std::copy_n(result_.mid, magnitudes_.columns, magnitudes_.data);
  }

  void write(const Block& all_indices, const Block& all_values, double deviations) override {
    const Box& box = result_.box;
    const Box written = box.with(axis_, all_indices.box[axis_]);
    const Block indices = broadcast_to(all_indices, written);
    const Block values = broadcast_to(all_values, written);
    Place strides = result_.strides;
    strides[axis_] = 0;
    Walk walk(written, std::array{strides, indices.strides, values.strides});
    const Index length = walk.step(1) == 0 ? walk.length() : 1;
    do {
      for (Index first = 0; first < walk.length(); first += length) {
        const Value index = value_at(indices, walk.offset(1) + first * walk.step(1));
        const Span span = candidates(index, extent_, deviations);
        for (Index at = std::max(span.begin, box.begin[axis_]); at < std::min(span.end(), box[axis_].end()); ++at) {
          if (adds_ && span.count == 1 && length > 1 && values.raw == nullptr && walk.step(0) == 1 &&
              walk.step(2) == 1) {
            add_run(walk.offset(0) + (at - box.begin[axis_]) * result_.strides[axis_],
                    run_of(values, walk.offset(2), length), length);
            continue;
          }
          for (Index i = first; i < first + length; ++i) {
            write_one(walk.offset(0) + i * walk.step(0) + (at - box.begin[axis_]) * result_.strides[axis_],
                      value_at(values, walk.offset(2) + i * walk.step(2)), span.count == 1);
          }
        }
      }
    } while (walk.next());
  }

  void finish() override {
    double growth = 0;
    for (Index i = 0; i < magnitudes_.columns && roundoff_ > 0; ++i) {
      if (i == 0 || writes_.data[i] != writes_.data[i - 1]) growth = std::expm1(writes_.data[i] * roundoff_);
      if (writes_.data[i] == 0) continue;
      result_.variance[i] += writes_.data[i] * square(roundoff_ * magnitudes_.data[i] + flushed) / 3;
      result_.radius[i] += growth * (magnitudes_.data[i] + result_.radius[i]) + flushed * writes_.data[i];
      // In the worst order, all terms of one sign come first.
      const double peak = (magnitudes_.data[i] + std::abs(result_.mid[i])) / 2;
      if (peak + result_.radius[i] > largest_) result_.radius[i] = infinity;
      if (peak + 7 * std::sqrt(result_.variance[i]) > largest_) result_.variance[i] = infinity;
    }
  }

 private:
  void add_run(Index offset, Run terms, Index count) {
    const Block sums = result_.advanced(offset);
    int* const writes = &writes_.data[offset];
    double* const magnitudes = &magnitudes_.data[offset];
#pragma omp simd
    for (Index i = 0; i < count; ++i) {
      ++writes[i];
      magnitudes[i] = std::abs(magnitudes[i]) + std::abs(terms.mid[i]);
      sums.mid[i] += terms.mid[i];
      sums.radius[i] += terms.radius[i];
      sums.variance[i] += terms.variance[i];
    }
  }

  void write_one(Index offset, Value value, bool is_sure) {
    const Value old = run_of(result_, offset, 1)[0];
    if (!adds_) return put(result_, offset, writes_.data[offset]++ == 0 && is_sure ? value : hull(old, value));
    ++writes_.data[offset];
    magnitudes_.data[offset] = std::abs(magnitudes_.data[offset]) + std::abs(value.mid);
    if (!is_sure) value = hull({0}, value);
    put(result_, offset, {old.mid + value.mid, old.radius + value.radius, old.variance + value.variance});
  }

  Index axis_;
  Index extent_;
  bool adds_;
  double roundoff_;
  double largest_;
  Block result_;
  Dense<int> writes_;
  Dense<double> magnitudes_;
};

}  // namespace

Block apply_indices(const Node& node, std::span<const Block> arguments, const Box& box, Arithmetic arithmetic) {
  if (node.kind == Kind::concatenate) return concatenated(node, arguments, box);
  if (node.kind == Kind::gather) return gathered(node, arguments, box, arithmetic.deviations);
  if (arguments[1].box.size() == 0) return arguments[0];
  const Block result = Block::allocate(arguments[0].box);
  copy(arguments[0], result);
  Scatter scatter(node, result);
  scatter.write(arguments[1], arguments[2], arithmetic.deviations);
  scatter.finish();
  return result;
}

}  // namespace radiance::numerics

std::unique_ptr<radiance::BlockScatter> radiance::BlockScatter::start(const Node& node, const Block& base) {
  return std::make_unique<numerics::Scatter>(node, base);
}
