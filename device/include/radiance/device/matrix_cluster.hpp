// Sums across a cluster: blocks that run at the same time and can write to each other's shared memory.
//
// Each block computes one part of a sum, and sends each piece of it to the block that adds that piece up. Only Hopper
// has clusters. Elsewhere a block computes all the parts of its own pieces, which adds the same terms in the same
// order.
#pragma once

#include "radiance/device/matrix.hpp"

namespace radiance::gpu::matrix {

inline constexpr int most_cluster_blocks = 8;

/// A block's place in a cluster of neighbours in x. Their count is the kernel's `cluster_blocks`, a power of two.
class Cluster {
 public:
  RADIANCE_DEVICE explicit Cluster(int blocks) : shift_((blocks >> 1) - (blocks >> 3)) {}  // Log2, up to 8.

  RADIANCE_DEVICE int blocks() const { return 1 << shift_; }
  RADIANCE_DEVICE int index() const { return block_index().x >> shift_; }
  RADIANCE_DEVICE int rank() const { return owner_of(block_index().x); }

  /// The pieces are dealt out in turn, and each block keeps its own in consecutive slots.
  RADIANCE_DEVICE int owner_of(int piece) const { return piece & (blocks() - 1); }
  RADIANCE_DEVICE int slot_of(int piece) const { return piece >> shift_; }
  RADIANCE_DEVICE int piece_in(int slot) const { return (slot << shift_) + rank(); }

  /// Calls `compute(part)` for each part that this block must compute. The whole block calls this.
  template <class Compute>
  RADIANCE_DEVICE void for_own_parts(Compute compute) const {
#ifdef RADIANCE_HOPPER
    compute(rank());
#else
    for (int part = 0; part < blocks(); ++part) {
      compute(part);
      sync_block();
    }
#endif
  }

  /// Whether what this block sends of a piece is used.
  RADIANCE_DEVICE bool contributes_to([[maybe_unused]] int piece) const {
#ifdef RADIANCE_HOPPER
    return true;
#else
    return owner_of(piece) == rank();
#endif
  }

 private:
  int shift_;
};

/// Half of an accumulator, as one lane holds it.
using Piece = Floats<lane_elements / 2>;

/// Where a block receives its pieces, in shared memory. All the threads of the cluster call `open` and then
/// `await_opening`. After that, each part of each piece is sent once, by a whole team.
template <int Pieces>
class Inbox {
 public:
  RADIANCE_DEVICE void open([[maybe_unused]] const Cluster& cluster) {
#ifdef RADIANCE_HOPPER
    if (thread_index() == 0) {
      const int slots = cluster.slot_of(Pieces - cluster.rank() - 1) + 1;
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;"
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&arrivals_)),
          "r"(slots * cluster.blocks() * static_cast<int>(sizeof parts_[0]))
          : "memory");
    }
    // Relaxed, because a release would wait for all the loads in flight.
    asm volatile("barrier.cluster.arrive.relaxed;");
#endif
  }

  static RADIANCE_DEVICE void await_opening() {
#ifdef RADIANCE_HOPPER
    asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  RADIANCE_DEVICE void send(const Cluster& cluster, int piece, int part, const Piece& value) {
    Piece& place = parts_[cluster.slot_of(piece) * cluster.blocks() + part][lane()];
#ifdef RADIANCE_HOPPER
    const auto at_owner = [&](const void* own) {
      unsigned address;
      asm("mapa.shared::cluster.u32 %0, %1, %2;"
          : "=r"(address)
          : "r"(shared_address(own)), "r"(cluster.owner_of(piece)));
      return address;
    };
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
            at_owner(&place)),
        "f"(value[0]), "f"(value[1]), "f"(value[2]), "f"(value[3]), "r"(at_owner(&arrivals_))
        : "memory");
#else
    if (cluster.contributes_to(piece)) place = value;
#endif
  }

  /// Waits for all of this block's pieces. It must not end before some thread has, or a part would find nobody there.
  RADIANCE_DEVICE void await_parts() const {
#ifdef RADIANCE_HOPPER
    for (int is_complete = 0; is_complete == 0;) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], 0;"
          "selp.b32 %0, 1, 0, done; }"
          : "=r"(is_complete)
          : "r"(shared_address(&arrivals_))
          : "memory");
    }
#endif
  }

  /// Adds a slot's parts in a fixed order.
  RADIANCE_DEVICE Piece total(const Cluster& cluster, int slot) const {
    Piece sum{};
    RADIANCE_UNROLL
    for (int part = 0; part < most_cluster_blocks; ++part) {
      const Piece value = part < cluster.blocks() ? parts_[slot * cluster.blocks() + part][lane()] : Piece{};
      RADIANCE_UNROLL
      for (int i = 0; i < lane_elements / 2; ++i) sum[i] += value[i];
    }
    return sum;
  }

 private:
  Piece parts_[round_up(Pieces, most_cluster_blocks)][team_lanes];
  std::uint64_t arrivals_;  // Counts the bytes that are still to come.
};

/// Whether the device has clusters and the shared memory of an H100, and this kernel was compiled to use them. The
/// emulator says so too, so that it tests the same kernels.
template <class Kernel>
bool runs_as_on_hopper() {
#ifdef RADIANCE_CUDA
  static const bool answer = [] {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, entry<Kernel>));
    return attributes.ptxVersion >= 90 && most_shared_bytes() >= 227 << 10;
  }();
  return answer;
#else
  return true;
#endif
}

}  // namespace radiance::gpu::matrix
