// Keys and values in pages, which a table lists for each sequence. Sequences may share pages.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "radiance/core/error.hpp"
#include "radiance/reference/routes.hpp"
#include "ragged.hpp"

namespace radiance {
namespace {

constexpr Index longest_context = 131072;

Index number(const Settings& settings, const std::string& name) { return parse_integer(settings.at(name), name); }

Index draw_context(Random& random, Index most) {
  return draw_size(random, {.min = 0, .edges = {16, 32, 64, 128, 256, 512, 1024, 2048}}, most);
}

// The positions that some query of a live sequence sees.
Span visible_keys(const Capture& capture, const Sequence& sequence, Index n) {
  const Index length = integer_at(capture.inputs.at("kv_lengths"), {n});
  const Index window = number(capture.params, "window");
  const Index first = window > 0 ? std::max<Index>(length - sequence.tokens.count - window + 1, 0) : 0;
  return {first, length - first};
}

class PagedCache final : public Structure {
 public:
  PagedKeys keys;
  Axis pages;

  std::vector<SettingSpec> settings() const override {
    return {{.name = "shared_pages",
             .doc = "How many leading pages the sequences share, where their cached tokens fill them",
             .simplest = "0",
             .range = "0 to 64",
             .meaning = "passes when no sequences share a page"},
            {.name = "spare_pages",
             .doc = "Blocks that no sequence uses, and as many more columns of block_table",
             .simplest = "0",
             .range = "0 to 3",
             .meaning = "passes when the pool and the table are no larger than they need be"}};
  }

  std::vector<Knob> draw(Drawing& drawing) const override {
    Random& random = drawing.random;
    drawing.set("shared_pages", random.pick<Index>({0, 0, 0, 1, 2, 64}));
    drawing.set("spare_pages", random.between(0, 3));
    if (!drawing.is_open("lengths")) return {};
    change_lengths(drawing, [&](std::vector<SequencePlan>& drawn) {
      // Kernels have paths of their own for a batch that only decodes, or only verifies drafts.
      const Index most = random.pick<Index>({1, 1, 10, longest_context, longest_context});
      for (SequencePlan& sequence : drawn) {
        if (sequence.length > most) sequence.length = random.between(1, most);
        // Half end beside the edge of a page or of the window.
        const Index edge = number(drawing.settings, random.chance(0.5) ? "window" : "page_size") * random.between(1, 2);
        if (edge > 0 && random.chance(0.5))
          sequence.cached = std::max<Index>(edge + random.between(-1, 1) - sequence.length, 0);
      }
    });
    return {context_knob(drawing)};
  }

  // Past this, kernels split the keys among blocks of threads.
  std::vector<Trait> traits() const override {
    constexpr Index unsplit = 2048;
    Trait trait{.setting = "lengths", .knob = "context"};
    for (const bool is_long : {false, true}) {
      const auto includes = [=](const Settings& settings, const Sizes&) {
        const auto is_split = [](const SequencePlan& s) { return s.live() && s.cached > unsplit; };
        return is_long == std::ranges::any_of(lengths_of(settings), is_split);
      };
      const auto draw = [=](Drawing& drawing, const Sizes&) {
        change_lengths(drawing, [&](std::vector<SequencePlan>& drawn) {
          for (SequencePlan& sequence : drawn) sequence.cached = std::min(sequence.cached, is_long ? 64 : unsplit);
          if (is_long)
            drawn[0].cached = 512 * drawing.random.between(5, 9) + drawing.random.pick<Index>({-1, 0, 0, 77});
        });
      };
      trait.classes.push_back({.name = fmt::format("{} {} cached tokens", is_long ? "over" : "up to", unsplit),
                               .includes = includes,
                               .draw = draw});
    }
    return {trait};
  }

  // A block for each page, the spare ones, and one for the entries of the table that are not used.
  void plan(const Op& /*op*/, const Settings& settings, Sizes& sizes) const override {
    const Index spare = number(settings, "spare_pages");
    const Index sharing = number(settings, "shared_pages");
    Index longest = 0;
    Index most_shared = 0;
    Index own = 0;
    for (const SequencePlan& sequence : lengths_of(settings)) {
      if (sequence.padded) continue;
      longest = std::max(longest, sequence.cached + sequence.length);
      if (!sequence.live()) continue;
      const Index shared = std::min(sharing, sequence.cached / sizes[keys.page_size]);
      most_shared = std::max(most_shared, shared);
      own += pages_of(sequence, sizes) - shared;
    }
    sizes.values[keys.keys.id] = longest;
    sizes.values[pages.id] = std::max<Index>(ceil_div(longest, sizes[keys.page_size]), 1) + spare;
    sizes.values[keys.blocks.id] = most_shared + own + spare + 1;
  }

  std::vector<double> indices(const OperandSpec& operand, const Shape& shape, const Settings& settings,
                              const Sizes& sizes, Random random) const override {
    const std::vector<SequencePlan> sequences = lengths_of(settings);
    std::vector<double> values;
    if (!operand.indexes) {
      for (const SequencePlan& sequence : sequences)
        values.push_back(sequence.padded ? 0 : static_cast<double>(sequence.cached + sequence.length));
      return values;
    }
    std::vector<double> blocks(sizes[keys.blocks]);
    std::iota(blocks.begin(), blocks.end(), 0.0);
    random.shuffle(blocks);
    // The entries that are not used name a block of poison. The shared blocks come first.
    values.assign(element_count(shape), blocks.back());
    auto last_taken = blocks.end() - 1;
    for (Index n = 0; n < shape[0]; ++n) {
      const Index shared = shared_pages(sequences[n], settings);
      for (Index page = 0; sequences[n].live() && page < pages_of(sequences[n], sizes); ++page)
        values[n * shape[1] + page] = page < shared ? blocks[page] : *--last_taken;
    }
    return values;
  }

  void add_features(const Settings& settings, Features& features) const override {
    const Index page_size = number(settings, "page_size");
    Index sharers = 0;
    for (const SequencePlan& sequence : lengths_of(settings)) {
      const Index length = sequence.live() ? sequence.cached + sequence.length : 0;
      features["a partly filled page"] |= length % page_size != 0;
      features["several pages"] |= length > page_size;
      features["over 65536 keys"] |= length > 65536;
      sharers += sequence.live() && shared_pages(sequence, settings) > 0 ? 1 : 0;
    }
    features["a shared page"] = sharers > 1;
  }

  std::vector<Probe> probes(const Settings& settings) const override {
    const Index page_size = number(settings, "page_size");
    const auto fill_pages = [&](SequencePlan& s) { s.cached = round_up(s.cached + s.length, page_size) - s.length; };
    return {{"lengths", each_changed(settings, [](SequencePlan& s) { s.cached = 0; }), "passes without cached tokens"},
            {"lengths", each_changed(settings, fill_pages), "passes when every sequence ends with a full page"}};
  }

  void bind(const Op& /*op*/, const Capture& capture, Sizes& sizes, Batch& batch) const override {
    if (number(capture.params, "window") < 0)
      throw InputError("the parameter window must be a count of keys, or 0 for none");
    Index& longest = sizes.values[keys.keys.id] = 0;
    for (Index n = 0; n < std::ssize(batch.sequences); ++n) {
      Sequence& sequence = batch.sequences[n];
      const Index length = integer_at(capture.inputs.at("kv_lengths"), {n});
      sequence.padded = length == 0;
      if (!sequence.live()) continue;
      if (length < (capture.params.at("causal") == "1" ? sequence.tokens.count : 0)) {
        throw InputError(fmt::format("kv_lengths of sequence {} is {}, but must count its {} new tokens too", n, length,
                                     sequence.tokens.count));
      }
      if (sizes[keys.page_size] == 0 || ceil_div(length, sizes[keys.page_size]) > sizes[pages]) {
        throw InputError(
            fmt::format("kv_lengths of sequence {} is {}, past the end of block_table: that has {} pages of {}", n,
                        length, sizes[pages], sizes[keys.page_size]));
      }
      longest = std::max(longest, length);
      for_each_page(capture, sizes, visible_keys(capture, sequence, n), n, [&](Index page, Index block) {
        if (block >= 0 && block < sizes[keys.blocks]) return;
        throw InputError(
            fmt::format("block_table of sequence {} is {} at page {}, outside the pool: that has {} blocks", n, block,
                        page, sizes[keys.blocks]));
      });
    }
  }

  // A page that reaches into the window holds real keys from its start. The rest of the last page holds anything.
  void reads(const Call& call, Operand operand, Usage& usage) const override {
    const bool is_cache = call.form(operand).find(keys.blocks) == 0;
    if (!is_cache && !call.form(operand).find(*call.batch().tokens)) return;
    if (is_cache) {
      usage = Usage(call.shape(operand), 0, 2, Use::free);
      usage.positions.resize(usage.uses.size());
    }
    const Index page_size = call.sizes()[keys.page_size];
    for (Index n = 0; n < std::ssize(call.batch().sequences); ++n) {
      const Sequence& sequence = call.batch().sequences[n];
      if (!sequence.live()) continue;
      const Span visible = visible_keys(call.capture(), sequence, n);
      if (!is_cache) {
        for (Index row = sequence.tokens.begin; row < sequence.tokens.end(); ++row)
          usage.positions[row] += visible.end() - sequence.tokens.count;
        continue;
      }
      for_each_page(call.capture(), call.sizes(), visible, n, [&](Index page, Index block) {
        for (Index row = 0; row < std::min(page_size, visible.end() - page * page_size); ++row) {
          usage.uses[block * page_size + row] = Use::used;
          usage.positions[block * page_size + row] = page * page_size + row;
        }
      });
    }
  }

  void cut(const Call& call, const Portion& portion, Cut& cut) const override {
    const bool is_causal = call.capture().params.at("causal") == "1";
    std::vector<double> lengths;
    std::set<Index> blocks;
    Index columns = 0;
    for (Index n = portion.sequences.begin; n < portion.sequences.end(); ++n) {
      const Sequence& sequence = call.batch().sequences[n];
      Span visible = sequence.live() ? visible_keys(call.capture(), sequence, n) : Span{0, 0};
      // The keys of the tokens that go from the end go with them, if no earlier query sees those.
      if (sequence.live() && is_causal) visible.count -= sequence.tokens.count - kept_tokens(portion, sequence).end();
      lengths.push_back(static_cast<double>(visible.end()));
      for_each_page(call.capture(), call.sizes(), visible, n, [&](Index page, Index block) {
        blocks.insert(block);
        columns = std::max(columns, page + 1);
      });
    }
    cut.indices["kv_lengths"] =
        Tensor::from_values(call.input(keys.kv_lengths)->format, {std::ssize(lengths)}, lengths);
    if (!portion.trims || blocks.empty()) return;
    cut.kept[keys.blocks.id] = {blocks.begin(), blocks.end()};
    cut.lost[keys.blocks.id] = 0;
    std::vector<Index>& kept_pages = cut.kept[pages.id] = std::vector<Index>(columns);
    std::iota(kept_pages.begin(), kept_pages.end(), 0);
  }

  void resume(const Call& head, Capture& /*rest*/) const override {
    if (head.capture().params.at("causal") == "0" && head.capture().params.at("window") != "0")
      throw Decline("the windows of the first part would move");
  }

 private:
  static Index shared_pages(const SequencePlan& sequence, const Settings& settings) {
    return std::min(number(settings, "shared_pages"), sequence.cached / number(settings, "page_size"));
  }

  Index pages_of(const SequencePlan& sequence, const Sizes& sizes) const {
    return ceil_div(sequence.cached + sequence.length, sizes[keys.page_size]);
  }

  void for_each_page(const Capture& capture, const Sizes& sizes, Span positions, Index n,
                     const std::function<void(Index page, Index block)>& visit) const {
    const Tensor& table = capture.inputs.at("block_table");
    const Index page_size = sizes[keys.page_size];
    for (Index page = positions.begin / page_size; page * page_size < positions.end(); ++page)
      visit(page, integer_at(table, {n, page}));
  }

  static Knob context_knob(Drawing& drawing) {
    const auto room = [&drawing](bool at_largest) {
      return at_largest ? longest_context
                        : std::ranges::max(lengths_of(drawing.settings), {}, &SequencePlan::cached).cached;
    };
    const auto raise = [&drawing](Index cached) {
      change_lengths(drawing,
                     [&](std::vector<SequencePlan>& drawn) { drawn[0].cached = std::max(drawn[0].cached, cached); });
    };
    const auto halve = [&drawing](std::vector<SequencePlan>& drawn) {
      // Like sequences stay alike, so that a crowd's line stays short.
      const Index most = std::ranges::max(drawn, {}, &SequencePlan::cached).cached;
      const Index less = draw_context(drawing.random, most / 2);
      for (SequencePlan& sequence : drawn) sequence.cached = sequence.cached == most ? less : sequence.cached;
    };
    const auto stretch = [&drawing, raise] {
      raise(longest_context - drawing.random.between(0, longest_context / 64));
      // Only these show one key among so many.
      drawing.set("scores", drawing.random.pick<std::string>({"flat", "flat", "needle"}));
      return true;
    };
    return {"context", room, [&drawing, raise] { raise(drawing.random.between(1024, 16384)); },
            [&drawing, halve] { change_lengths(drawing, halve); }, stretch};
  }
};

}  // namespace

Axis declare_page_size(OpBuilder& op) {
  return op.axis({.name = "page_size",
                  .item = "row",
                  .doc = "tokens per page",
                  .max = 784,
                  .edges = {1, 8, 16, 16, 16, 16, 32, 64, 128, 256, 528, 784},
                  .on_edge = 0.85});
}

PagedKeys declare_paged_cache(OpBuilder& op, const PackedBatch& batch) {
  const auto cache = std::make_shared<PagedCache>();
  op->structures.push_back(cache);
  const auto owned = [&](const char* name, const char* item, const char* doc) {
    return op.axis({.name = name, .item = item, .doc = doc, .min = 0, .owner = cache.get()});
  };
  PagedKeys& keys = cache->keys;
  keys.page_size = declare_page_size(op);
  keys.blocks = owned("blocks", "block", "pages of the pool");
  keys.keys = owned("keys", "key", "the largest of kv_lengths");
  cache->pages = owned("pages", "page", "columns of block_table");
  keys.kv_lengths =
      op.operand({.name = "kv_lengths",
                  .doc = "The keys of each sequence, those of its new tokens included. 0 marks a padded one",
                  .forms = {{{batch.sequences}}},
                  .format = "i32",
                  .strides = Strides::dense,
                  .owner = cache.get()});
  keys.block_table = op.operand({.name = "block_table",
                                 .doc = "The block of each page. Pages that no query sees may have any entry",
                                 .forms = {{{batch.sequences, cache->pages}}},
                                 .format = "i32",
                                 .owner = cache.get(),
                                 .indexes = keys.blocks});
  keys.causal = op.param({.name = "causal",
                          .doc = "Whether a query sees no key after its own position",
                          .values = {"1", "1", "1", "0"},
                          .synonyms = {{"true", "1"}, {"false", "0"}}});
  keys.window = op.param({"window",
                          "A query at p sees no key at p - window or before. 0 for none",
                          ParamType::integer,
                          {"0", "0", "0", "0", "1", "17", "32", "128", "1024"}});
  declare_pad_rows(op);
  std::vector<Ragged::Mark>& marks = batch.ragged->marks;
  marks.push_back(
      {'p', "p marks a padded one", {}, [](Random& random, SequencePlan& s) { s.padded = random.chance(0.1); }});
  marks.push_back(
      {'c',
       fmt::format("cN one that follows N cached tokens, up to {}", longest_context),
       {},
       [](Random& random, SequencePlan& s) { s.cached = random.chance(0.2) ? 0 : draw_context(random, 4200); }});
  return keys;
}

}  // namespace radiance
