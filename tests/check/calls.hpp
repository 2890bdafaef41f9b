// Small recorded calls, right and wrong, for the tests of this folder.
#pragma once

#include "radiance/check/recorded.hpp"
#include "support.hpp"

namespace radiance::test {

/// A conv update of three live sequences and a padded one, in row 2, with tensors of its own.
inline Capture conv_call(Index step, Index layer, const std::string& settings = "") {
  Capture capture = right_capture("causal_conv1d_update channels=64 taps=4 lengths=1,1,1p,1 spare_slots=2 seed=" +
                                  std::to_string(100 * step + layer) + " " + settings);
  capture.meta = {{"step", std::to_string(step)}, {"layer", std::to_string(layer)}, {"rank", "0"}};
  return capture;
}

inline void spoil(Capture& capture) {
  const Tensor& out = capture.outputs.at("out");
  out.set({3, 17}, out.value({3, 17}) + 1);
}

/// Captures by file name, with no disk.
struct Shelf {
  std::map<std::filesystem::path, Capture> captures;
  Paths files;

  Capture& add(const std::string& name, Capture capture) {
    files.emplace_back(name);
    return captures[name] = std::move(capture);
  }
  Recordings recordings(bool lists_passes = true) const {
    return {[this](const std::filesystem::path& file) { return captures.at(file); }, {}, lists_passes};
  }
  Side side(const std::string& folder) const {
    Side side{folder, files};
    std::erase_if(side.files, [&](const std::filesystem::path& file) { return file.parent_path() != folder; });
    return side;
  }
};

}  // namespace radiance::test
