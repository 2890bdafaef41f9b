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

  RADIANCE_DEVICE gpu::Run run(int row, int channel) const {
    return {view, 1, view.offset(row, channel, gpu::block_index().y), channels - channel};
  }
  template <class T>
  RADIANCE_DEVICE Eight load(int row, int channel) const {
    return widen(run(row, channel).load<T, pack_width>());
  }
  /// Of the vector path, whose elements have 16 bits.
  RADIANCE_DEVICE void prefetch(int row) const {
    if (view) gpu::prefetch(view.at<std::uint16_t>(row, 0, gpu::block_index().y), 2 * channels);
  }
};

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
    return [this, row = place.row](int channel) { return x.load<T>(row, channel); };
  }
};

struct Stored {
  RowView out;

  template <class T, class Values>
  RADIANCE_DEVICE void write(const RowPlace& place, const Values& values) const {
    for (int channel = place.first; channel < place.end; channel += place.step)
      out.run(place.row, channel).template store<T>(values(channel));
  }
};

template <class T, class Source, class Ending>
struct RowKernel {
  static constexpr int threads = Teams::threads;
  using Shared = Teams::Shared;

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
      if (gpu::thread_index() == 0 && channels > threads * pack_width) {
        if (row < rows_ahead) source.prefetch(row);
        if (row + rows_ahead < teams.rows) source.prefetch(row + rows_ahead);
      }
    }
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
  const Teams teams(static_cast<int>(like.shape[0]), ceil_div(channels, pack_width));
  gpu::with_element_type(like.format, allows_vectors, [&]<class T>(T) {
    gpu::launch(call.stream, {teams.blocks(), like.rank() == 3 ? static_cast<int>(like.shape[1]) : 1},
                RowKernel<T, Source, Ending>{source, ending, teams, channels});
  });
}

}  // namespace radiance::kernels
