// The warp that streams weights and KV into the ring. It waits for free slots, never for
// activations.
#pragma once

#include "kernel/boxes.cuh"
#include "kernel/sync.cuh"
#include "kernel/timeline.cuh"

namespace mk {

struct Producer {
  // More bytes in flight delay every hand-off between SMs, and fewer leave bandwidth unused.
  static constexpr int kBytesInFlight = 60 * 1024, kBytesInFlightWhenAhead = 41 * 1024;
  // Prefetching this many lines in this many cycles takes nearly an SM's share of the bandwidth.
  static constexpr int kPrefetchLines = 32, kPrefetchCycles = 425;

  const Step& step;
  const TensorMaps& maps;
  Cursor<kSlots> next;
  Budget<kSlots> in_flight;
  Range upcoming_lines{};  // of the weights, to prefetch while the ring is full
  uint64_t ring_full_cycles = 0;

  struct Nothing {
    MK_DEVICE void operator()(int, Barrier&) const {}
  };

  // `copy` runs on one lane, and starts copies of `bytes` in all. Before it, `beside` runs on every
  // lane, and may start copies that hold the barrier open by themselves.
  template <class Copy, class Beside = Nothing>
  MK_DEVICE void fill_slot(int bytes, Copy copy, Beside beside = {}) {
    in_flight.spend(next.index, bytes, is_ahead() ? kBytesInFlightWhenAhead : kBytesInFlight,
                    shared().slot_full);
    const bool timed = kTimeline && ring_is_full();
    if (timed) ring_full_cycles -= timeline::now();
    if (kPrefetches) prefetch_while_full();
    next.await_freed(shared().slot_free);
    if (timed) ring_full_cycles += timeline::now();
    beside(next.index, shared().slot_full[next.index]);
    if (ptx::elect_one()) {
      Barrier& landed = shared().slot_full[next.index];
      ptx::arrive_expecting(landed, bytes);
      copy(next.index, landed);
    }
    next.advance();
  }

  MK_DEVICE void fill_slot(const CUtensorMap& map, int3 box, int bytes) {
    fill_slot(bytes,
              [&](int slot, Barrier& landed) { ptx::copy_box(ring_slot(slot), map, box, landed); });
  }

  // Lanes may test the barrier at different moments. The vote gives them all the same answer.
  static MK_DEVICE bool is_freed(Cursor<kSlots> slot) {
    return __ballot_sync(kWholeWarp, ptx::test(shared().slot_free[slot.index], slot.parity));
  }

  MK_DEVICE bool ring_is_full() const { return !is_freed(next.back(kSlots)); }

  // In a narrow batch, a half-full ring means that the consumers are waiting for a hand-off.
  MK_DEVICE bool is_ahead() const { return kColumns <= 2 && !is_freed(next.back(kSlots / 2)); }

  MK_DEVICE void prefetch_while_full() {
    if (upcoming_lines.count == 0) return;
    for (unsigned last = clock64(); upcoming_lines.count > 0 && ring_is_full();) {
      const unsigned now = clock64();
      if (!__ballot_sync(kWholeWarp, now - last >= kPrefetchCycles)) continue;
      last = now;
      const int lines = min(upcoming_lines.count, kPrefetchLines);
      const bf16* from = step.weights_base + int64_t(upcoming_lines.first) * kLineValues;
      if (ptx::elect_one()) ptx::prefetch(from, lines * kLineBytes);
      upcoming_lines = {upcoming_lines.first + lines, upcoming_lines.count - lines};
    }
  }
};

}  // namespace mk
