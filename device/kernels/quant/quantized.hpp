// The ending of a row kernel that turns its values into codes and scales.
#pragma once

#include "../codes.hpp"
#include "../rows.hpp"

namespace radiance::kernels {

class Quantized {
 public:
  /// What servers send has kernels of its own, without the branches and registers of the rest.
  enum class Form : std::uint8_t { general, fp8_tokens, fp8_groups, fp4_groups };
  template <Form form, class Self = Quantized>
  struct In {
    /// A token's scale needs registers for the row in f32.
    static constexpr int most_blocks = form == Form::general || form == Form::fp8_tokens ? 3 : 4;

    Self ending;

    template <class T, class Values>
    RADIANCE_DEVICE void write(const RowPlace& place, const Values& values) const {
      ending.template write<T, form>(place, values);
    }
  };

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
    is_tiled_densely_ = order_.layout != ScaleOrder::Layout::linear && call["scale"].is_dense();
    reciprocal_ = 1 / divisor_;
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

  template <class T, class Use>
  void specialised(const Teams& teams, const Use& use) const {
    if constexpr (std::is_same_v<T, gpu::Bf16>) {
      // Then the scales of a thread's turns lie evenly apart.
      const bool is_even = order_.layout == ScaleOrder::Layout::linear || (is_tiled_densely_ && teams.lanes >= group_);
      const bool is_usual =
          is_even && out_.view.data == nullptr && maxima_ == nullptr && (rule_ != Rule::nvfp4 || !encode_.is_e4m3fn);
      if (is_usual && encode_.is_e4m3fn && group_ == 0) return use(In<Form::fp8_tokens>{*this});
      if (is_usual && encode_.is_e4m3fn) return use(In<Form::fp8_groups>{*this});
      if (is_usual && encode_.mantissa_bits == 1 && encode_.largest == 6 && group_ > 0)
        return use(In<Form::fp4_groups>{*this});
    }
    use(In<Form::general>{*this});
  }

 private:
  enum class Rule : std::uint8_t { given, amax, power, nvfp4 };

  template <class T, Form form, class Values>
  RADIANCE_DEVICE void write(const RowPlace& place, const Values& values) const {
    constexpr bool is_general = form == Form::general;
    auto* const codes = codes_.at<std::uint8_t>(place.row);
    const gpu::Run out = out_[place.row];
    const auto store = [&](const Eight& own, float inverse, int channel) {
      store_codes<T, form>(own, inverse, codes, channel);
      if (is_general && out_.view) store_eight<T>(out, channel, own);
    };
    const float global =
        (is_general || form == Form::fp4_groups) && rule_ == Rule::nvfp4 && static_scale_ ? static_scale_(0) : 1;
    if (is_general ? group_ > 0 : form != Form::fp8_tokens) {
      const bool leads = (place.first & (group_ - 1)) == 0;
      Index offset = scale_offset(place.row, place.first);
      const Index stride = is_general ? 0 : scale_offset(0, place.step);
      // Every lane takes as many turns, since a group's lanes exchange their maxima.
      place.each<T>(place.first + channels_, [&](int channel, int turn) {
        const bool is_live = channel < place.end;
        const Eight own = is_live ? values(channel, turn) : Eight{};
        const float amax = Teams::reduce_lanes(largest_magnitude(own), group_ / pack_width, Largest());
        if (is_general) offset = scale_offset(place.row, channel);
        const float inverse = settle(amax, global, offset, is_live && leads);
        if (is_live) store(own, inverse, channel);
        offset += stride;
      });
      return;
    }
    const bool is_per_token = rule_ != Rule::given && maxima_ == nullptr;
    Eight kept[usual_turns];
    float amax = 0;
    place.each<T>(place.end, [&](int channel, int turn) {
      if (!is_held<T>(turn) && !is_per_token) return;
      const Eight own = values(channel, turn);
      if (is_held<T>(turn)) kept[turn] = own;
      amax = fmaxf(amax, largest_magnitude(own));
    });
    RADIANCE_NO_UNROLL
    for (int i = place.teams.lane(); is_general && maxima_ != nullptr && i < tensor_parts; i += place.teams.lanes)
      amax = fmaxf(amax, maxima_[i]);
    const bool stores = place.first == 0 && place.end > 0 && (is_per_token || place.row == 0);
    const float inverse = rule_ == Rule::given ? 1 / static_scale_(0)
                                               : settle(place.teams.reduce(place.shared, amax, Largest()), global,
                                                        scale_offset(place.row, 0), stores);
    place.each<T>(place.end, [&](int channel, int turn) {
      store(is_held<T>(turn) ? kept[turn] : values(channel, turn), inverse, channel);
    });
  }

  static RADIANCE_DEVICE float largest_magnitude(const Eight& values) {
    float amax = 0;
    RADIANCE_UNROLL
    for (int i = 0; i < pack_width; ++i) amax = fmaxf(amax, fabsf(values[i]));
    return amax;
  }

  RADIANCE_DEVICE Index scale_offset(int row, int channel) const {
    int column = channel >> group_bits_;
    if (is_tiled_densely_) return order_.place_of(row, column);
    order_.locate(row, column);
    return scale_.offset(row, column);
  }

  // Finds the scale of a group, and returns what its values are multiplied by.
  RADIANCE_DEVICE float settle(float amax, float global, Index offset, bool stores) const {
    // One step of Newton's makes a quotient exact wherever it can be.
    const float guess = amax * reciprocal_;
    float scale =
        (guess < INFINITY ? gpu::multiply_add(gpu::multiply_add(-guess, divisor_, amax), reciprocal_, guess) : guess) *
        global;
    unsigned code = 0;
    if (rule_ == Rule::power) {
      code = (gpu::bit_cast<unsigned>(scale) + carry_) >> 23;
      scale = gpu::bit_cast<float>(code << 23);
    } else if (rule_ == Rule::nvfp4) {
      code = encode_scale_.e4m3fn(Eight{scale}) & 255;
      scale = gpu::bit_cast<float>(code << 20) * 0x1p120F;
    }
    if (stores) {
      if (scale_.format == Format::f32) {
        reinterpret_cast<float*>(scale_.data)[offset] = scale;
      } else {
        scale_.data[offset] = static_cast<std::byte>(code);
      }
    }
    return scale >= 0x1p-126F ? gpu::fast_divide(global, scale) : 0;
  }

  template <class T, Form form>
  RADIANCE_DEVICE void store_codes(Eight values, float inverse, std::uint8_t* row, int channel) const {
    const int bits = form == Form::general ? encode_.bits() : form == Form::fp4_groups ? 4 : 8;
    RADIANCE_UNROLL
    for (int i = 0; i < pack_width; ++i) values[i] *= inverse;
    const std::uint64_t all = form == Form::general ? encode_(values)
                              : bits == 4           ? Encoder::e2m1(values)
                                                    : encode_.e4m3fn(values);
    const auto column = static_cast<unsigned>(bits == 4 ? channel >> 1 : channel);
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
  bool is_tiled_densely_;
  float divisor_, reciprocal_;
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
