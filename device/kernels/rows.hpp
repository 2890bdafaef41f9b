// Kernels that compute each row on its own. A source makes the values, eight channels at a time, and an ending stores
// them. A thread asks for its share of a row at once and holds it in registers, so that memory stays busy.
#pragma once

#include "gdn/gates.hpp"
#include "kernels.hpp"
#include "team.hpp"

namespace radiance::kernels {

inline constexpr int pack_width = 8;
using Eight = gpu::Floats<pack_width>;

/// An operand of [tokens, channels], or of [tokens, heads, channels] with the head in the grid's y.
struct RowView {
  gpu::View view;
  int channels = 0, element_bytes = 0;

  explicit RowView(const Tensor* tensor) : view(tensor) {
    if (tensor == nullptr) return;
    channels = static_cast<int>(tensor->shape.back());
    element_bytes = static_cast<int>(tensor->element_bytes());
    if (tensor->rank() == 1) view.strides[1] = std::exchange(view.strides[0], 0);
    if (tensor->rank() == 3) std::swap(view.strides[1], view.strides[2]);
  }

  RADIANCE_DEVICE gpu::Run operator[](int row) const {
    // From a pointer to the row, each address takes one instruction.
    gpu::View line = view;
    line.data += view.offset(row, 0, gpu::block_index().y) * element_bytes;
    return {line, 1, 0, channels};
  }
};

template <class T>
RADIANCE_DEVICE Eight load_eight(const gpu::Run& row, int channel) {
  return widen(row.from<T>(channel).template load<T, pack_width>());
}
template <class T>
RADIANCE_DEVICE void store_eight(const gpu::Run& row, int channel, const Eight& values) {
  row.from<T>(channel).template store<T>(values);
}

/// A thread takes about so many packs of a long row, which spreads the cost of its reductions.
inline constexpr int usual_turns = 5;
/// The turns whose values are held. Those of later turns are read again.
template <class T>
inline constexpr int held_turns = gpu::is_any<T> ? 0 : usual_turns;
template <class T>
RADIANCE_DEVICE bool is_held(int turn) {
  return !gpu::is_any<T> && turn < usual_turns;
}

/// What a thread knows of its row.
struct RowPlace {
  const Teams& teams;
  Teams::Shared& shared;
  int row;
  int first;  ///< Its channels begin here, and again every `step`,
  int step;
  int end;  ///< up to here.

  /// Calls `visit(channel, turn)`. The turn is a constant once this is unrolled, so it can index registers.
  template <class T, class Visit>
  RADIANCE_DEVICE void each_held(int limit, const Visit& visit) const {
    RADIANCE_UNROLL
    for (int turn = 0; turn < held_turns<T>; ++turn) {
      if (first + turn * step < limit) visit(first + turn * step, turn);
    }
  }
  template <class T, class Visit>
  RADIANCE_DEVICE void each(int limit, const Visit& visit) const {
    each_held<T>(limit, visit);
    RADIANCE_NO_UNROLL
    for (int channel = first + held_turns<T> * step; channel < limit; channel += step) visit(channel, held_turns<T>);
  }
};

template <class T>
struct HeldRow {
  gpu::Run run;
  gpu::Pack<T, pack_width> packs[usual_turns];  // Zeros would hold registers from the start.

  RADIANCE_DEVICE HeldRow(const gpu::Run& row, const RowPlace& place) : run(row) {
    place.each_held<T>(
        place.end, [&](int channel, int turn) { packs[turn] = run.from<T>(channel).template load<T, pack_width>(); });
  }

  RADIANCE_DEVICE Eight operator()(int channel, int turn) const {
    return is_held<T>(turn) ? widen(packs[turn]) : load_eight<T>(run, channel);
  }
  RADIANCE_DEVICE void store(int channel, int turn, const Eight& values) {
    if (is_held<T>(turn)) packs[turn] = gpu::narrow_pack<T>(values);
    store_eight<T>(run, channel, values);
  }
};

struct Copied {
  static constexpr int resident_blocks = 4;

  RowView x;

  template <class T>
  RADIANCE_DEVICE auto open(const RowPlace& place) const {
    return HeldRow<T>(x[place.row], place);
  }
};

struct Stored {
  static constexpr int most_blocks = 8;

  RowView out;

  template <class T, class Use>
  void specialised(const Teams& /*teams*/, const Use& use) const {
    use(*this);
  }
  template <class T, class Values>
  RADIANCE_DEVICE void write(const RowPlace& place, const Values& values) const {
    const gpu::Run row = out[place.row];
    if constexpr (requires { values(0); }) {
      // The source holds nothing, and more threads fit without unrolling.
      for (int channel = place.first; channel < place.end; channel += place.step)
        store_eight<T>(row, channel, values(channel));
    } else {
      place.each<T>(place.end, [&](int channel, int turn) { store_eight<T>(row, channel, values(channel, turn)); });
    }
  }
};

template <class T, class Source, class Ending>
struct RowKernel {
  static constexpr int threads = Teams::threads;
  static constexpr int resident_blocks =
      gpu::is_any<T> ? 0 : std::min(gpu::resident_blocks<Source>(), Ending::most_blocks);
  using Shared = Teams::Shared;

  Source source;
  Ending ending;
  Teams teams;
  int channels;
  int block_threads = teams.block_rows * teams.lanes;

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    gpu::admit_next_kernel();
    const int row = teams.row();
    const RowPlace place{
        teams, shared, row, teams.lane() * pack_width, teams.lanes * pack_width, row < teams.rows ? channels : 0};
    ending.template write<T>(place, source.template open<T>(place));
  }
};

/// `like` has the shape and the format of the rows. The vector path needs every operand of `packed` to allow it.
template <class Source, class Ending>
void launch_rows(const Launch& call, const Tensor& like, std::initializer_list<const char*> packed,
                 const Source& source, const Ending& ending, bool allows_vectors = true) {
  for (const char* name : packed) allows_vectors &= gpu::holds_packs(call.find(name), like.format, pack_width);
  const int channels = static_cast<int>(like.shape.back());
  // The lanes of a team hold the largest group of a quantiser side by side.
  const Index packs = ceil_div(channels, pack_width);
  Teams teams(static_cast<int>(like.shape[0]), std::max(std::min<Index>(packs, 16), ceil_div(packs, usual_turns)));
  // A long row has a block to itself, so that its barriers wait for no other.
  if (teams.lanes >= 128) teams.block_rows = 1;
  gpu::with_element_type(like.format, allows_vectors, [&]<class T>(T) {
    ending.template specialised<T>(teams, [&]<class Special>(const Special& special) {
      gpu::launch(call.stream, {teams.blocks(), like.rank() == 3 ? static_cast<int>(like.shape[1]) : 1},
                  RowKernel<T, Source, Special>{source, special, teams, channels});
    });
  });
}

}  // namespace radiance::kernels
