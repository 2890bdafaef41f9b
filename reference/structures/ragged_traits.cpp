// The classes of a ragged batch, and the batches that servers send.
#include <fmt/format.h>

#include <algorithm>

#include "ragged.hpp"

namespace radiance {
namespace {

using Sequences = std::vector<SequencePlan>;

Trait::Class batch_class(std::string name, Condition needs, std::function<bool(const Sequences&)> includes,
                         std::function<void(Random&, Sequences&)> make) {
  return {.name = std::move(name),
          .needs = std::move(needs),
          .includes = [includes](const Settings& settings, const Sizes&) { return includes(lengths_of(settings)); },
          .draw =
              [includes, make = std::move(make)](Drawing& drawing, const Sizes&) {
                change_lengths(drawing, [&](Sequences& drawn) {
                  if (!includes(drawn)) make(drawing.random, drawn);
                });
              }};
}

Index longest_of(const Sequences& sequences) {
  Index longest = 0;
  for (const SequencePlan& sequence : sequences) longest = std::max(longest, sequence.live() ? sequence.length : 0);
  return longest;
}

bool is_marked(char letter, const SequencePlan& sequence) {
  return letter == 'f' ? sequence.fresh : letter == 'a' ? sequence.accepted > 1 : sequence.cached > 0;
}

void unmark(char letter, SequencePlan& sequence) {
  if (letter == 'f') sequence.fresh = false;
  if (letter == 'a') sequence.accepted = std::min<Index>(sequence.accepted, 1);
  if (letter == 'c') sequence.cached = 0;
}

Trait count_trait() {
  Trait trait{.setting = "lengths", .knob = "count"};
  const auto add = [&](const char* name, Index least, Index most, Index most_drawn) {
    trait.classes.push_back(batch_class(
        name, {}, [=](const Sequences& all) { return std::ssize(all) >= least && std::ssize(all) <= most; },
        [=](Random& random, Sequences& drawn) {
          const Index count = random.between(least, most_drawn);
          while (std::ssize(drawn) < count) drawn.push_back(random.pick(drawn));
          drawn.resize(count);
        }));
  };
  add("one sequence", 1, 1, 1);
  add("2 to 16 sequences", 2, 16, 8);
  add("over 16 sequences", 17, Index{1} << 30, 40);
  return trait;
}

}  // namespace

Trait Ragged::length_trait() const {
  Trait trait{.setting = "lengths", .knob = "lengths"};
  // `on_tile` is whether the length is a multiple of 64, if that matters.
  const auto add = [&](const std::string& words, Index least, Index most, std::optional<bool> on_tile = {}) {
    if (least > spec.longest) return;
    const auto includes = [=](Index length) {
      return length >= least && length <= most && (!on_tile || *on_tile == (length % 64 == 0));
    };
    const auto make = [=, this](Random& random, Sequences& drawn) {
      const Index top = std::min({most, spec.longest, 4 * least});
      Index length = draw_size(random, length_axis(), top);
      while (!includes(length)) length = random.between(least, top);
      for (SequencePlan& sequence : drawn) sequence.length = std::min(sequence.length, length);
      drawn[0].length = length;
    };
    trait.classes.push_back(batch_class(
        "longest sequence " + words, least > 1 ? packed_ : Condition(),
        [=](const Sequences& all) { return includes(longest_of(all)); }, make));
  };
  if (spec.chunk == 0) add("of 1 token", 1, 1);
  add("of 2 to 6 tokens", 2, 6);
  add("of 7 to 63 tokens", 7, 63);
  add("a multiple of 64", 64, 1024, true);
  add("between multiples of 64", 65, 1024, false);
  add("over 1024 tokens", 1025, Index{1} << 30);
  return trait;
}

// The first kind of idle sequence that a batch has names its class.
Trait Ragged::idle_trait() const {
  struct Kind {
    const char* name;
    std::optional<Condition> needs;
    bool (*is)(const SequencePlan&);
    void (*set)(SequencePlan&, bool);
  };
  const auto when = [&](char letter) {
    return find_mark(letter) != nullptr ? std::optional(find_mark(letter)->when) : std::nullopt;
  };
  const std::vector<Kind> kinds{
      {"a discarded step", when('a'), [](const SequencePlan& s) { return s.live() && s.accepted == 0; },
       [](SequencePlan& s, bool is) { s.accepted = is ? 0 : std::max<Index>(s.accepted, 1); }},
      {"a padded sequence", when('p'), [](const SequencePlan& s) { return s.padded; },
       [](SequencePlan& s, bool is) { s.padded = is; }},
      {"an empty sequence", packed_, [](const SequencePlan& s) { return s.length == 0; },
       [](SequencePlan& s, bool is) { s.length = is ? 0 : std::max<Index>(s.length, 1); }}};
  const auto first_kind = [=](const Sequences& all) {
    return std::ranges::find_if(kinds, [&](const Kind& kind) { return std::ranges::any_of(all, kind.is); }) -
           kinds.begin();
  };
  Trait trait{.setting = "lengths", .knob = "count"};
  for (Index number = std::ssize(kinds); number >= 0; --number) {
    const bool is_kind = number < std::ssize(kinds);
    if (is_kind && !kinds[number].needs) continue;
    const auto make = [=](Random& random, Sequences& drawn) {
      if (is_kind && drawn.size() == 1) drawn.push_back(drawn[0]);
      for (SequencePlan& sequence : drawn) {
        for (const Kind& kind : kinds) kind.set(sequence, false);
      }
      if (is_kind) kinds[number].set(drawn[random.between(1, std::ssize(drawn) - 1)], true);
    };
    trait.classes.push_back(batch_class(
        is_kind ? kinds[number].name : "every sequence live", is_kind ? *kinds[number].needs : Condition(),
        [=](const Sequences& all) { return first_kind(all) == number; }, make));
  }
  return trait;
}

std::vector<Trait> Ragged::traits() const {
  std::vector<Trait> traits{count_trait(), length_trait(), idle_trait()};
  for (const auto& [letter, words] :
       {std::pair{'f', "without history"}, {'a', "with several accepted"}, {'c', "with cached tokens"}}) {
    const Mark* const mark = find_mark(letter);
    if (mark == nullptr) continue;
    const auto has = [mark](const Sequences& all) {
      return std::ranges::any_of(all, [&](const SequencePlan& s) { return s.live() && is_marked(mark->letter, s); });
    };
    const auto clear = [mark](Random&, Sequences& drawn) {
      for (SequencePlan& sequence : drawn) unmark(mark->letter, sequence);
    };
    const auto set = [mark](Random& random, Sequences& drawn) {
      for (int attempt = 0; attempt < 16 && !is_marked(mark->letter, drawn[0]); ++attempt) mark->draw(random, drawn[0]);
      drawn[0].accepted = std::max<Index>(drawn[0].accepted, 1);
    };
    traits.push_back({.setting = "lengths",
                      .classes = {batch_class(fmt::format("no sequence {}", words), {}, std::not_fn(has), clear),
                                  batch_class(fmt::format("a sequence {}", words), mark->when, has, set)}});
  }
  Trait& pad_rows = traits.emplace_back(Trait{.setting = "extra_rows"});
  const auto add = [&](const char* name, bool (*includes)(bool has_pad_rows, Index rows), const Shape& counts) {
    pad_rows.classes.push_back(
        {.name = name,
         .includes = [=, this](
                         const Settings& settings,
                         const Sizes& sizes) { return includes(settings.at("extra_rows") != "0", sizes[tokens]); },
         .draw = [=](Drawing& drawing, const Sizes&) { drawing.set("extra_rows", drawing.random.pick(counts)); }});
  };
  add("no trailing pad rows", [](bool has, Index) { return !has; }, {0});
  add("trailing pad rows", [](bool has, Index rows) { return has && rows % row_tile != 0; }, {1, 3, 8});
  add("pad rows up to a whole tile", [](bool has, Index rows) { return has && rows % row_tile == 0; }, {row_tile});
  return traits;
}

// A decode step has a sequence for each request. A prefill has as many tokens as 16 such steps, in up to three prompts.
void Ragged::serve(Drawing& drawing, Index load) const {
  Random& random = drawing.random;
  drawing.set("extra_rows", 0);
  const bool decodes = spec.longest < 64 || (find_mark('c') != nullptr && random.chance(0.5));
  const Index count = decodes ? std::min<Index>(load, 300) : std::min(load, random.pick<Index>({1, 1, 2, 3}));
  const bool has_drafts = holds(packed_, drawing.settings) && (spec.longest < 64 || random.chance(0.3));
  const Index drafts = has_drafts ? random.between(2, 4) : 1;
  Index left = std::min({16 * load, spec.longest_ever(), Index{4096}});
  Sequences batch;
  for (Index n = 0; n < count; ++n) {
    // In a few runs of like sequences, so that the case line stays short.
    if (n % ceil_div(count, 4) != 0) {
      batch.push_back(batch.back());
      continue;
    }
    SequencePlan& sequence = batch.emplace_back();
    sequence.length = decodes ? drafts : n + 1 == count ? left : random.between(1, std::max<Index>(left / 2, 1));
    left -= sequence.length;
    for (const Mark& mark : marks) {
      if (mark.letter != 'p' && holds(mark.when, drawing.settings)) mark.draw(random, sequence);
    }
    sequence.accepted = std::clamp<Index>(sequence.accepted, 1, drafts);
    sequence.cached = std::min(sequence.cached, 17 + 4096 / count);
  }
  drawing.set("lengths", to_string(batch));
}

}  // namespace radiance
