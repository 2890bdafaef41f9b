#pragma once

#include <vector>

#include "radiance/core/region.hpp"
#include "radiance/device/portable.hpp"

namespace radiance::gpu {

/// Copies to and from the GPU, on one stream. Small ones pass through pinned memory, so that none blocks.
///
/// The driver's own small uploads each wait for the context's turn on the GPU, as a kernel does, and with several
/// workers a turn takes longer than a small case. So they are gathered into one kernel, which shares its turn with the
/// launch that follows.
class Copies {
 public:
  explicit Copies(RADIANCE_GPU_API(Stream_t) stream);
  Copies(const Copies&) = delete;
  Copies& operator=(const Copies&) = delete;
  ~Copies();

  void upload(std::byte* destination, const std::byte* source, Index bytes);
  void download(std::byte* destination, const std::byte* source, Index bytes);
  /// Puts the gathered uploads on the stream.
  void flush();
  /// Waits for the whole device. Then the downloads have arrived.
  void finish();

  struct Piece {
    std::byte* destination;
    const std::byte* source;
    Index bytes;
  };

 private:
  /// Pinned bytes whose address is that of `like` modulo 16. Null if there is no room.
  std::byte* stage(Index bytes, const std::byte* like = nullptr);

  RADIANCE_GPU_API(Stream_t) stream_;
  void* pinned_ = nullptr;
  Index staged_bytes_ = 0;
  std::vector<Piece> uploads_;
  std::vector<Piece> downloads_;
};

}  // namespace radiance::gpu
