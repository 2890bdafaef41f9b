// How a ragged batch is drawn and varied.
#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <set>

#include "radiance/core/error.hpp"
#include "ragged.hpp"

namespace radiance {
namespace {

Index draw_length(Random& random, const AxisSpec& axis) {
  const double kind = random.uniform();
  if (kind < 0.12) return 0;
  if (kind < 0.35) return random.between(1, 6);
  // A last tile so short that the history reaches back into the one before.
  if (kind < 0.45 && axis.max > 130) return random.pick<Index>({64, 64, 128}) + random.between(1, 2);
  return draw_size(random, axis, axis.max);
}

// Runs of like sequences, so that the case line stays short. The first run and the last are live.
std::vector<SequencePlan> crowd_of(std::vector<SequencePlan> kinds, Index count) {
  kinds.resize(std::min<std::size_t>(kinds.size(), 4));
  kinds.push_back(kinds.front());
  std::vector<SequencePlan> sequences;
  for (Index n = 0; n < count; ++n) {
    SequencePlan& sequence = sequences.emplace_back(kinds[n * std::ssize(kinds) / count]);
    sequence.length = std::min<Index>(sequence.length, 2);
    sequence.accepted = std::min<Index>(sequence.accepted, 2);
    sequence.cached = std::min<Index>(sequence.cached, 17);
  }
  return sequences;
}

}  // namespace

void change_lengths(Drawing& drawing, const std::function<void(std::vector<SequencePlan>&)>& change) {
  if (!drawing.is_open("lengths")) return;
  std::vector<SequencePlan> sequences = lengths_of(drawing.settings);
  change(sequences);
  drawing.set("lengths", to_string(sequences));
}

const Ragged::Mark* Ragged::find_mark(char letter) const {
  const auto found = std::ranges::find(marks, letter, &Mark::letter);
  return found == marks.end() ? nullptr : &*found;
}

bool Ragged::allows(char letter, const Settings& settings) const {
  return find_mark(letter) != nullptr && holds(find_mark(letter)->when, settings);
}

std::vector<SettingSpec> Ragged::settings() const {
  std::string doc = "Tokens per sequence";
  for (const Mark& mark : marks) doc += "; " + mark.doc;
  return {{.name = "lengths",
           .doc = doc,
           .simplest = "1",
           .range = fmt::format("Up to {} sequences, of up to {} tokens", spec.most_sequences(), spec.longest_ever()),
           .canonical = [](const std::string& text) { return to_string(parse_lengths(text)); },
           .simpler = simpler_lengths},
          {.name = "extra_rows",
           .doc = "Pad rows after the last sequence",
           .simplest = "0",
           .meaning = "passes without trailing pad rows"}};
}

std::vector<SequencePlan> Ragged::draw_sequences(Drawing& drawing) const {
  Random& random = drawing.random;
  const AxisSpec axis = length_axis();
  std::vector<SequencePlan> drawn(random.pick<Index>({1, 1, 2, 2, 3, 3, 4, 5, 8, 17, 35}));
  for (SequencePlan& sequence : drawn) {
    if (holds(packed_, drawing.settings)) sequence.length = draw_length(random, axis);
    for (const Mark& mark : marks) {
      if (holds(mark.when, drawing.settings)) mark.draw(random, sequence);
    }
  }
  // One sequence is live, so that the case shows something. It comes first, where fitting the budget keeps it.
  drawn[0].padded = false;
  drawn[0].accepted = std::max<Index>(drawn[0].accepted, 1);
  if (drawn[0].length == 0) drawn[0].length = draw_size(random, axis, axis.max);
  return drawn;
}

Knob Ragged::count_knob(Drawing& drawing) const {
  const auto halve = [](std::vector<SequencePlan>& drawn) { drawn.resize(drawn.size() / 2); };
  const auto stretch = [this, &drawing] {
    const Index most = spec.most_sequences();
    const Index about = drawing.turn / 16 % 2 == 0 ? most : most >> drawing.random.between(1, 2);
    drawing.set("lengths", to_string(crowd_of(lengths_of(drawing.settings), about - drawing.random.between(0, 2))));
    return true;
  };
  return {
      .name = "count",
      .room = [&drawing](bool) { return drawing.stretched == "edges" ? 1 : std::ssize(lengths_of(drawing.settings)); },
      .enlarge = [] {},
      .halve = [&drawing, halve] { change_lengths(drawing, halve); },
      .stretch = stretch,
      .has_own_turn = true};
}

Knob Ragged::length_knob(Drawing& drawing) const {
  const auto room = [this, &drawing](bool at_largest) {
    if (drawing.stretched == "edges") return Index{1};
    return at_largest ? spec.longest : std::ranges::max(lengths_of(drawing.settings), {}, &SequencePlan::length).length;
  };
  const auto enlarge = [this, &drawing](std::vector<SequencePlan>& drawn) {
    for (int attempt = 0; attempt < 3 && holds(packed_, drawing.settings); ++attempt)
      drawn[0].length = std::max(drawn[0].length, draw_size(drawing.random, length_axis(), spec.longest));
  };
  const auto halve = [this, &drawing](std::vector<SequencePlan>& drawn) {
    Index& longest = std::ranges::max_element(drawn, {}, &SequencePlan::length)->length;
    longest = drawing.stretched == "lengths" ? longest / 2 : draw_size(drawing.random, length_axis(), longest / 2);
  };
  const auto stretch = [this, &drawing] {
    if (const Mark* accepted = find_mark('a')) drawing.set(accepted->when.setting, accepted->when.values.front());
    if (!holds(packed_, drawing.settings)) return false;
    change_lengths(drawing, [&](std::vector<SequencePlan>& drawn) {
      const Index longest = spec.longest_ever();
      drawn.resize(std::min<std::size_t>(drawn.size(), 3));
      drawn[0].length = longest - drawing.random.between(0, longest / 64);
      if (allows('a', drawing.settings)) drawn[0].accepted = longest - drawing.random.between(0, 1);
    });
    return true;
  };
  return {"lengths", room, [&drawing, enlarge] { change_lengths(drawing, enlarge); },
          [&drawing, halve] { change_lengths(drawing, halve); }, stretch};
}

// One batch with sequences that end at each edge and just past it, where a last tile is too short to hold the history.
Knob Ragged::edges_knob(Drawing& drawing) const {
  const auto comb = [this, &drawing](std::vector<SequencePlan>& drawn) {
    const bool can_be_fresh = allows('f', drawing.settings);
    drawn.clear();
    for (const Index edge : std::set(spec.edges.begin(), spec.edges.end())) {
      const bool is_fresh = can_be_fresh && drawing.random.chance(0.5);
      drawn.insert(drawn.end(), {{.length = edge, .fresh = is_fresh}, {.length = edge + 1}});
      if (can_be_fresh)
        drawn.insert(drawn.end(), {{.length = edge + 1, .fresh = true}, {.length = edge + 2, .fresh = !is_fresh}});
    }
  };
  return {.name = "edges",
          .room = [](bool) { return 1; },
          .enlarge = [] {},
          .halve = [] {},
          .stretch =
              [this, &drawing, comb] {
                if (holds(packed_, drawing.settings)) change_lengths(drawing, comb);
                return holds(packed_, drawing.settings);
              }};
}

std::vector<Knob> Ragged::draw(Drawing& drawing) const {
  drawing.set("extra_rows", drawing.aside.pick<Index>({0, 0, 1, 3, 8}));
  if (!drawing.is_open("lengths")) return {};
  drawing.set("lengths", to_string(draw_sequences(drawing)));
  std::vector<Knob> knobs{count_knob(drawing), length_knob(drawing)};
  if (spec.longest >= 64 && !spec.edges.empty()) knobs.push_back(edges_knob(drawing));
  return knobs;
}

void Ragged::keep_rows_few(Drawing& drawing) const {
  change_lengths(drawing, [&](std::vector<SequencePlan>& drawn) {
    drawn.resize(4);
    for (SequencePlan& sequence : drawn) sequence.length = std::clamp<Index>(sequence.length, 1, 8);
    if (drawing.settings.at("extra_rows") != "0") drawing.set("extra_rows", 1);
  });
}

void Ragged::finish(Drawing& drawing) const {
  // Within a chunk a token meets only those before it, so single tokens would show little.
  if (spec.chunk > 0 && holds(packed_, drawing.settings))
    change_lengths(drawing, [](std::vector<SequencePlan>& drawn) { drawn[0].length += drawn[0].length == 1 ? 1 : 0; });
  if (drawing.stretched != "count")
    change_lengths(drawing, [&](std::vector<SequencePlan>& drawn) { drawing.random.shuffle(drawn); });
  if (drawing.settings.at("extra_rows") != std::to_string(row_tile)) return;
  Index rows = 0;
  for (const SequencePlan& sequence : lengths_of(drawing.settings)) rows += sequence.length;
  drawing.set("extra_rows", row_tile - rows % row_tile);
}

void Ragged::plan(const Op& /*op*/, const Settings& settings, Sizes& sizes) const {
  const std::vector<SequencePlan> planned = lengths_of(settings);
  const auto require = [](bool is_met, std::string_view what) {
    if (!is_met) throw InputError(fmt::format("lengths has {}, which this op or mode lacks", what));
  };
  sizes.values[sequences.id] = std::ssize(planned);
  sizes.values[tokens.id] = parse_integer(settings.at("extra_rows"), "extra_rows");
  for (const SequencePlan& sequence : planned) {
    require(sequence.length == 1 || holds(packed_, settings), "a length other than 1 and so needs cu_seqlens");
    require(!sequence.padded || allows('p', settings), "a p and so needs slots");
    require(!sequence.fresh || allows('f', settings), "an f and so needs has_initial_state");
    require(sequence.accepted == 1 || allows('a', settings), "an a and so needs num_accepted");
    require(sequence.cached == 0 || allows('c', settings), "a c and so needs a paged cache");
    sizes.values[tokens.id] += sequence.length;
    if (chunks) sizes.values[chunks->id] += ceil_div(sequence.length, spec.chunk);
  }
}

std::vector<double> Ragged::indices(const OperandSpec& /*operand*/, const Shape& /*shape*/, const Settings& settings,
                                    const Sizes& /*sizes*/, Random /*random*/) const {
  std::vector<double> boundaries{0};
  for (const SequencePlan& sequence : lengths_of(settings))
    boundaries.push_back(boundaries.back() + static_cast<double>(sequence.length));
  return boundaries;
}

// In another order, with fewer live sequences and shorter ones.
void Ragged::vary(Settings& settings, const Sizes& /*sizes*/, Random random) const {
  std::vector<SequencePlan> varied = lengths_of(settings);
  const std::vector<SequencePlan> before = varied;
  std::ranges::rotate(varied, varied.begin() + 1);
  bool has_live = false;
  for (std::size_t n = 0; n < varied.size(); ++n) {
    SequencePlan& sequence = varied[n];
    const bool leaves = has_live && random.chance(0.5);
    has_live |= sequence.live();
    if (holds(packed_, settings) && sequence.length > 0) {
      // An operand with a row per chunk pins the number of chunks.
      const Index least = chunks ? round_up(sequence.length, spec.chunk) - spec.chunk + 1 : 1;
      sequence.length = leaves && !chunks ? 0 : random.between(least, std::max(least, sequence.length - 1));
    }
    sequence.padded |= leaves && allows('p', settings);
    // These stay at their row, so that their own structures can make each row's differ.
    sequence.fresh = before[n].fresh;
    sequence.accepted = before[n].accepted;
  }
  settings["lengths"] = to_string(varied);
}

void Ragged::add_features(const Settings& settings, Features& features) const {
  const std::vector<SequencePlan> planned = lengths_of(settings);
  std::vector<Index> lengths;
  for (const SequencePlan& sequence : planned) {
    if (!sequence.padded) lengths.push_back(sequence.length);
  }
  const auto add_range = [&](const std::string& feature, Index least, Index most) {
    if (least > spec.longest_ever()) return;
    features[feature] = std::ranges::any_of(lengths, [&](Index length) { return length >= least && length <= most; });
  };
  add_range("an empty sequence", 0, 0);
  add_range("length 1", 1, 1);
  add_range("length 2 to 6", 2, 6);
  add_range("length 7 to 64", 7, 64);
  add_range("length 65 to 4096", 65, 4096);
  add_range("length over 4096", 4097, std::numeric_limits<Index>::max());
  add_size_features("length", spec.edges, lengths, features);
  features["several sequences"] = lengths.size() > 1;
  features["over 256 sequences"] = planned.size() > 256;
  features["trailing pad rows"] = settings.at("extra_rows") != "0";
  if (find_mark('p') != nullptr) features["a padded sequence"] = lengths.size() < planned.size();
}

std::vector<Probe> Ragged::probes(const Settings& settings) const {
  std::vector<Probe> result{
      {"lengths", each_changed(settings, [](SequencePlan& s) { s.padded = false; }), "passes without padded sequences"},
      {"lengths", each_changed(settings, [](SequencePlan& s) { s.length = std::max<Index>(s.length, 1); }),
       "passes without empty sequences"}};
  if (spec.longest < 64) return result;
  const Index chunk = spec.chunk > 0 ? spec.chunk : 64;
  Probe whole{
      .setting = "lengths", .note = fmt::format("passes when every length is a multiple of {}", chunk), .axis = tokens};
  whole.note_if_only_tails = "only the last partial chunk is wrong: it " + whole.note;
  Index row = 0;
  whole.value = each_changed(settings, [&](SequencePlan& sequence) {
    row += sequence.length;
    whole.tails.push_back({row - sequence.length % chunk, sequence.length % chunk});
    sequence.length = round_up(sequence.length, chunk);
  });
  result.push_back(whole);
  return result;
}

}  // namespace radiance
