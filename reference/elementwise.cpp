#include "radiance/reference/elementwise.hpp"

#include <cstring>

namespace radiance {
namespace {

class Elementwise {
 public:
  Elementwise(Frame& frame, const Region& region, const TileFormula& formula, std::span<const Argument> arguments)
      : frame_(frame),
        region_(region),
        formula_(formula),
        arguments_(arguments),
        observed_(cut(*frame.call().output({region.operand}), region)),
        height_(std::max<Index>(1, elements_at_once / std::max<Index>(observed_.columns, 1))) {}

  void expect_each() const {
    std::vector<Balls> tiles(arguments_.size());
    for (Index first = 0; first < observed_.rows; first += height_) {
      const Span rows{first, std::min(height_, observed_.rows - first)};
      for (std::size_t i = 0; i < tiles.size(); ++i) tiles[i] = rows_of(arguments_[i], rows);
      Region some = region_;
      some.origin = region_.position(first, 0);
      some.rows = rows.count;
      frame_.expect(some, formula_.on_balls(tiles));
    }
  }

  // Only the outputs that their enclosures leave in doubt get balls, which are the very ones that `expect_each` would
  // give them. Returns false, having reported nothing, unless all are accepted and nothing else is left open.
  bool settle() const {
    const Narrow rounding = frame_.rounding({region_.operand});
    if (frame_.effort() != Effort::screen || info(rounding.format).bytes != 2 ||
        rounding.rounding == Rounding::toward_zero || observed_.rows * observed_.columns < elements_at_once)
      return false;
    const std::optional<Doubts> doubts = find_doubts();
    if (!doubts || doubts->places.empty()) return false;
    std::vector<Balls> tiles;
    for (const Argument& argument : arguments_) tiles.push_back(picked(argument, *doubts));
    const std::optional<Screen> found = doubts->resolved(picked_outputs(*doubts), formula_.on_balls(tiles), rounding);
    // The balls must also show that some output has a radius.
    if (!found || found->inexact == 0) return false;
    frame_.settle(region_, *found, {});
    return true;
  }

 private:
  Index further_rows(const Argument& argument) const { return argument.balls.rows - observed_.rows; }
  Balls rows_of(const Argument& argument, Span rows) const {
    return argument.is_shared ? argument.balls
                              : argument.balls.slice({rows.begin, rows.count + further_rows(argument)});
  }

  std::optional<Doubts> find_doubts() const {
    Doubts doubts;
    std::vector<Enclosures> tiles(arguments_.size());
    for (Index first = 0; first < observed_.rows; first += height_) {
      const Span rows{first, std::min(height_, observed_.rows - first)};
      for (std::size_t i = 0; i < tiles.size(); ++i) {
        if (first == 0 || !arguments_[i].is_shared) tiles[i] = enclose(rows_of(arguments_[i], rows));
      }
      doubts.add(enclose(part(observed_, rows, {0, observed_.columns})), observed_.format,
                 formula_.on_enclosures(tiles), first);
      if (doubts.are_too_many()) return std::nullopt;
    }
    return doubts;
  }

  // A column for each doubtful output, with all that the formula needs for it.
  Balls picked(const Argument& argument, const Doubts& doubts) const {
    const Balls& source = argument.balls;
    const Index count = std::ssize(doubts.places);
    Balls result = Balls::allocate(argument.is_shared ? source.rows : 1 + further_rows(argument), count,
                                   source.radius != nullptr ? 2 : 1);
    result.grain = source.grain;
    result.subnormal_floor = source.subnormal_floor;
    for (Index row = 0; row < result.rows; ++row) {
      for (Index i = 0; i < count; ++i) {
        const Index place = (row + (argument.is_shared ? 0 : doubts.places[i].row)) * source.columns +
                            (source.columns == 1 ? 0 : doubts.places[i].column);
        result.mid[row * count + i] = source.mid[place];
        if (source.radius != nullptr) result.radius[row * count + i] = source.radius[place];
      }
    }
    return result;
  }

  Balls picked_outputs(const Doubts& doubts) const {
    std::vector<std::uint16_t> codes(doubts.places.size());
    for (std::size_t i = 0; i < codes.size(); ++i)
      std::memcpy(&codes[i], observed_.address(doubts.places[i].row, doubts.places[i].column), sizeof codes[i]);
    return load({observed_.format, reinterpret_cast<const std::byte*>(codes.data()), 1, std::ssize(codes), 0, 2});
  }

  Frame& frame_;
  const Region& region_;
  const TileFormula& formula_;
  std::span<const Argument> arguments_;
  Tile observed_;
  Index height_;
};

}  // namespace

void expect_formula(Frame& frame, const Region& region, const TileFormula& formula,
                    std::span<const Argument> arguments) {
  const Elementwise work(frame, region, formula, arguments);
  if (!work.settle()) work.expect_each();
}

}  // namespace radiance
