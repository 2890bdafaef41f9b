#include "copies.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#define API RADIANCE_GPU_API

namespace radiance::gpu {
namespace {

#ifdef RADIANCE_CUDA
cudaError_t allocate_pinned(void** memory, Index bytes) { return cudaMallocHost(memory, bytes); }
constexpr auto free_pinned = cudaFreeHost;
#else
hipError_t allocate_pinned(void** memory, Index bytes) { return hipHostMalloc(memory, bytes); }
constexpr auto free_pinned = hipHostFree;
#endif

constexpr Index pinned_bytes = Index{8} << 20;
// Larger uploads are left to the driver.
constexpr Index largest_gathered = Index{256} << 10;
constexpr std::size_t most_gathered = 128;

// A row of blocks takes one piece.
struct Scatter {
  static constexpr int threads = 256;
  static constexpr int blocks_across = 8;
  struct alignas(16) Word {
    std::uint64_t low, high;
  };
  Copies::Piece pieces[most_gathered];

  RADIANCE_DEVICE void operator()() const {
    const Copies::Piece piece = pieces[block_index().y];
    const Index skew = -reinterpret_cast<std::uintptr_t>(piece.destination) % sizeof(Word);
    const Index head = skew < piece.bytes ? skew : piece.bytes;
    const Index words = (piece.bytes - head) / sizeof(Word);
    const Index first = block_index().x * threads + thread_index();
    for (Index i = first; i < words; i += blocks_across * threads)
      reinterpret_cast<Word*>(piece.destination + head)[i] = reinterpret_cast<const Word*>(piece.source + head)[i];
    const Index loose = first < head ? first : first + words * sizeof(Word);
    if (loose < piece.bytes) piece.destination[loose] = piece.source[loose];
  }
};

}  // namespace

Copies::Copies(API(Stream_t) stream) : stream_(stream) { check(allocate_pinned(&pinned_, pinned_bytes)); }
Copies::~Copies() { (void)free_pinned(pinned_); }

std::byte* Copies::stage(Index bytes, const std::byte* like) {
  const auto skew = static_cast<Index>(reinterpret_cast<std::uintptr_t>(like) % 16);
  if (staged_bytes_ + skew + bytes > pinned_bytes) return nullptr;
  return static_cast<std::byte*>(pinned_) + skew +
         std::exchange(staged_bytes_, staged_bytes_ + round_up(skew + bytes, 256));
}

void Copies::upload(std::byte* destination, const std::byte* source, Index bytes) {
  const auto overlaps = [&](const Piece& piece) {
    return destination < piece.destination + piece.bytes && piece.destination < destination + bytes;
  };
  if (uploads_.size() == most_gathered || std::ranges::any_of(uploads_, overlaps)) flush();
  if (std::byte* const staged = stage(bytes, destination)) {
    source = static_cast<std::byte*>(std::memcpy(staged, source, bytes));
    if (bytes <= largest_gathered) return uploads_.push_back({destination, staged, bytes});
  }
  check(API(MemcpyAsync)(destination, source, bytes, API(MemcpyHostToDevice), stream_));
}

void Copies::download(std::byte* destination, const std::byte* source, Index bytes) {
  flush();
  std::byte* const staged = stage(bytes);
  check(API(MemcpyAsync)(staged != nullptr ? staged : destination, source, bytes, API(MemcpyDeviceToHost), stream_));
  if (staged != nullptr) downloads_.push_back({destination, staged, bytes});
}

void Copies::flush() {
  if (uploads_.empty()) return;
  const std::vector<Piece> uploads = std::exchange(uploads_, {});
  Scatter scatter{};
  std::ranges::copy(uploads, scatter.pieces);
  // An error that a plug-in left unread is not this launch's.
  (void)API(GetLastError)();
  launch(stream_, {Scatter::blocks_across, static_cast<int>(uploads.size())}, scatter);
}

void Copies::finish() {
  const std::vector<Piece> downloads = std::exchange(downloads_, {});
  flush();
  check(API(DeviceSynchronize)());
  for (const Piece& piece : downloads) std::memcpy(piece.destination, piece.source, piece.bytes);
  staged_bytes_ = 0;
}

}  // namespace radiance::gpu
