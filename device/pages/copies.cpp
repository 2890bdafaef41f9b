#include "radiance/device/copies.hpp"

#include <algorithm>
#include <utility>

#include "radiance/core/error.hpp"

namespace radiance::gpu {
namespace {

// Pinning memory is slow, so a rare huge case goes without.
constexpr Index most_pinned_bytes = Index{128} << 20;
// Larger uploads are left to the driver.
constexpr Index largest_gathered = Index{256} << 10;

}  // namespace

Copies::Copies(const driver::Driver& driver, void* stream, Scatter scatter)
    : driver_(driver), stream_(stream), scatter_(scatter) {
  driver_.require(driver::allocate_pinned, &pinned_, pinned_bytes_, 0);
}
Copies::~Copies() { driver_.call(driver::release_pinned, pinned_); }

std::byte* Copies::stage(Index bytes, const std::byte* like) {
  const auto skew = static_cast<Index>(reinterpret_cast<std::uintptr_t>(like) % 16);
  if (staged_bytes_ + skew + bytes > pinned_bytes_) {
    unstaged_bytes_ += bytes;
    return nullptr;
  }
  return static_cast<std::byte*>(pinned_) + skew +
         std::exchange(staged_bytes_, staged_bytes_ + round_up(skew + bytes, 256));
}

void Copies::enqueue(const Piece& piece, int direction) const {
  if (piece.bytes == 0) return;
  if (driver_.is_runtime())
    return driver_.require(driver::copy, piece.destination, piece.source, piece.bytes, direction, stream_);
  driver_.require(driver::copy_anywhere, piece.destination, piece.source, piece.bytes, stream_);
}

void Copies::upload(std::byte* destination, const std::byte* source, Index bytes) {
  const auto overlaps = [&](const Piece& piece) {
    return destination < piece.destination + piece.bytes && piece.destination < destination + bytes;
  };
  if (uploads_.size() == most_scattered || std::ranges::any_of(uploads_, overlaps)) flush();
  if (std::byte* const staged = stage(bytes, destination)) {
    copy_bytes(staged, source, bytes);
    source = staged;
    if (bytes <= largest_gathered && scatter_ != nullptr) return uploads_.push_back({destination, staged, bytes});
  }
  enqueue({destination, source, bytes}, driver::to_device);
}

void Copies::download(std::byte* destination, const std::byte* source, Index bytes) {
  flush();
  std::byte* const staged = stage(bytes);
  enqueue({staged != nullptr ? staged : destination, source, bytes}, driver::to_host);
  if (staged != nullptr) downloads_.push_back({destination, staged, bytes});
}

void Copies::flush() {
  if (uploads_.empty()) return;
  const std::vector<Piece> uploads = std::exchange(uploads_, {});
  try {
    scatter_(stream_, uploads);
  } catch (const NoDevice&) {
    // The module has no code for this card, but a plug-in may.
    scatter_ = nullptr;
    for (const Piece& piece : uploads) enqueue(piece, driver::to_device);
  }
}

void Copies::finish() {
  const std::vector<Piece> downloads = std::exchange(downloads_, {});
  flush();
  driver_.require(driver::synchronize);
  for (const Piece& piece : downloads) copy_bytes(piece.destination, piece.source, piece.bytes);
  staged_bytes_ = 0;
  if (unstaged_bytes_ < 4 * pinned_bytes_ || pinned_bytes_ == most_pinned_bytes) return;
  unstaged_bytes_ = 0;
  void* larger = nullptr;
  if (driver_.call(driver::allocate_pinned, &larger, 4 * pinned_bytes_, 0) != 0) return;
  driver_.call(driver::release_pinned, std::exchange(pinned_, larger));
  pinned_bytes_ *= 4;
}

}  // namespace radiance::gpu
