// The delta rule on a few tokens per sequence. `Source` supplies q, k and v, from memory or from a fused convolution.
#pragma once

#include "../arrivals.hpp"
#include "gdn_decode_rows.hpp"

namespace radiance::kernels {

/// The elements in an item.
template <class T>
inline constexpr int item_width = gpu::is_any<T> ? 1 : 4;

/// What one thread supplies for each token.
struct Item {
  int index;  ///< Its place among a token's parts.
  int part;   ///< 0 for q, 1 for k and 2 for v.
  unsigned head, element;
};

/// A block takes a band of rows within one value head of one sequence. For each token it stages its items in shared
/// memory, and then updates its rows. The last wave has no rows: it takes the gates, and whatever else has to wait.
template <class Source, class State, int BandRows>
struct Decode {
  using Rows = StateRows<State, BandRows>;
  static constexpr bool is_general = Rows::is_general;
  static constexpr int threads = Rows::threads + 32;
  static constexpr int resident_blocks = is_general ? 1 : 3;
  static constexpr int elements = 2 * Rows::most_keys + BandRows;
  static constexpr int rounds = ceil_div(elements / Source::width, Rows::threads);

  struct Shared {
    typename Rows::Token turns[2];  ///< Tokens take turns, so that one barrier per token is enough.
    bool guessed_right;
    bool keeps_keys;
  };
  /// Where a thread finds its share of a sequence.
  struct Places {
    typename Source::Place items[rounds];
    gpu::Scalar gate;
    Index state, out;
  };
  /// A sequence of one token, by the slots that it had before the previous kernel finished. The addresses are
  /// worked out then too.
  struct Guess {
    bool is_live;
    int slot, source_slot;
    Places places;
  };

  Source source;
  Sequences sequences;
  Gates gates;
  gpu::View state, out;
  Heads heads;
  int ratio;
  int head_bands;  ///< In a value head.
  int slots;
  float scale;
  KeyNorm key_norm;
  Arrivals::Word* counters;  ///< One for each sequence and key head, if the source has history.
  int first_sequence;

  RADIANCE_DEVICE Guess warm_cache() const {
    const int n = own_sequence();
    const bool looks = !is_general && n < gpu::smaller(sequences.count, sequences.rows);
    const int slot = looks ? sequences.slots.guess(n) : -1;
    const int source_slot = looks ? source.guess_slot(n) : -1;
    const bool is_live = is_below(slot, slots) && slot != sequences.null_slot && source.has_slot(source_slot);
    const Places places = locate(sequences.plain(n, is_live ? slot : 0), is_live ? source_slot : 0);
    if (is_live) prefetch(places, slot);
    return {is_live, slot, source_slot, places};
  }

  RADIANCE_DEVICE void operator()(Shared& shared, const Guess& guess) const {
    gpu::admit_next_kernel();
    const int n = own_sequence();
    const bool may_guess = !is_general && sequences.is_plain && guess.is_live;
    if (may_guess && walk<true>(shared, guess.places, sequences.plain(n, guess.slot), guess.source_slot)) return;
    const bool is_trailing = n == sequences.count;
    const int source_slot = is_trailing ? 0 : source.slot(n);
    const Sequence sequence = sequences[n];
    if (sequence.length == 0 || (sequence.is_padded && !is_trailing && !sequences.zeroes_pad_rows)) return;
    if (sequence.is_padded) return zero_rows(sequence);
    walk<false>(shared, locate(sequence, source_slot), sequence, source_slot);
  }

 private:
  struct Band {
    unsigned head, value;  ///< Of its first row.
    int rows;
  };

  RADIANCE_DEVICE int own_sequence() const { return first_sequence + gpu::block_index().z; }
  RADIANCE_DEVICE Band own_band() const {
    const unsigned index = gpu::block_index().x;
    const unsigned count = is_general ? head_bands : served_head_size / BandRows;
    const unsigned value = index % count * BandRows;
    return {gpu::block_index().y * ratio + index / count, value,
            is_general ? gpu::smaller<int>(BandRows, heads.value_size - value) : BandRows};
  }
  RADIANCE_DEVICE Arrivals::Word* counter() const {
    return counters + own_sequence() * heads.key_heads + gpu::block_index().y;
  }
  static RADIANCE_DEVICE bool takes_gates() { return gpu::thread_index() >= Rows::threads; }
  static RADIANCE_DEVICE bool is_leader() { return gpu::thread_index() == Rows::threads; }
  RADIANCE_DEVICE bool has_row() const {
    return is_general ? static_cast<int>(Rows::group()) < own_band().rows : !takes_gates();
  }

  /// On the vector path q, k and v each have a wave of their own.
  RADIANCE_DEVICE Item own_item(int round) const {
    const Band band = own_band();
    const int index = (round * Rows::threads + gpu::thread_index()) * Source::width;
    const int part = index < Rows::most_keys ? 0 : index < 2 * Rows::most_keys ? 1 : 2;
    const unsigned place = index - part * Rows::most_keys;
    return {index, part, part < 2 ? gpu::block_index().y : band.head, place + (part < 2 ? 0 : band.value)};
  }

  /// Calls `visit(round, item)` for those of this thread's items that exist.
  template <class Visit>
  RADIANCE_DEVICE void for_each_item(const Visit& visit) const {
    RADIANCE_UNROLL
    for (int round = 0; round < rounds; ++round) {
      const Item item = own_item(round);
      const int end = item.part < 2 ? heads.key_size : own_band().value + own_band().rows;
      const bool exists = is_general ? !takes_gates() && is_below(item.element, end) : item.index < elements;
      if (exists) visit(round, item);
    }
  }

  /// Neighbouring lanes take the inputs of the gate.
  RADIANCE_DEVICE gpu::Scalar gate_input(int token) const {
    return gates.input(gpu::thread_index() & (Gates::inputs - 1), token, own_band().head);
  }
  RADIANCE_DEVICE Index state_offset(int slot) const {
    return Rows(state, heads.key_size).offset(slot, own_band().head, own_band().value);
  }
  RADIANCE_DEVICE Index out_offset(unsigned token, unsigned row) const {
    return out.offset(token, own_band().head, own_band().value + row);
  }

  RADIANCE_DEVICE Places locate(const Sequence& sequence, int source_slot) const {
    Sequence history = sequence;  // The same sequence, as the source's own pool knows it.
    history.slot = source_slot;
    Places places{
        {}, gate_input(sequence.begin), state_offset(sequence.slot), out_offset(sequence.begin, Rows::output_row())};
    RADIANCE_UNROLL
    for (int round = 0; round < rounds; ++round) places.items[round] = source.locate(history, heads, own_item(round));
    return places;
  }

  RADIANCE_DEVICE void prefetch(const Places& places, int slot) const {
    if constexpr (!is_general) {
      // One lane asks for each sector.
      for_each_item([&](int round, const Item& item) {
        if (item.index % 16 == 0) source.prefetch(places.items[round]);
      });
      if (is_below(gpu::thread_index() - Rows::threads, Gates::inputs)) gpu::prefetch(places.gate.address);
      if (!is_leader()) return;
      if (Source::has_history) gpu::prefetch(counter());
      // About what memory delivers in the gap between two kernels. Asking for more slows both.
      constexpr int early_bytes = 3 << 20;
      constexpr int band_bytes = BandRows * served_head_size * sizeof(State);
      const int index =
          (own_sequence() * gpu::grid_size().y + gpu::block_index().y) * gpu::grid_size().x + gpu::block_index().x;
      if (is_below(index, early_bytes / band_bytes))
        gpu::prefetch(state.at<State>(slot, own_band().head) + own_band().value * served_head_size, band_bytes);
    }
  }

  /// A guessed sequence does not wait for its slots: they are read again beside the loads that depend on them. If they
  /// have changed, this returns false and has written nothing.
  template <bool IsGuessed>
  RADIANCE_DEVICE bool walk(Shared& shared, const Places& places, const Sequence& sequence, int source_slot) const {
    // The gate and the items go first. Behind the state's loads, they would hold up every row until the last had
    // arrived.
    gpu::Scalar::Halves gate{};
    int slot_now = 0;
    int source_slot_now = 0;
    if (takes_gates()) {
      gate = places.gate.load();
      if (IsGuessed) slot_now = sequences.slots(own_sequence());
      if (IsGuessed) source_slot_now = source.slot(own_sequence());
    }
    typename Source::Stream streams[rounds] = {};
    for_each_item([&](int round, const Item&) { streams[round] = source.open(places.items[round], sequence); });
    Rows rows(state, heads.key_size);
    if (has_row()) rows.load(places.state);
    RADIANCE_NO_UNROLL
    for (int position = 0; position < sequence.length; ++position) {
      typename Rows::Token& token = shared.turns[position % 2];
      const int slot = IsGuessed ? sequence.slot : destination(sequence, position);
      if (position > 0) {
        for_each_item([&](int round, const Item&) { source.advance(streams[round], places.items[round], position); });
        if (takes_gates()) gate = gate_input(sequence.begin + position).load();
      }
      if (takes_gates()) stage_gate(token, places.gate.value(gate));
      if (IsGuessed && is_leader()) shared.guessed_right = slot_now == slot && source_slot_now == source_slot;
      for_each_item([&](int round, const Item& item) {
        *reinterpret_cast<gpu::Floats<Source::width>*>(token.parts + item.index) = source.values(streams[round]);
      });
      gpu::sync_block();
      if (IsGuessed && !shared.guessed_right) return false;

      // Every block of a key head reads the history of its q and k. The last to have done so overwrites it.
      const bool meets = Source::has_history && position == 0;
      if (meets && is_leader()) shared.keeps_keys = Arrivals(counter(), gpu::grid_size().x).arrive_last();
      // Lanes that shuffle together skip together.
      if (is_general ? gpu::thread_index() / 32 * (32 / Rows::lanes) < own_band().rows : has_row()) {
        const bool writes = !is_general || has_row();
        rows.update(token, key_norm, writes && slot != sequences.null_slot,
                    IsGuessed ? places.state : state_offset(slot));
        const float value = rows.output(token, key_norm, scale);
        if (writes && Rows::has_output()) write(places.out + position * out.strides[0], value);
      }
      if (meets) gpu::sync_block();
      if constexpr (Source::has_history) {
        for_each_item([&](int round, const Item& item) {
          if (item.part == 2 || shared.keeps_keys) source.keep(streams[round], places.items[round], sequence, position);
        });
      }
    }
    return true;
  }

  static RADIANCE_DEVICE void stage_gate(typename Rows::Token& token, float input) {
    const Gate gate = Gates::from([&](int index) { return gpu::shuffle(input, index); });
    if (!is_leader()) return;
    token.decay = gpu::fast_exp(gate.log_decay);
    token.beta = gate.beta;
  }

  /// With one slot per sequence, only the last state is kept.
  RADIANCE_DEVICE int destination(const Sequence& sequence, int position) const {
    if (sequences.slots.column_bytes != 0) return sequences.slots(own_sequence(), position);
    return position + 1 == sequence.length ? sequence.slot : sequences.null_slot;
  }

  RADIANCE_DEVICE void write(Index offset, float value) const {
    gpu::Run(out, 2, offset, 1).store<std::conditional_t<is_general, gpu::Any, gpu::Bf16>>(gpu::Floats<1>{value});
  }

  RADIANCE_DEVICE void zero_rows(const Sequence& sequence) const {
    RADIANCE_NO_UNROLL
    for (int i = 0; gpu::thread_index() < own_band().rows && i < sequence.length; ++i)
      write(out_offset(sequence.begin + i, gpu::thread_index()), 0);
  }
};

/// `Source<T>` is built from the launch, and `is_typed` says whether it can have bf16 elements.
template <template <class> class Source>
void launch_decode(const Launch& call, int key_heads, bool is_typed) {
  const Tensor& state = call["state"];
  const Heads heads{key_heads, extent(call, "state", 3), extent(call, "state", 1), extent(call, "state", 2)};
  const Sequences sequences(call, "out");
  const auto launch_as = [&]<class T, class State, int BandRows>() {
    using Chosen = Decode<Source<T>, State, BandRows>;
    if (heads.key_size > Chosen::Rows::most_keys) throw Decline("key_size is at most 256");
    const int ratio = heads.value_heads / key_heads;
    const int head_bands = blocks_for(heads.value_size, BandRows);
    const int count = sequences.to_cover(call.word("pad_rows") != "untouched");
    // Neighbouring blocks take neighbouring bands, so sequences go along z, which is short.
    constexpr int most_layers = 65535;
    for (int first = 0; first < count; first += most_layers) {
      gpu::launch(call.stream, {ratio * head_bands, key_heads, std::min(count - first, most_layers)},
                  Chosen{Source<T>(call), sequences, Gates(call), gpu::View(state), gpu::View(call["out"]), heads,
                         ratio, head_bands, extent(call, "state", 0), static_cast<float>(call.real("scale")),
                         KeyNorm{call.word("l2norm") == "1" ? static_cast<float>(call.real("eps")) : -1},
                         reinterpret_cast<Arrivals::Word*>(call.scratch), first});
    }
  };
  const auto launch_served = [&]<class State>(State) {
    // Narrow bands finish sooner, if each has a multiprocessor of a large GPU to itself.
    constexpr Index few_heads = 32;
    if (Index{sequences.count} * heads.value_heads <= few_heads)
      return launch_as.template operator()<gpu::Bf16, State, 32>();
    launch_as.template operator()<gpu::Bf16, State, 64>();
  };
  const bool is_served = is_typed && call["out"].format == Format::bf16 && heads.key_size == served_head_size &&
                         heads.value_size == served_head_size && state.strides[2] == served_head_size;
  if (is_served && gpu::holds_packs(&state, Format::f32, 4)) return launch_served(float{});
  if (is_served && gpu::holds_packs(&state, Format::bf16, 8)) return launch_served(gpu::Bf16{});
  launch_as.template operator()<gpu::Any, gpu::Any, 32>();
}

}  // namespace radiance::kernels
