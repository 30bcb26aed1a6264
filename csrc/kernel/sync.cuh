// Every wait in the kernel. One that lasts too long says what it waited for, and traps.
#pragma once

#include "kernel/shared.cuh"

namespace mk {

[[noreturn]] __device__ __noinline__ void give_up(int task, int counter, int seen, int wanted) {
  volatile Fault& fault = shared().faults[blockIdx.x * kFaultsPerSm + warp_id()];
  fault.task = task, fault.counter = counter, fault.seen = seen, fault.wanted = wanted;
  __threadfence_system();
  fault.raised = 1;
  __threadfence_system();
  // This wait may only be stuck behind another one, so give the others time to report too.
  for (int i = 0; i < 200; ++i) __nanosleep(500'000);
  __trap();
  __builtin_unreachable();
}

// The clock runs on while another process has the GPU, so a jump of any size counts as one tick.
struct Timeout {
  int ticks_left;
  unsigned tick = now();

  static MK_DEVICE unsigned now() { return unsigned(clock64()) / kTickCycles; }

  MK_DEVICE bool has_run_out() {
    const unsigned before = tick;
    tick = now();
    return (ticks_left -= tick != before) < 0;
  }
};

// It needs no timeout, since a warp that is stuck here stalls the storer too.
MK_DEVICE void await(Barrier& barrier, int parity) {
  while (!ptx::try_wait(barrier, parity)) continue;
}

// The storer's wait. Its timeout is the longer one, so that a stuck counter reports first.
MK_DEVICE void watch(Barrier& barrier, int parity) {
  for (Timeout timeout{8 * shared().timeout_ticks}; !ptx::try_wait(barrier, parity);)
    if (timeout.has_run_out()) give_up(-1, kNoCounter, 0, 0);
}

MK_DEVICE unsigned* counter_at(const Step& step, int counter) {
  return step.bank + counter * kCounterStride;
}

MK_DEVICE void await(const Step& step, Wait wait, int task) {
  const unsigned* counter = counter_at(step, wait.counter);
  Timeout timeout{shared().timeout_ticks};
  for (unsigned seen; (seen = ptx::load_acquire(counter)) < wait.arrivals;)
    if (timeout.has_run_out()) give_up(task, wait.counter, seen, wait.arrivals);
}

// Arrives once for the whole warp, after all that its lanes did before.
MK_DEVICE void warp_arrive(Barrier& barrier) {
  __syncwarp();
  if (lane_id() == 0) ptx::arrive(barrier);
}

MK_DEVICE void sync_consumers() { ptx::sync_threads<32 * kConsumerWarps>(); }

// A place in a circular queue, with the parity of its barriers on this lap.
template <int kLength>
struct Cursor {
  int index = 0, parity = 0;

  MK_DEVICE void await_filled(Barrier* filled) const { await(filled[index], parity); }
  MK_DEVICE void await_freed(Barrier* freed) const { await(freed[index], parity ^ 1); }
  MK_DEVICE void advance() {
    if (++index == kLength) index = 0, parity ^= 1;
  }
  MK_DEVICE Cursor back(int places) const {
    return index < places ? Cursor{index - places + kLength, parity ^ 1}
                          : Cursor{index - places, parity};
  }
};

// Limits the total size of a queue's outstanding entries. Lane i remembers entry i's size.
template <int kLength>
struct Budget {
  static_assert(kLength <= 32);
  Cursor<kLength> oldest;
  int entries = 0, total = 0, own_size = 0;

  // An entry stops counting when its barrier in `settled` completes.
  MK_DEVICE void spend(int index, int size, int limit, Barrier* settled) {
    while (entries == kLength || (entries > 0 && total + size > limit)) {
      oldest.await_filled(settled);
      total -= from_lane(own_size, oldest.index);
      --entries;
      oldest.advance();
    }
    if (lane_id() == index) own_size = size;
    total += size;
    ++entries;
  }
};

}  // namespace mk
