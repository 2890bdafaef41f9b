// Kernels that compute each row on its own. A source makes the values, eight channels at a time, and an ending stores
// them. A source that needs the whole row first reads it twice, the second time from the cache.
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
  int channels = 0;

  explicit RowView(const Tensor* tensor) : view(tensor) {
    if (tensor == nullptr) return;
    channels = static_cast<int>(tensor->shape.back());
    if (tensor->rank() == 1) view.strides[1] = std::exchange(view.strides[0], 0);
    if (tensor->rank() == 3) std::swap(view.strides[1], view.strides[2]);
  }

  RADIANCE_DEVICE gpu::Run operator[](int row) const {
    return {view, 1, view.offset(row, 0, gpu::block_index().y), channels};
  }
  /// Of the vector path, whose elements have 16 bits.
  RADIANCE_DEVICE void prefetch(int row) const {
    if (view) gpu::prefetch(view.at<std::uint16_t>(row, 0, gpu::block_index().y), 2 * channels);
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

/// What a thread knows of its row.
struct RowPlace {
  const Teams& teams;
  Teams::Shared& shared;
  int row;
  int first;  ///< Its channels begin here, and again every `step`,
  int step;
  int end;  ///< up to here.
};

struct Copied {
  RowView x;

  RADIANCE_DEVICE void prefetch(int row) const { x.prefetch(row); }
  template <class T>
  RADIANCE_DEVICE auto open(const RowPlace& place) const {
    return [row = x[place.row]](int channel) { return load_eight<T>(row, channel); };
  }
};

struct Stored {
  using Shared = Teams::Shared;

  RowView out;

  template <class T, class Values>
  RADIANCE_DEVICE void write(Shared& /*shared*/, const RowPlace& place, const Values& values) const {
    const gpu::Run row = out[place.row];
    for (int channel = place.first; channel < place.end; channel += place.step)
      store_eight<T>(row, channel, values(channel));
  }
};

template <class T, class Source, class Ending>
struct RowKernel {
  static constexpr int threads = Teams::threads;
  using Shared = typename Ending::Shared;

  Source source;
  Ending ending;
  Teams teams;
  int channels;
  /// A thread has one load in flight, and none while its team reduces. Asking early for a later row keeps memory busy.
  int rows_ahead = (3 << 20) / std::max(channels * 2, 1);

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    gpu::admit_next_kernel();
    const int row = teams.row();
    if constexpr (!gpu::is_any<T> && requires { source.prefetch(row); }) {
      if (teams.lane() == 0 && row < teams.rows && channels >= 1024) {
        if (row < rows_ahead) source.prefetch(row);
        if (row + rows_ahead < teams.rows) source.prefetch(row + rows_ahead);
      }
    }
    const RowPlace place{
        teams, shared, row, teams.lane() * pack_width, teams.lanes * pack_width, row < teams.rows ? channels : 0};
    ending.template write<T>(shared, place, source.template open<T>(place));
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
  const Teams teams(static_cast<int>(like.shape[0]),
                    std::max(std::min<Index>(packs, 16), ceil_div(packs, usual_turns)));
  gpu::with_element_type(like.format, allows_vectors, [&]<class T>(T) {
    gpu::launch(call.stream, {teams.blocks(), like.rank() == 3 ? static_cast<int>(like.shape[1]) : 1},
                RowKernel<T, Source, Ending>{source, ending, teams, channels});
  });
}

}  // namespace radiance::kernels
