// The ending of a row kernel that turns its values into codes and scales.
#pragma once

#include "../codes.hpp"
#include "../rows.hpp"

namespace radiance::kernels {

class Quantized {
 public:
  /// `maxima` has the largest magnitude of each of `tensor_parts` parts, if the group is the tensor.
  explicit Quantized(const Launch& call, const float* maxima = nullptr)
      : maxima_(maxima),
        codes_(call["codes"]),
        scale_(call.find("scale")),
        static_scale_(call.find("static_scale")),
        out_(call.find("out")),
        encode_(codes_.format, call.word("qmax") == "0" ? largest_finite(codes_.format) : call.real("qmax")),
        encode_scale_(Format::e4m3fn, 448) {
    const std::string& rule = call.word("scale_rule");
    rule_ = rule == "nvfp4"                 ? Rule::nvfp4
            : static_scale_.data != nullptr ? Rule::given
            : rule == "amax"                ? Rule::amax
                                            : Rule::power;
    const std::string& group = call.word("group");
    if (rule_ != Rule::given && group != "token" && group != "tensor") {
      if (!contains({"16", "32", "64", "128"}, group))
        throw Decline("a group is the tensor, a token, or 16, 32, 64 or 128 channels");
      group_ = static_cast<int>(call.integer("group"));
      group_bits_ = std::countr_zero(static_cast<unsigned>(group_));
    }
    if (rule_ == Rule::given && scale_.data != nullptr) throw Decline("a static scale is not written again");
    // A rule's power of two is amax / divisor_, after the mantissas from some threshold on have carried.
    divisor_ = rule_ != Rule::power || rule == "ceil" ? encode_.largest : std::ldexp(1.0F, std::ilogb(encode_.largest));
    carry_ = rule == "ceil"      ? 0x7FFFFF
             : rule == "even"    ? 1 << (22 - encode_.mantissa_bits)
             : rule == "nearest" ? 0x4AFB0C
                                 : 0;
    if (scale_.data != nullptr) order_ = {call.word("scale_layout"), call["scale"]};
    channels_ = extent(call, "codes", 1) * (is_packed(codes_.format) ? 2 : 1);
  }

  static constexpr int tensor_parts = 256;

  static bool spans_tensor(const Launch& call) {
    return call.word("group") == "tensor" && call.find("scale") != nullptr;
  }
  static bool allows_vectors(const Launch& call) {
    const Tensor& codes = call["codes"];
    return gpu::holds_packs(&codes, codes.format, is_packed(codes.format) ? pack_width / 2 : pack_width);
  }

  template <class T, class Values>
  RADIANCE_DEVICE void write(const RowPlace& place, const Values& values) const {
    auto* const codes = codes_.at<std::uint8_t>(place.row);
    const gpu::Run out = out_[place.row];
    const auto store = [&](const Eight& own, float inverse, int channel) {
      store_codes<T>(own, inverse, codes, channel);
      if (out_.view) store_eight<T>(out, channel, own);
    };
    if (group_ > 0) {
      // Every lane takes as many turns, since a group's lanes exchange their maxima.
      place.each<T>(place.first + channels_, [&](int channel, int turn) {
        const bool is_live = channel < place.end;
        const Eight own = is_live ? values(channel, turn) : Eight{};
        const float amax = Teams::reduce_lanes(largest_magnitude(own), group_ / pack_width, Largest());
        const float inverse = settle(amax, place.row, channel, is_live && (channel & (group_ - 1)) == 0);
        if (is_live) store(own, inverse, channel);
      });
      return;
    }
    const bool is_per_token = rule_ != Rule::given && maxima_ == nullptr;
    Eight kept[usual_turns] = {};
    float amax = 0;
    place.each<T>(place.end, [&](int channel, int turn) {
      if (!is_held<T>(turn) && !is_per_token) return;
      const Eight own = values(channel, turn);
      if (is_held<T>(turn)) kept[turn] = own;
      amax = fmaxf(amax, largest_magnitude(own));
    });
    RADIANCE_NO_UNROLL
    for (int i = place.teams.lane(); maxima_ != nullptr && i < tensor_parts; i += place.teams.lanes)
      amax = fmaxf(amax, maxima_[i]);
    const bool stores = place.first == 0 && place.end > 0 && (is_per_token || place.row == 0);
    const float inverse = rule_ == Rule::given
                              ? 1 / static_scale_(0)
                              : settle(place.teams.reduce(place.shared, amax, Largest()), place.row, 0, stores);
    place.each<T>(place.end, [&](int channel, int turn) {
      store(is_held<T>(turn) ? kept[turn] : values(channel, turn), inverse, channel);
    });
  }

 private:
  enum class Rule : std::uint8_t { given, amax, power, nvfp4 };

  static RADIANCE_DEVICE float largest_magnitude(const Eight& values) {
    float amax = 0;
    RADIANCE_UNROLL
    for (int i = 0; i < pack_width; ++i) amax = fmaxf(amax, fabsf(values[i]));
    return amax;
  }

  // Finds the scale of the group at `channel`, and returns what its values are multiplied by.
  RADIANCE_DEVICE float settle(float amax, int row, int channel, bool stores) const {
    const float global = rule_ == Rule::nvfp4 && static_scale_ ? static_scale_(0) : 1;
    float scale = amax / divisor_ * global;
    unsigned code = 0;
    if (rule_ == Rule::power) {
      code = (gpu::bit_cast<unsigned>(scale) + carry_) >> 23;
      scale = gpu::bit_cast<float>(code << 23);
    } else if (rule_ == Rule::nvfp4) {
      code = encode_scale_(scale);
      scale = gpu::bit_cast<float>(code << 20) * 0x1p120F;
    }
    if (stores) {
      int column = channel >> group_bits_;
      order_.locate(row, column);
      const Index offset = scale_.offset(row, column);
      if (scale_.format == Format::f32) {
        reinterpret_cast<float*>(scale_.data)[offset] = scale;
      } else {
        scale_.data[offset] = static_cast<std::byte>(code);
      }
    }
    return scale >= 0x1p-126F ? gpu::fast_divide(global, scale) : 0;
  }

  template <class T>
  RADIANCE_DEVICE void store_codes(Eight values, float inverse, std::uint8_t* row, int channel) const {
    const int bits = encode_.bits();
    RADIANCE_UNROLL
    for (int i = 0; i < pack_width; ++i) values[i] *= inverse;
    const std::uint64_t all = encode_(values);
    const int column = bits == 4 ? channel / 2 : channel;
    if constexpr (gpu::is_any<T>) {
      for (int i = 0; i < gpu::smaller(channels_ - channel, pack_width) * bits / 8; ++i)
        row[(column + i) * codes_.strides[1]] = static_cast<std::uint8_t>(all >> (8 * i));
    } else if (bits == 4) {
      *reinterpret_cast<std::uint32_t*>(row + column) = static_cast<std::uint32_t>(all);
    } else {
      *reinterpret_cast<std::uint64_t*>(row + column) = all;
    }
  }

  const float* maxima_;
  gpu::View codes_, scale_, static_scale_;
  RowView out_;
  Encoder encode_, encode_scale_;
  Rule rule_;
  ScaleOrder order_;
  int group_ = 0;  ///< 0 for a token or the tensor.
  int group_bits_ = 0;
  int channels_;
  float divisor_;
  unsigned carry_;
};

/// Quantises rows that are in memory. A tensor's scale takes a launch of its own, and the start of the scratch.
void quantize_rows(const Launch& call, const Tensor& rows);
Kernel quantizing_kernel(const char* op, void (*launch)(const Launch&), const char* recipe);

inline constexpr Index maxima_bytes = sizeof(float) * Quantized::tensor_parts;

/// A fusion whose scale is the tensor's keeps its rows in the rest of the scratch, in f32.
template <class Source>
void launch_quantized(const Launch& call, const Tensor& like, std::initializer_list<const char*> packed,
                      const Source& source) {
  if (!Quantized::spans_tensor(call))
    return launch_rows(call, like, packed, source, Quantized(call), Quantized::allows_vectors(call));
  const Tensor rows{Format::f32, like.shape, dense_strides(like.shape), call.scratch + maxima_bytes};
  launch_rows(call, like, {}, source, Stored{RowView(&rows)}, false);
  quantize_rows(call, rows);
}

}  // namespace radiance::kernels
