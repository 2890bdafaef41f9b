// Allocating, loading, copying and viewing blocks. Nothing here rounds.
#include <numeric>

#include "radiance/core/error.hpp"
#include "runs.hpp"

namespace radiance {

using namespace numerics;

Walk::Walk(const Box& box, std::span<const Place> strides) : arrays_(strides.size()) {
  counts_.fill(1);
  for (std::size_t array = 0; array < arrays_; ++array) strides_[array] = {1};
  for (int axis = box.rank - 1; axis >= 0; --axis) {
    if (box.count[axis] == 1) continue;
    bool continues = rank_ > 0;
    for (std::size_t array = 0; continues && array < arrays_; ++array)
      continues = strides[array][axis] == strides_[array][rank_ - 1] * counts_[rank_ - 1];
    for (std::size_t array = 0; !continues && array < arrays_; ++array) strides_[array][rank_] = strides[array][axis];
    counts_[continues ? rank_ - 1 : rank_++] *= box.count[axis];
  }
}

bool Walk::next(int axis) {
  for (; axis < rank_; ++axis) {
    const bool wraps = ++at_[axis] == counts_[axis];
    for (std::size_t array = 0; array < arrays_; ++array)
      offsets_[array] += strides_[array][axis] * (wraps ? 1 - counts_[axis] : 1);
    if (!wraps) return true;
    at_[axis] = 0;
  }
  return false;
}

Block numerics::broadcast_to(const Block& block, const Box& box) {
  Block result = block;
  for (int axis = 0; axis < box.rank; ++axis) result.strides[axis] *= block.box.count[axis] == 1 ? 0 : 1;
  result.box = box;
  return result;
}

Place numerics::dense_strides(const Box& box) {
  Place strides{};
  for (Index axis = box.rank - 1, stride = 1; axis >= 0; stride *= box.count[axis--]) strides[axis] = stride;
  return strides;
}

namespace {

void copy_array(const Walk& walk, const double* from, double* to) {
  const auto [length, from_step, to_step] = std::tuple(walk.length(), walk.step(0), walk.step(1));
  if (from_step == 0 && to_step == 1) return static_cast<void>(std::fill_n(to, length, *from));
  if (from_step == 1 && to_step == 1) return static_cast<void>(std::copy_n(from, length, to));
  // Nibbles and rotated pairs, which a constant step lets the compiler take in vectors.
  if (from_step == 2 && to_step == 1) {
    for (Index i = 0; i < length; ++i) to[i] = from[2 * i];
    return;
  }
  for (Index i = 0; i < length; ++i) to[i * to_step] = from[i * from_step];
}

// A reshape maps each group of neighbouring axes to a group with as many elements.
template <class Visit>
void for_each_group(const Shape& from, const Shape& to, Visit visit) {
  for (Index i = 0, j = 0; i < std::ssize(from) && j < std::ssize(to);) {
    const auto [first_from, first_to] = std::pair(i, j);
    for (Index left = from[i++], right = to[j++]; left != right;) (left < right ? left *= from[i++] : right *= to[j++]);
    visit(Span{first_from, i - first_from}, Span{first_to, j - first_to});
  }
}

// Among the elements of a group of axes, in C order: the first of the box, or its last.
Index corner(const Shape& shape, const Box& box, Span axes, bool is_last) {
  Index position = 0;
  for (Index axis = axes.begin; axis < axes.end(); ++axis)
    position = position * shape[axis] + box.begin[axis] + (is_last ? box.count[axis] - 1 : 0);
  return position;
}

// The one stride that leads through the block's elements in a group of axes, if there is one.
std::optional<Index> stride_through(const Block& block, const Shape& shape, Span axes) {
  std::optional<Index> stride;
  for (Index axis = axes.end() - 1, skipped = 1; axis >= axes.begin; skipped *= shape[axis--]) {
    if (block.box.count[axis] == 1) continue;
    if (!stride) stride = block.strides[axis] / skipped;
    if (block.strides[axis] != *stride * skipped) return std::nullopt;
  }
  return stride.value_or(0);
}

Block reshaped(const Block& source, const Shape& from, const Shape& to, const Box& box) {
  Index offset = 0;
  Place strides{};
  for_each_group(from, to, [&](Span old_axes, Span new_axes) {
    Index stride = stride_through(source, from, old_axes).value();
    offset += stride * (corner(to, box, new_axes, false) - corner(from, source.box, old_axes, false));
    for (Index axis = new_axes.end() - 1; axis >= new_axes.begin; stride *= to[axis--]) strides[axis] = stride;
  });
  Block result = source.advanced(offset);
  result.box = box;
  result.strides = strides;
  return result;
}

}  // namespace

Box Box::whole(const Shape& shape) {
  Box box{.rank = static_cast<int>(shape.size())};
  std::ranges::copy(shape, box.count.begin());
  return box;
}

Index Block::checked_size(const Box& box) {
  if (box.size() > Index{1} << 28) throw InputError("the reference needs more than 2^28 values of one node at a time");
  return box.size();
}

Block Block::allocate(const Box& box, bool is_exact) {
  // There is room for one more vector. Arrays that are a power of two apart would compete for the same places in the
  // cache.
  const Index pitch = round_up(checked_size(box), 8) + (box.size() >= 512 ? 40 : 8);
  Balls room = Balls::allocate(1, is_exact ? box.size() : 3 * pitch, 1);
  return {.box = box,
          .strides = dense_strides(box),
          .mid = room.mid,
          .radius = is_exact ? nullptr : room.mid + pitch,
          .variance = is_exact ? nullptr : room.mid + 2 * pitch,
          .storage = std::move(room.storage)};
}

Block Block::of(const Tensor& tensor) {
  Block block{.box = Box::whole(tensor.shape), .raw = tensor.data, .format = tensor.format};
  std::ranges::copy(tensor.strides, block.strides.begin());
  return block;
}

Block Block::advanced(Index elements) const {
  Block result = *this;
  if (raw != nullptr) result.raw += elements * info(format).bytes;
  for (double** const array : {&result.mid, &result.radius, &result.variance})
    *array += *array != nullptr ? elements : 0;
  return result;
}

Block Block::part(const Box& inner) const {
  Index offset = 0;
  for (int axis = 0; axis < box.rank; ++axis) offset += (inner.begin[axis] - box.begin[axis]) * strides[axis];
  Block result = advanced(offset);
  result.box = inner;
  return result;
}

bool Block::is_dense() const {
  for (Index axis = box.rank - 1, stride = 1; axis >= 0; stride *= box.count[axis--]) {
    if (box.count[axis] != 1 && strides[axis] != stride) return false;
  }
  return raw == nullptr;
}

Block loaded(const Block& block, bool flush_f16) {
  if (block.raw == nullptr) return block;
  Box distinct = block.box;
  for (int axis = 0; axis < distinct.rank; ++axis)
    distinct.count[axis] = block.strides[axis] == 0 ? 1 : distinct.count[axis];
  Walk walk(distinct, {&block.strides, 1});
  const Index bytes = info(block.format).bytes;
  Block result{.box = distinct, .strides = dense_strides(distinct)};
  Index done = 0;
  do {
    Balls balls = load({block.format, block.raw + walk.offset(0) * bytes, walk.rows(), walk.length(),
                        walk.pitch(0) * bytes, walk.step(0) * bytes},
                       flush_f16);
    if (balls.size() == distinct.size() && balls.radius == nullptr) {
      result.mid = balls.mid;
      result.storage = std::move(balls.storage);
      break;
    }
    if (done == 0) result = Block::allocate(distinct, true);
    if (balls.radius != nullptr && result.radius == nullptr) {
      const Block exact = std::exchange(result, Block::allocate(distinct));
      store(result, 0, done, [&](Index i) { return Value{exact.mid[i]}; });
    }
    if (result.radius == nullptr) std::copy_n(balls.mid, balls.size(), result.mid + done);
    if (result.radius != nullptr)
      store(result, done, balls.size(),
            [x = cells_of(balls)](Index i) { return Value{x.mid[i], x.radius[i], square(x.radius[i])}; });
    done += balls.size();
  } while (walk.next(2));
  return broadcast_to(result, block.box);
}

Block dense(const Block& block) {
  Block source = loaded(block);
  if (source.is_dense()) {
    source.strides = dense_strides(source.box);
    return source;
  }
  Block result = Block::allocate(block.box, source.radius == nullptr);
  copy(source, result);
  return result;
}

void copy(const Block& source, const Block& destination) {
  if (source.raw != nullptr) return copy(loaded(source), destination);
  Walk walk(source.box, std::array{source.strides, destination.strides});
  do {
    const Run from = run_of(source, walk.offset(0), 0);
    copy_array(walk, from.mid, destination.mid + walk.offset(1));
    if (destination.radius == nullptr) continue;
    for (const auto& [errors, to] :
         {std::pair(from.radius, destination.radius), {from.variance, destination.variance}}) {
      if (source.radius != nullptr) copy_array(walk, errors, to + walk.offset(1));
      for (Index i = 0; source.radius == nullptr && i < walk.length(); ++i) to[walk.offset(1) + i * walk.step(1)] = 0;
    }
  } while (walk.next());
}

// The result's elements are consecutive within each group: a few axes are fixed, one ranges, and the rest are whole.
Box reshaped_from(const Shape& from, const Shape& to, const Box& box) {
  Box needed = Box::whole(from);
  for_each_group(from, to, [&](Span old_axes, Span new_axes) {
    Index first = corner(to, box, new_axes, false);
    Index last = corner(to, box, new_axes, true);
    for (Index axis = old_axes.end() - 1; axis >= old_axes.begin; first /= from[axis], last /= from[axis--]) {
      if (first / from[axis] == last / from[axis]) needed = needed.with(axis, {first % from[axis], last - first + 1});
    }
  });
  return needed;
}

bool is_free_view(const Node& node, const Shape& from, const Block& argument) {
  bool is_free = true;
  if (node.kind == Kind::reshape)
    for_each_group(from, node.shape,
                   [&](Span axes, Span) { is_free &= stride_through(argument, from, axes).has_value(); });
  return is_free;
}

Block view(const Node& node, const Shape& from, const Block& argument, const Box& box) {
  if (node.kind == Kind::reshape)
    return reshaped(is_free_view(node, from, argument) ? argument : dense(argument), from, node.shape, box);
  if (node.kind == Kind::expand) return broadcast_to(argument, box);
  const Shape& integers = node.integers;
  const bool runs_back = node.kind == Kind::slice && integers[3] < 0;
  Block result =
      argument.advanced(runs_back ? (argument.box.count[integers[0]] - 1) * argument.strides[integers[0]] : 0);
  result.box = box;
  if (node.kind == Kind::slice) result.strides[integers[0]] *= box.count[integers[0]] > 1 ? integers[3] : 1;
  for (int axis = 0; node.kind == Kind::permute && axis < box.rank; ++axis)
    result.strides[axis] = argument.strides[integers[axis]];
  return result;
}

Block apply(const Node& node, std::span<const Block> arguments, const Box& box, Arithmetic arithmetic) {
  if (is_elementwise(node.kind)) return apply_elementwise(node, arguments, box, arithmetic);
  if (node.kind >= Kind::sum) return apply_along_lines(node, arguments, box, arithmetic);
  if (node.kind != Kind::constant && node.kind != Kind::positions)
    return apply_indices(node, arguments, box, arithmetic);
  const bool is_exact = node.is_integer || round_to(Format::f32, node.number) == node.number;
  const Block result = Block::allocate(box, is_exact);
  const double error = rounded_to_f32({node.number, 0}).radius;
  if (!is_exact) put(result, 0, {node.number, error, square(error)});
  const double first = node.number + static_cast<double>(box.begin[0]);
  for (Index i = 0, count = box.size(); i < count; ++i) result.mid[i] = first + static_cast<double>(i);
  return result;
}

}  // namespace radiance
