// Chooses each column's experts, and lists the experts that the layer uses.
//
// Every SM chooses for itself from the same logits, which saves a hand-off. Its consumers take a
// column each, and its planner lists the result. The logits still lack their 1 / rms, which does
// not change their order.
#pragma once

#include "kernel/ops/prefetch.cuh"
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

constexpr int kUnlisted = -1;
constexpr int kExpertsPerLane = kExpertsInLanes / 32;  // lane i has experts i, i + 32, ...

MK_DEVICE void sort_falling(unsigned (&keys)[kExpertsPerLane]) {
#pragma unroll
  for (int i = 1; i < kExpertsPerLane; ++i)
#pragma unroll
    for (int j = i; j > 0; --j) {
      const unsigned larger = max(keys[j - 1], keys[j]);
      keys[j] = min(keys[j - 1], keys[j]), keys[j - 1] = larger;
    }
}

// Records the column's choices, and sets its bit in `takers` for each of them.
MK_DEVICE void choose(const Step& step, int layer, int column, ExpertLines lines) {
  unsigned keys[kExpertsPerLane], own_choice;
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) {
    const int expert = lane_id() + 32 * i;
    const long long* sum = router::sum_of(step, layer, column, expert);
    keys[i] = expert < kExperts ? key_of(__ldcg(sum) / router::kFixedPoint, expert) : 0;
  }
  sort_falling(keys);
#pragma unroll
  for (int k = 0; k < kTopK; ++k) {
    const unsigned best = __reduce_max_sync(kWholeWarp, keys[0]);
    const bool taken = keys[0] == best;
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i)
      if (taken) keys[i] = i + 1 < kExpertsPerLane ? keys[i + 1] : 0;
    if (k == 0 || lane_id() == k) own_choice = best;
    if (kPrefetches && ptx::elect_one()) prefetch::slice_of_expert(step, lines, expert_of(best));
  }
  if (lane_id() < kTopK) {
    shared().choices[column][lane_id()] = own_choice;
    atomicOr(&shared().takers[expert_of(own_choice)], 1u << column);
  }
}

MK_DEVICE void plan(Planner& planner) {
  planner.emit(true, 0, [&](Job& job) {
    if (kPrefetches) job.lines = prefetch::own_slice(planner.layer);
  });
  planner.used_experts = kUnlisted;
}

MK_DEVICE void compute(Consumer& consumer) {
  const Job& job = consumer.job();
  const unsigned columns = job.columns;
  const int layer = job.layer;
  const ExpertLines lines = job.lines;
  consumer.await_input();
#pragma unroll 1
  for (int column = consumer.warp; column < kColumns; column += kConsumerWarps)
    if (columns >> column & 1) choose(consumer.step, layer, column, lines);
  warp_arrive(shared().routed);
}

// Lets tests and benchmarks see the routing.
MK_DEVICE void report(const Planner& planner) {
  const Step& step = planner.step;
  if (planner.active >> lane_id() & 1)
    for (int k = 0; k < kTopK; ++k)
      step.chosen_experts[(planner.task.layer * kMaxColumns + lane_id()) * kTopK + k] =
          expert_of(shared().choices[lane_id()][k]);
  auto* usage =
      reinterpret_cast<unsigned long long*>(step.expert_usage) + 2 * __popc(planner.active);
  if (lane_id() < 2) atomicAdd(usage + lane_id(), lane_id() == 0 ? 1 : planner.used_experts);
}

MK_DEVICE bool is_routed(const Layer& layer) { return kExperts > 1 && layer.router; }

// Lists the layer's used experts in shared memory, in rising order, each with its columns.
MK_DEVICE void list_used(Planner& planner) {
  if (planner.used_experts != kUnlisted) return;
  planner.routings.await_filled(&shared().routed);
  planner.routings.advance();
  unsigned takers[kExpertsPerLane];
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) takers[i] = shared().takers[lane_id() + 32 * i];
  planner.used_experts = 0;
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) {
    const unsigned lanes = __ballot_sync(kWholeWarp, takers[i] != 0);
    const int place = planner.used_experts + __popc(lanes & ((1u << lane_id()) - 1));
    if (takers[i] != 0) shared().used[place] = {lane_id() + 32 * i, takers[i]};
    shared().takers[lane_id() + 32 * i] = 0;
    planner.used_experts += __popc(lanes);
  }
  __syncwarp();
}

// The weight of an expert that the column took. Called by a whole consumer warp.
MK_DEVICE float weight_of(int column, int expert) {
  static_assert(kRenormalise || !kSoftmax, "only the chosen logits are at hand");
  const bool chosen = lane_id() < kTopK;
  const unsigned key = shared().choices[column][chosen ? lane_id() : 0];
  const float logit = logit_of(key) * shared().inverse_rms[column];
  const float score = kSoftmax ? __expf(logit - from_lane(logit, 0)) : sigmoid(logit);
  const float own =
      from_lane(score, __ffs(__ballot_sync(kWholeWarp, expert_of(key) == expert)) - 1);
  return kRenormalise ? __fdividef(own, warp_sum(chosen ? score : 0)) : own;
}

}  // namespace mk::top_k
