// The kernels that the oracle is scored on: planted faults, which must fail, and legal variants, which must not.
#pragma once

#include <array>
#include <optional>

#include "radiance/core/kernel.hpp"

namespace radiance::selftest {

/// The kinds of fault that public kernel bugs fall into.
enum class Kind : std::uint8_t {
  precision,
  stride,
  tail,
  race,
  range,
  offset32,
  slot,
  padrow,
  short_sequence,
  contract,
  nanmask,
  scale,
  uninit,
  abi,
  replay,
  stream,
  align,
  wave,
  dispatch,
  rounding,
  zero,
  format,
  split,
  layout,
  mask,
  select,
};
inline constexpr auto kind_names = std::to_array<std::string_view>(
    {"PRECISION", "STRIDE",   "TAIL",  "RACE",   "RANGE", "OFFSET32", "SLOT",   "PADROW", "SHORT",
     "CONTRACT",  "NANMASK",  "SCALE", "UNINIT", "ABI",   "REPLAY",   "STREAM", "ALIGN",  "WAVE",
     "DISPATCH",  "ROUNDING", "ZERO",  "FORMAT", "SPLIT", "LAYOUT",   "MASK",   "SELECT"});

/// Failures of a gfx1201 serving stack, each of which some fault re-enacts.
enum class Incident : std::uint8_t {
  nan_from_tile_padding,
  clamped_decay,
  multi_turn_corruption,
  stale_partial_sums,
  decode_and_verify_differ,
  slot_stride_from_shape,
};
inline constexpr auto incident_names =
    std::to_array<std::string_view>({"NaN from a tile's padding", "clamped decay", "multi-turn corruption",
                                     "stale partial sums", "decode and verify differ", "slot stride from the shape"});

inline std::string_view name(Kind kind) { return kind_names.at(static_cast<std::size_t>(kind)); }
inline std::string_view name(Incident incident) { return incident_names.at(static_cast<std::size_t>(incident)); }

/// The oracle is given `kernel` alone.
struct Subject {
  Kernel kernel;
  std::optional<Kind> kind;  ///< None for a legal variant.
  std::optional<Incident> incident;
  bool in_schedules = false;  ///< It is given serving schedules, as by `scenario`, in place of single calls.
  bool is_generated = false;
  bool is_blind_spot = false;  ///< A fault that is known to be missed.

  bool is_fault() const { return kind.has_value(); }
};
using Subjects = std::vector<Subject>;

/// Those that run on the emulator, named OP/WHAT-IT-DOES.
Subjects emulator_subjects();
/// Those that need the hardware's own concurrency, streams and memory faults. A launch throws NoDevice unless they
/// were built for CUDA.
Subjects gpu_subjects();

}  // namespace radiance::selftest
