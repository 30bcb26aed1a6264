// The warp that streams weights and KV into the ring. It waits for free slots, never for
// activations.
#pragma once

#include "kernel/boxes.cuh"
#include "kernel/sync.cuh"
#include "kernel/timeline.cuh"

namespace mk {

struct Producer {
  // More bytes in flight delay every hand-off between SMs, and fewer leave bandwidth unused.
  static constexpr int kBytesInFlight = (kExperts > 1 ? 60 : 66) * 1024,
                       kBytesInFlightWhenAhead = 41 * 1024;
  // These models gain more from loading at full speed during a wait than from a quick hand-off.
  static constexpr bool kIsDenseFp8 = kExperts == 1 && kHasFp8;
  // Prefetching a line in this many cycles takes about an SM's share of the bandwidth.
  static constexpr int kPrefetchCycles = kIsDenseFp8 ? 10 : 13;

  const Step& step;
  const TensorMaps& maps;
  Cursor<kSlots> next;
  Budget<kSlots> in_flight;
  AlternateRows upcoming{};  // to prefetch
  uint64_t ring_full_cycles = 0;

  struct Nothing {
    MK_DEVICE void operator()(int, Barrier&) const {}
  };

  // `copy` runs on one lane, and starts copies of `bytes` in all. Then `beside` runs on every lane,
  // and may start copies that hold the barrier open by themselves.
  template <class Copy, class Beside = Nothing>
  MK_DEVICE void fill_slot(int bytes, Copy copy, Beside beside = {}) {
    in_flight.spend(next.index, bytes, is_ahead() ? kBytesInFlightWhenAhead : kBytesInFlight,
                    shared().slot_full);
    const bool timed = kTimeline && ring_is_full();
    if (timed) ring_full_cycles -= timeline::now();
    if (kPrefetches && kExperts == 1) prefetch_while([&] { return ring_is_full(); });
    next.await_freed(shared().slot_free);
    if (timed) ring_full_cycles += timeline::now();
    Barrier& landed = shared().slot_full[next.index];
    if (ptx::elect_one()) copy(next.index, landed);
    beside(next.index, landed);
    if (lane_id() == 0) ptx::arrive_expecting(landed, bytes);
    next.advance();
  }

  MK_DEVICE void fill_slot(const CUtensorMap& map, int3 box, int bytes) {
    fill_slot(bytes,
              [&](int slot, Barrier& landed) { ptx::copy_box(ring_slot(slot), map, box, landed); });
  }

  // Lanes may test the barrier at different moments. The vote gives them all the same answer.
  template <int kLength>
  static MK_DEVICE bool has_passed(Barrier* barriers, Cursor<kLength> at) {
    return __ballot_sync(kWholeWarp, ptx::test(barriers[at.index], at.parity));
  }

  static MK_DEVICE bool is_freed(Cursor<kSlots> slot) {
    return has_passed(shared().slot_free, slot);
  }

  MK_DEVICE bool ring_is_full() const { return !is_freed(next.back(kSlots)); }

  // In a narrow batch, a half-full ring means that the consumers are waiting for a hand-off.
  MK_DEVICE bool is_ahead() const {
    return !kIsDenseFp8 && kColumns <= (kExperts > 1 ? 4 : 2) && !is_freed(next.back(kSlots / 2));
  }

  // With experts, it is the routing that the producer waits for, and not a free slot.
  MK_DEVICE void prefetch_until_planned(Cursor<kJobs> job) {
    if (kPrefetches && kExperts > 1)
      prefetch_while([&] { return !has_passed(shared().job_planned, job); });
  }

  template <class Condition>
  MK_DEVICE void prefetch_while(Condition is_stalled) {
    for (unsigned last = clock64(); upcoming.count > 0 && is_stalled();) {
      const unsigned now = clock64();
      if (!__ballot_sync(kWholeWarp, now - last >= upcoming.row_lines * kPrefetchCycles)) continue;
      last = now;
      const int64_t line = upcoming.end_line -= 2 * upcoming.row_lines;
      if (ptx::elect_one())
        ptx::prefetch(step.weights_base + line * kLineValues, upcoming.row_lines * kLineBytes);
      --upcoming.count;
    }
  }
};

}  // namespace mk
