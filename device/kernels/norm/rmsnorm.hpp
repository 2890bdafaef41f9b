#pragma once

#include "../rows.hpp"

namespace radiance::kernels {

/// The source of a row kernel. With a residual, it normalises the sum as it is stored.
struct Normalized {
  RowView x, residual, weight;
  float eps, offset;

  Normalized(const Launch& call, const char* rows, const char* gains)
      : x(&call[rows]),
        residual(call.find("residual")),
        weight(&call[gains]),
        eps(static_cast<float>(call.real("eps"))),
        offset(static_cast<float>(call.real("weight_offset"))) {}

  RADIANCE_DEVICE void prefetch(int row) const {
    x.prefetch(row);
    residual.prefetch(row);
  }
  template <class T>
  RADIANCE_DEVICE auto open(const RowPlace& place) const {
    const gpu::Run given = x[place.row];
    const gpu::Run sums = residual[place.row];
    float squares = 0;
    for (int channel = place.first; channel < place.end; channel += place.step) {
      Eight values = load_eight<T>(given, channel);
      if (residual.view) {
        const Eight earlier = load_eight<T>(sums, channel);
        RADIANCE_UNROLL
        for (int i = 0; i < pack_width; ++i) values[i] += earlier[i];
        store_eight<T>(sums, channel, values);
        values = gpu::is_any<T> ? load_eight<T>(sums, channel) : widen(gpu::narrow_pack<T>(values));
      }
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i) squares = gpu::multiply_add(values[i], values[i], squares);
    }
    const float mean = place.teams.reduce(place.shared, squares, Sum()) / static_cast<float>(x.channels);
    return [this, row = residual.view ? sums : given, weights = weight[0],
            factor = gpu::fast_rsqrt(mean + eps)](int channel) {
      Eight values = load_eight<T>(row, channel);
      const Eight gains = load_eight<T>(weights, channel);
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i) values[i] = values[i] * factor * (offset + gains[i]);
      return values;
    };
  }
};

}  // namespace radiance::kernels
