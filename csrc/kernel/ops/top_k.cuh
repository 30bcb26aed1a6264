// Chooses each column's experts, and lists the experts that the layer uses.
//
// Every planner chooses for itself from the same logits, which saves a hand-off. The logits still
// lack their 1 / rms, which does not change their order. A dense MLP counts as one expert that
// every column takes, and so does a shared expert.
#pragma once

#include "kernel/ops/router.cuh"

namespace mk::top_k {

// A key sorts like its logit, and holds its expert in the low byte, so that one reduction finds
// both. The logit keeps 15 bits of mantissa. A tie goes to the lower expert.
constexpr unsigned kExpertBits = 0xff;
static_assert(kExperts <= kExpertBits + 1);

MK_DEVICE unsigned key_of(float logit, int expert) {
  const unsigned bits = __float_as_uint(logit);
  return ((bits >> 31 ? ~bits : bits | 1u << 31) | kExpertBits) ^ expert;
}
MK_DEVICE int expert_of(unsigned key) { return ~key & kExpertBits; }
MK_DEVICE float logit_of(unsigned key) {
  return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
}

using router::kExpertsPerLane;
// One warp is bound by latency, so it works on several columns side by side. The build for four
// columns takes two at a time: with all four bit positions of `takers` constant, ptxas 13.0 has
// packed the wrong predicates into them. More than 128 experts leave registers for only two.
constexpr int kAtOnce = kColumns > 4 && kExperts <= 128 ? 4 : kColumns > 1 ? 2 : 1;

struct Logits {
  long long of[kAtOnce][kExpertsPerLane] = {};

  MK_DEVICE Logits(const Planner& planner, int first_column) {
    const long long* own = router::own_sums(planner.step, planner.task.layer, first_column);
#pragma unroll
    for (int c = 0; c < kAtOnce; ++c)
#pragma unroll
      for (int i = 0; i < kExpertsPerLane; ++i)
        if (lane_id() + 32 * i < kExperts) of[c][i] = __ldcg(own + c * kRouterRows + 32 * i);
  }
};

MK_DEVICE void sort_falling(unsigned (&keys)[kExpertsPerLane]) {
#pragma unroll
  for (int i = 1; i < kExpertsPerLane; ++i)
#pragma unroll
    for (int j = i; j > 0; --j) {
      const unsigned larger = max(keys[j - 1], keys[j]);
      keys[j] = min(keys[j - 1], keys[j]), keys[j - 1] = larger;
    }
}

// Records the columns' choices, and sets each column's bit in `takers` for the experts it chose.
MK_DEVICE void choose(const Logits& logits, int first_column, unsigned (&takers)[kExpertsPerLane]) {
  unsigned keys[kAtOnce][kExpertsPerLane], left[kAtOnce][kExpertsPerLane], best[kAtOnce];
#pragma unroll
  for (int c = 0; c < kAtOnce; ++c) {
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      const int expert = lane_id() + 32 * i;
      left[c][i] = keys[c][i] =
          expert < kExperts ? key_of(logits.of[c][i] / router::kFixedPoint, expert) : 0;
    }
    sort_falling(left[c]);
  }
#pragma unroll 1
  for (int k = 0; k < kTopK; ++k) {
#pragma unroll
    for (int c = 0; c < kAtOnce; ++c) {
      best[c] = __reduce_max_sync(kWholeWarp, left[c][0]);
      const bool taken = left[c][0] == best[c];
#pragma unroll
      for (int i = 0; i < kExpertsPerLane; ++i)
        if (taken) left[c][i] = i + 1 < kExpertsPerLane ? left[c][i + 1] : 0;
      if (lane_id() == 0) shared().choices[k][first_column + c] = best[c];
    }
  }
#pragma unroll
  for (int c = 0; c < kAtOnce; ++c)
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i)
      takers[i] |= unsigned(keys[c][i] >= best[c]) << (first_column + c);
}

// Lane c loads column c's.
MK_DEVICE void load_shared_gates(const Planner& planner) {
  if (lane_id() >= kColumns) return;
  const long long* sums = router::own_sums(planner.step, planner.task.layer, lane_id()) - lane_id();
  shared().shared_gates[lane_id()] = __ldcg(sums + kSharedExpert) / router::kFixedPoint;
}

// Lets tests and benchmarks see the routing.
MK_DEVICE void report(const Planner& planner) {
  const Step& step = planner.step;
  if (planner.active >> lane_id() & 1)
    for (int k = 0; k < kTopK; ++k)
      step.chosen_experts[(planner.task.layer * kMaxColumns + lane_id()) * kTopK + k] =
          expert_of(shared().choices[k][lane_id()]);
  auto* usage =
      reinterpret_cast<unsigned long long*>(step.expert_usage) + 2 * __popc(planner.active);
  if (lane_id() < 2)
    atomicAdd(usage + lane_id(), lane_id() == 0 ? 1 : planner.used_experts - kHasSharedExpert);
}

// Lists the layer's used experts in shared memory, in rising order, each with its columns.
MK_DEVICE void run(Planner& planner) {
  const Wait ready = planner.task.routing;
  if (ready.counter != kNoCounter && ready.counter == planner.routed) return;
  planner.routed = ready.counter;
  __syncwarp();
  unsigned takers[kExpertsPerLane] = {};
  if (ready.counter == kNoCounter) {
    if (lane_id() == 0) takers[0] = planner.active;
  } else {
    await(planner.step, ready, planner.task_index);
    const int columns = 32 - __clz(planner.active);
    Logits upcoming(planner, 0);
    if (kHasSharedExpert) load_shared_gates(planner);
#pragma unroll 1
    for (int first = 0; first < min(columns, kColumns); first += kAtOnce) {
      const Logits logits = upcoming;
      if (kColumns > kAtOnce && first + kAtOnce < columns)
        upcoming = Logits(planner, first + kAtOnce);
      choose(logits, first, takers);
    }
  }
  planner.used_experts = 0;
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) {
    const unsigned columns = takers[i] & planner.active,
                   lanes = __ballot_sync(kWholeWarp, columns != 0);
    const int place = planner.used_experts + __popc(lanes & ((1u << lane_id()) - 1));
    if (columns != 0) shared().used[place] = {lane_id() + 32 * i, columns};
    planner.used_experts += __popc(lanes);
  }
  if (kHasSharedExpert && ready.counter != kNoCounter) {
    if (lane_id() == 0) shared().used[planner.used_experts] = {kSharedExpert, planner.active};
    ++planner.used_experts;
  }
  __syncwarp();
}

// The weight of an expert that the column took. Called by a whole consumer warp.
MK_DEVICE float weight_of(int column, int expert) {
  static_assert(kRenormalise || !kSoftmax, "only the chosen logits are at hand");
  if (expert == kDense) return 1;
  if (is_shared(expert))
    return sigmoid(shared().shared_gates[column] * shared().inverse_rms[column]);
  const bool chosen = lane_id() < kTopK;
  const unsigned key = shared().choices[chosen ? lane_id() : 0][column];
  const float logit = logit_of(key) * shared().inverse_rms[column];
  const float score = kSoftmax ? __expf(logit - from_lane(logit, 0)) : sigmoid(logit);
  const float own =
      from_lane(score, __ffs(__ballot_sync(kWholeWarp, expert_of(key) == expert)) - 1);
  return kRenormalise ? __fdividef(own, warp_sum(chosen ? score : 0)) : own;
}

}  // namespace mk::top_k
