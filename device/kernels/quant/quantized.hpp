// The ending of a row kernel that turns its values into codes and scales.
#pragma once

#include "../rows.hpp"

namespace radiance::kernels {

/// Rounds to a format of one byte or less, to nearest even.
struct Encoder {
  float largest;
  int mantissa_bits;  ///< 0 for int8.
  int least_field;    ///< The exponent field, in f32, of its smallest normal value.
  unsigned sign_bit;
  bool has_negative_zero;

  Encoder(Format format, double qmax)
      : largest(static_cast<float>(qmax)),
        mantissa_bits(is_float(format) ? info(format).mantissa_bits : 0),
        least_field(128 - info(format).bias),
        sign_bit(is_packed(format) ? 8 : 128),
        has_negative_zero(format != Format::e4m3fnuz) {}

  // Adding a power of two whose last bit is the format's step leaves the count of steps in the sum's low bits.
  RADIANCE_DEVICE unsigned operator()(float value) const {
    const float magnitude = fminf(fabsf(value), largest);
    if (mantissa_bits == 0) return gpu::bit_cast<unsigned>(copysignf(magnitude, value) + 0x1.8p23F) & 255;
    const int field = gpu::larger(gpu::bit_cast<int>(magnitude) >> 23, least_field);
    const int steps = gpu::bit_cast<int>(magnitude + gpu::bit_cast<float>((field + 23 - mantissa_bits) << 23)) & 255;
    const auto code = static_cast<unsigned>(steps + ((field - least_field) << mantissa_bits));
    return value < 0 && (has_negative_zero || code != 0) ? code | sign_bit : code;
  }
};

class Quantized {
 public:
  explicit Quantized(const Launch& call)
      : codes_(call["codes"]),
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
    if (rule_ != Rule::given && group != "token") {
      if (!contains(block_groups(), group)) throw Decline("a group is a token, or 16, 32, 64 or 128 channels");
      group_ = static_cast<int>(call.integer("group"));
    }
    if (rule_ == Rule::given && scale_.data != nullptr) throw Decline("a static scale is not written again");
    // A rule's power of two is amax / divisor_, after the mantissas from some threshold on have carried.
    divisor_ = rule_ != Rule::power || rule == "ceil" ? encode_.largest : std::ldexp(1.0F, std::ilogb(encode_.largest));
    carry_ = rule == "ceil"      ? 0x7FFFFF
             : rule == "even"    ? 1 << (22 - encode_.mantissa_bits)
             : rule == "nearest" ? 0x4AFB0C
                                 : 0;
    const std::string& layout = call.word("scale_layout");
    layout_ = layout == "blocked" ? Layout::blocked : layout == "aiter" ? Layout::aiter : Layout::linear;
    if (scale_.data != nullptr) scale_columns_ = extent(call, "scale", 1);
    channels_ = extent(call, "codes", 1) * (is_packed(codes_.format) ? 2 : 1);
  }

  static std::vector<std::string> block_groups() { return {"16", "32", "64", "128"}; }
  static Kernel kernel(const char* op, void (*launch)(const Launch&), const char* recipe) {
    const Narrowing serves{{"group", {"token", "token", "16", "32", "64", "128"}}};
    return {.name = op, .op = op, .launch = launch, .recipe = recipe, .serves = serves, .laws = unsplit_laws()};
  }
  static bool allows_vectors(const Launch& call) {
    const Tensor& codes = call["codes"];
    return gpu::holds_packs(&codes, codes.format, is_packed(codes.format) ? pack_width / 2 : pack_width);
  }

  template <class T, class Values>
  RADIANCE_DEVICE void write(const RowPlace& place, const Values& values) const {
    float inverse = rule_ == Rule::given ? 1 / static_scale_(0) : 0;
    if (rule_ != Rule::given && group_ == 0) {
      float amax = 0;
      for (int channel = place.first; channel < place.end; channel += place.step)
        amax = fmaxf(amax, largest_magnitude(values(channel)));
      inverse =
          settle(place.teams.reduce(place.shared, amax, Largest()), place.row, 0, place.first == 0 && place.end > 0);
    }
    // Every lane takes as many turns, since a group's lanes exchange their maxima.
    for (int channel = place.first; channel - place.first < channels_; channel += place.step) {
      const bool is_live = channel < place.end;
      const Eight own = is_live ? values(channel) : Eight{};
      if (group_ > 0) {
        const float amax = Teams::reduce_lanes(largest_magnitude(own), group_ / pack_width, Largest());
        inverse = settle(amax, place.row, channel, is_live && (channel & (group_ - 1)) == 0);
      }
      if (is_live) store_codes<T>(own, inverse, place.row, channel);
      if (is_live && out_.view) out_.run(place.row, channel).template store<T>(own);
    }
  }

 private:
  enum class Rule : std::uint8_t { given, amax, power, nvfp4 };
  enum class Layout : std::uint8_t { linear, blocked, aiter };

  static RADIANCE_DEVICE float largest_magnitude(const Eight& values) {
    float amax = 0;
    RADIANCE_UNROLL
    for (int i = 0; i < pack_width; ++i) amax = fmaxf(amax, fabsf(values[i]));
    return amax;
  }

  RADIANCE_DEVICE Index scale_offset(int i, int j) const {
    if (layout_ == Layout::linear) return scale_.offset(i, j);
    const int tiled =
        layout_ == Layout::blocked
            ? i / 128 * 128 * scale_columns_ + j / 4 * 512 + 16 * (i % 32) + 4 * (i % 128 / 32) + j % 4
            : i / 32 * 32 * scale_columns_ + j / 8 * 256 + 64 * (j % 4) + 4 * (i % 16) + 2 * (j % 8 / 4) + i % 32 / 16;
    return scale_.offset(tiled / scale_columns_, tiled % scale_columns_);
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
      const Index offset = scale_offset(row, group_ > 0 ? channel / group_ : 0);
      if (scale_.format == Format::f32) {
        reinterpret_cast<float*>(scale_.data)[offset] = scale;
      } else {
        scale_.data[offset] = static_cast<std::byte>(code);
      }
    }
    return scale >= 0x1p-126F ? gpu::fast_divide(global, scale) : 0;
  }

  template <class T>
  RADIANCE_DEVICE void store_codes(const Eight& values, float inverse, int row, int channel) const {
    const int bits = encode_.sign_bit == 8 ? 4 : 8;
    std::uint32_t words[2] = {};
    RADIANCE_UNROLL
    for (int i = 0; i < pack_width; ++i) words[i / 4] |= encode_(values[i] * inverse) << (i % 4 * bits);
    const std::uint64_t all = words[0] | std::uint64_t{words[1]} << (4 * bits);
    const int column = bits == 4 ? channel / 2 : channel;
    if constexpr (gpu::is_any<T>) {
      for (int i = 0; i < gpu::smaller(channels_ - channel, pack_width) * bits / 8; ++i)
        *codes_.at<std::uint8_t>(row, column + i) = static_cast<std::uint8_t>(all >> (8 * i));
    } else if (bits == 4) {
      *reinterpret_cast<std::uint32_t*>(codes_.at<std::byte>(row, column)) = static_cast<std::uint32_t>(all);
    } else {
      *reinterpret_cast<std::uint64_t*>(codes_.at<std::byte>(row, column)) = all;
    }
  }

  gpu::View codes_, scale_, static_scale_;
  RowView out_;
  Encoder encode_, encode_scale_;
  Rule rule_;
  Layout layout_;
  int group_ = 0;  ///< 0 for a token.
  int channels_, scale_columns_ = 0;
  float divisor_;
  unsigned carry_;
};

}  // namespace radiance::kernels
