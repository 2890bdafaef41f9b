// Serves a paged cache: each step writes its new tokens, then attends over what the steps so far have left.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "radiance/fixtures/plan.hpp"
#include "serving.hpp"
#include "states.hpp"

namespace radiance::scenario {
namespace {

// Which blocks each seat holds. The block given back last is taken first, so that dirty ones are reused at once.
class BlockTables {
 public:
  explicit BlockTables(Index page_size) : page_size_(page_size) {}

  void advance(const Turn& turn) {
    const bool frees = turn.step.action == Action::free;
    // The pages of rejected drafts go back first, so that another request may get them.
    for (const Placed& sequence : turn.batch) {
      if (!sequence.plan.padded) fit(sequence.seat, frees ? 0 : sequence.cached);
    }
    for (const Placed& sequence : turn.batch) {
      if (!sequence.plan.padded && !frees) fit(sequence.seat, sequence.cached + sequence.plan.length);
    }
  }

  const std::vector<Index>& of(Index seat) const { return tables_.at(seat); }
  /// The most that were taken at once, by all and by one.
  Index blocks() const { return blocks_; }
  Index columns() const { return columns_; }

 private:
  void fit(Index seat, Index tokens) {
    std::vector<Index>& table = tables_[seat];
    const Index pages = ceil_div(tokens, page_size_);
    for (; std::ssize(table) > pages; table.pop_back()) vacated_.push_back(table.back());
    for (; std::ssize(table) < pages; vacated_.pop_back()) {
      if (vacated_.empty()) vacated_.push_back(blocks_++);
      table.push_back(vacated_.back());
    }
    columns_ = std::max(columns_, pages);
  }

  Index page_size_;
  std::map<Index, std::vector<Index>> tables_;
  std::vector<Index> vacated_;
  Index blocks_ = 0;
  Index columns_ = 0;
};

Tensor row_at(const Tensor& cache, Index slot) {
  return cache.select(0, slot / cache.shape[1]).select(0, slot % cache.shape[1]);
}

class PageServing final : public Serving {
 public:
  PageServing(const Schedule& schedule, const std::vector<Turn>& turns)
      : members_(schedule.members), page_size_(members_.front().settings.integer("page_size")), tables_(page_size_) {
    for (std::size_t i = 0; i < members_.size(); ++i) (reads_pages(*members_[i].settings.op) ? reader_ : writer_) = i;
    BlockTables rehearsal(page_size_);
    for (const Turn& turn : turns) rehearsal.advance(turn);
    const Case& first = members_[reader_.value_or(0)].settings;
    const Index spare = reader_ ? first.integer("spare_pages") : 0;
    columns_ = rehearsal.columns() + spare;
    blocks_.resize(rehearsal.blocks() + spare + 1);
    std::iota(blocks_.begin(), blocks_.end(), 0);
    Random(first.integer("seed")).fork("blocks").shuffle(blocks_);
    const Fixture sample = make_fixture(first);
    model_ = sample.call.capture().inputs;
    for (const Operand cache : paged_caches(*first.op)) {
      const Tensor& drawn = *sample.call.input(cache);
      Shape shape = drawn.shape;
      shape[0] = std::ssize(blocks_);
      const std::string& name = (*first.op)[cache].name;
      if (shape[0] > largest_case_bytes / drawn.select(0, 0).bytes())
        throw InputError(
            fmt::format("{} would need {} blocks, and over {} GiB", name, shape[0], largest_case_bytes >> 30));
      fill_with_bits(caches_[name] = Tensor::allocate(drawn.format, shape),
                     poison_bits(sample.poison, drawn.format, cache));
    }
  }

  std::vector<std::size_t> begin(const Turn& turn) override {
    tables_.advance(turn);
    is_written_ = false;
    std::vector<std::size_t> called;
    if (turn.step.action == Action::free) return called;
    if (reader_) draw_tokens(turn);
    if (writer_) called.push_back(*writer_);
    if (reader_) called.push_back(*reader_);
    return called;
  }

  std::optional<Fixture> call_of(const Turn& turn, std::size_t member) override {
    Fixture fixture = member == writer_ ? write_of(turn) : read_of(turn);
    Capture capture = fixture.call.capture();
    keep_weights(fixture.call.op(), model_, capture);
    for (const auto& [name, cache] : caches_) replace(fixture, name, cache, capture);
    member == writer_ ? supply_rows(turn, fixture, capture) : supply_tables(turn, fixture, capture);
    fixture.call = fixture.call.with(std::move(capture));
    // A server captures no prefill in a graph.
    if (turn.step.action == Action::prefill) fixture.settings.at("launch") = "eager";
    return fixture;
  }

  void collect(const Turn& /*turn*/, const Call& call) override {
    if (reads_pages(call.op())) return;
    for (auto& [name, cache] : caches_) cache = call.capture().outputs.at(name).clone();
    is_written_ = true;
  }

  std::vector<std::string> describe(const Turn& turn, std::size_t /*member*/) const override {
    constexpr Index most_listed = 8;
    std::vector<std::string> places;
    for (std::size_t n = 0; n < turn.batch.size(); ++n) {
      const Placed& sequence = turn.batch[n];
      if (sequence.plan.padded) continue;
      const Index pages = std::ssize(tables_.of(sequence.seat));
      std::vector<Index> last;
      for (Index page = std::max<Index>(pages - most_listed, 0); page < pages; ++page)
        last.push_back(block_of(sequence, page));
      places.push_back(fmt::format("{} cached tokens of {}, then its new ones, in block{} {}{}", sequence.cached,
                                   turn.step.entries[n].request, pages > 1 ? "s" : "",
                                   pages > most_listed ? "...," : "", join_integers(last)));
    }
    return {"the cache holds " + join(places, "; ")};
  }

 private:
  struct Token {
    Index slot = -1;  ///< In the pool. A pad has none.
    Index sequence = 0;
    Index place = 0;  ///< Among its sequence's new tokens.
  };

  Index block_of(const Placed& sequence, Index page) const { return blocks_[tables_.of(sequence.seat)[page]]; }

  std::vector<Token> tokens_of(const Turn& turn, bool with_pads) const {
    std::vector<Token> tokens;
    for (Index n = 0; n < std::ssize(turn.batch); ++n) {
      const Placed& sequence = turn.batch[n];
      if (sequence.plan.padded && with_pads) tokens.resize(tokens.size() + sequence.plan.length);
      for (Index place = 0; !sequence.plan.padded && place < sequence.plan.length; ++place) {
        const Index position = sequence.cached + place;
        tokens.push_back({block_of(sequence, position / page_size_) * page_size_ + position % page_size_, n, place});
      }
    }
    if (with_pads) tokens.resize(tokens.size() + turn.step.extra_rows);
    return tokens;
  }

  // The reader's op draws the step as a batch without cached tokens, so that the new keys suit its queries.
  void draw_tokens(const Turn& turn) {
    std::vector<SequencePlan> sequences;
    for (const Placed& sequence : turn.batch)
      sequences.push_back({.length = sequence.plan.length, .padded = sequence.plan.padded});
    drawn_ = make_fixture(reseeded(members_[*reader_].settings, turn.request, turn.number)
                              .with("lengths", to_string(sequences))
                              .with("extra_rows", std::to_string(turn.step.extra_rows)));
  }

  Tensor drawn_row(const std::string& cache, const Token& token) const {
    const Tensors& inputs = drawn_->call.capture().inputs;
    const auto block = static_cast<Index>(inputs.at("block_table").value({token.sequence, token.place / page_size_}));
    return row_at(inputs.at(cache), block * page_size_ + token.place % page_size_);
  }

  // With skips=no, the server leaves the rows of pads out.
  std::vector<Token> written_tokens(const Turn& turn) const {
    return tokens_of(turn, members_[*writer_].settings.settings.at("skips") == "yes");
  }

  Fixture write_of(const Turn& turn) const {
    return make_fixture(reseeded(members_[*writer_].settings, turn.request, turn.number)
                            .with("tokens", std::to_string(written_tokens(turn).size()))
                            .with("skips", "no"));
  }

  void supply_rows(const Turn& turn, const Fixture& fixture, Capture& capture) const {
    const std::vector<Token> tokens = written_tokens(turn);
    for (Index row = 0; row < std::ssize(tokens); ++row) {
      capture.inputs.at("slot").set({row}, static_cast<double>(tokens[row].slot));
      for (const auto& [name, cache] : caches_) {
        const Operand source = rows_of(fixture.call.op(), name).value();
        const Tensor values = fixture.call.input(source)->select(0, row);
        if (tokens[row].slot < 0) {
          fill_with_bits(values, poison_bits(fixture.poison, values.format, source));
        } else if (drawn_) {
          convert(drawn_row(name, tokens[row]), values);
        }
      }
    }
  }

  // Where no kernel has written the new tokens, the server does.
  Fixture read_of(const Turn& turn) {
    for (const Token& token : is_written_ ? std::vector<Token>() : tokens_of(turn, false)) {
      for (const auto& [name, cache] : caches_) copy_elements(drawn_row(name, token), row_at(cache, token.slot));
    }
    return *drawn_;
  }

  // The entries that are not used name a block that nothing ever writes.
  void supply_tables(const Turn& turn, const Fixture& fixture, Capture& capture) const {
    const Index sequences = std::ssize(turn.batch);
    std::vector<double> lengths(sequences);
    std::vector<double> table(sequences * columns_, static_cast<double>(blocks_.back()));
    for (Index n = 0; n < sequences; ++n) {
      const Placed& sequence = turn.batch[n];
      if (sequence.plan.padded) continue;
      lengths[n] = static_cast<double>(sequence.cached + sequence.plan.length);
      for (Index page = 0; page < std::ssize(tables_.of(sequence.seat)); ++page)
        table[n * columns_ + page] = static_cast<double>(block_of(sequence, page));
    }
    replace(fixture, "kv_lengths", Tensor::from_values(Format::i32, {sequences}, lengths), capture);
    replace(fixture, "block_table", Tensor::from_values(Format::i32, {sequences, columns_}, table), capture);
  }

  const std::vector<Member>& members_;
  std::optional<std::size_t> reader_, writer_;
  Index page_size_;
  BlockTables tables_;
  Index columns_ = 0;
  std::vector<Index> blocks_;  ///< Where each block of the tables lies in the pool.
  Tensors model_;
  Tensors caches_;  ///< They start as poison, and freeing a block does not clean it.
  std::optional<Fixture> drawn_;
  bool is_written_ = false;
};

}  // namespace

std::unique_ptr<Serving> serve_pages(const Schedule& schedule, const std::vector<Turn>& turns) {
  return std::make_unique<PageServing>(schedule, turns);
}

}  // namespace radiance::scenario
