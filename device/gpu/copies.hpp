#pragma once

#include "module.hpp"

namespace radiance::gpu {

/// Copies to and from the GPU, on one stream. Small ones pass through pinned memory, so that none blocks.
///
/// The driver's own small uploads each wait for the context's turn on the GPU, as a kernel does, and with several
/// workers a turn takes longer than a small case. So where a module has a kernel for it, they are gathered into one
/// launch, which shares its turn with the launch that follows.
class Copies {
 public:
  Copies(const driver::Driver& driver, void* stream, decltype(Module::scatter) scatter);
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
  decltype(Module::scatter) scatter_;
  void* pinned_ = nullptr;
  Index staged_bytes_ = 0;
  std::vector<Piece> uploads_;
  std::vector<Piece> downloads_;
};

}  // namespace radiance::gpu
