#pragma once

#include "../rows.hpp"

namespace radiance::kernels {

RADIANCE_DEVICE float add_squares(const Eight& values, float sum) {
  RADIANCE_UNROLL
  for (int i = 0; i < pack_width; ++i) sum = gpu::multiply_add(values[i], values[i], sum);
  return sum;
}

/// The source of a row kernel. With a residual, it normalises the sum as it is stored.
struct Normalized {
  static constexpr int resident_blocks = 4;

  RowView x, residual, weight;
  float eps, offset;
  float inverse_channels = 1 / static_cast<float>(x.channels);

  explicit Normalized(const Launch& call)
      : x(&call["x"]),
        residual(call.find("residual")),
        weight(&call["weight"]),
        eps(static_cast<float>(call.real("eps"))),
        offset(static_cast<float>(call.real("weight_offset"))) {}

  template <class T>
  RADIANCE_DEVICE HeldRow<T> add_to_residual(const RowPlace& place) const {
    HeldRow<T> row(residual[place.row], place);
    const HeldRow<T> added(x[place.row], place);
    place.each<T>(place.end, [&](int channel, int turn) {
      Eight values = row(channel, turn);
      const Eight others = added(channel, turn);
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i) values[i] += others[i];
      row.store(channel, turn, values);
    });
    return row;
  }

  template <class T>
  RADIANCE_DEVICE auto open(const RowPlace& place) const {
    // Each branch asks for the weights, since after the two have joined a load would wait for the row.
    struct Held {
      HeldRow<T> row, weights;
    };
    const Held held = residual.view ? Held{add_to_residual<T>(place), {weight[0], place}}
                                    : Held{{x[place.row], place}, {weight[0], place}};
    float squares = 0;
    place.each<T>(place.end, [&](int channel, int turn) { squares = add_squares(held.row(channel, turn), squares); });
    const float mean = place.teams.reduce(place.shared, squares, Sum()) * inverse_channels;
    return [this, held, factor = gpu::fast_rsqrt(mean + eps)](int channel, int turn) {
      Eight values = held.row(channel, turn);
      const Eight gains = held.weights(channel, turn);
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i) values[i] = values[i] * factor * (offset + gains[i]);
      return values;
    };
  }
};

}  // namespace radiance::kernels
