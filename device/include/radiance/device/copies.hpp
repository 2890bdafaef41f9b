#pragma once

#include <span>

#include "radiance/device/driver.hpp"

namespace radiance::gpu {

/// One copy.
struct Piece {
  std::byte* destination;
  const std::byte* source;
  Index bytes;
};
inline constexpr std::size_t most_scattered = 128;

/// One launch that copies from pinned memory, whose addresses are those of the destinations modulo 16.
using Scatter = void (*)(void* stream, std::span<const Piece> pieces);

/// Copies to and from the GPU, on one stream. They pass through pinned memory, so that none blocks.
///
/// The driver's own small uploads each wait for the context's turn on the GPU, as a kernel does, and with several
/// workers a turn takes longer than a small case. So where a module has a kernel for it, they are gathered into one
/// launch, which shares its turn with the launch that follows.
class Copies {
 public:
  Copies(const driver::Driver& driver, void* stream, Scatter scatter);
  Copies(const Copies&) = delete;
  Copies& operator=(const Copies&) = delete;
  ~Copies();

  void upload(std::byte* destination, const std::byte* source, Index bytes);
  void download(std::byte* destination, const std::byte* source, Index bytes);
  /// Puts the gathered uploads on the stream.
  void flush();
  /// Waits for the whole device. Then the downloads have arrived.
  void finish();

 private:
  /// Pinned bytes whose address is that of `like` modulo 16. Null if there is no room.
  std::byte* stage(Index bytes, const std::byte* like = nullptr);
  void enqueue(const Piece& piece, int direction) const;

  const driver::Driver& driver_;
  void* stream_;
  Scatter scatter_;
  void* pinned_ = nullptr;
  Index pinned_bytes_ = Index{8} << 20;
  Index staged_bytes_ = 0;
  Index unstaged_bytes_ = 0;  ///< That have found no room in it.
  std::vector<Piece> uploads_;
  std::vector<Piece> downloads_;
};

}  // namespace radiance::gpu
