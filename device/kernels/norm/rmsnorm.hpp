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
    float squares = 0;
    for (int channel = place.first; channel < place.end; channel += place.step) {
      Eight values = x.load<T>(place.row, channel);
      if (residual.view) {
        const Eight earlier = residual.load<T>(place.row, channel);
        RADIANCE_UNROLL
        for (int i = 0; i < pack_width; ++i) values[i] += earlier[i];
        const auto sums = gpu::narrow_pack<T>(values);
        residual.run(place.row, channel).store(sums);
        values = gpu::is_any<T> ? residual.load<T>(place.row, channel) : widen(sums);
      }
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i) squares = gpu::multiply_add(values[i], values[i], squares);
    }
    const float mean = place.teams.reduce(place.shared, squares, Sum()) / static_cast<float>(x.channels);
    return [this, row = place.row, factor = gpu::fast_rsqrt(mean + eps)](int channel) {
      Eight values = residual.view ? residual.load<T>(row, channel) : x.load<T>(row, channel);
      const Eight gains = weight.load<T>(0, channel);
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i) values[i] = values[i] * factor * (offset + gains[i]);
      return values;
    };
  }
};

}  // namespace radiance::kernels
