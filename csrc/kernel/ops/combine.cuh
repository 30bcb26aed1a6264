// Merges the attention partials, each weighted by its share of the softmax's mass, and applies any
// gates.
//
// It reads straight from global memory, at a point in the layer where the ring has time to spare.
// One team of lanes merges a slice of a column in one round trip, or all four if it has many
// partials.
#pragma once

#include "kernel/ops/attention_splits.cuh"
#include "kernel/ops/qkv.cuh"

namespace mk::combine {

constexpr int kSliceLanes = kSliceValues / 4;
constexpr int kTeams = 32 / kSliceLanes;
constexpr int kFewestLoads = (kMaxSplits + kTeams - 1) / kTeams;
constexpr int kPartialsPerTeam = kColumns > kConsumerWarps&& kFewestLoads < 6 ? 6 : kFewestLoads;

// Lane c's word holds column c's first partial and, in its upper half, their number.
MK_DEVICE void plan(Planner& planner) {
  const attention::Division division(planner);
  const int rows = kMaxPositions > 1 ? planner.step.rows : kMaxColumns;
  const int row = lane_id() % rows, draft_index = lane_id() / rows;
  const int split = from_lane(division.begin, row) / division.pages_per_split;
  const int count = (from_lane(division.end, row) - 1) / division.pages_per_split - split + 1;
  const int first =
      attention::partial_index(split, row) + draft_index * attention::kPartialsPerPosition;
  planner.emit(true, first | count << 16,
               [&](Job& job) { job.slices = {planner.task.first, planner.task.tiles}; });
}

// Of four of a column's outputs, from `offset` on.
MK_DEVICE uint2 load_gates(const Step& step, int column, int offset) {
  const int row =
      offset / qkv::kQueryRows * qkv::kRowsPerKvHead + qkv::kGateRow + offset % qkv::kQueryRows;
  return __ldcg(reinterpret_cast<const uint2*>(step.qkv + column * kQkvRows + row));
}

// `teams` adjacent teams have the same arguments, and take the partials in turn.
MK_DEVICE void merge(const Step& step, int column, int slice, int first, int count, int teams) {
  const int team = lane_id() / kSliceLanes & (teams - 1);
  const int offset = slice * kSliceValues + lane_id() % kSliceLanes * 4;
  const uint2 gates = kGated && count > 0 ? load_gates(step, column, offset) : uint2{};
  float lse[kPartialsPerTeam];
  float4 parts[kPartialsPerTeam];
#pragma unroll
  for (int i = 0; i < kPartialsPerTeam; ++i) {
    const int index = i * teams + team;
    const int at = (first + index) * kQueryHeads * kHeadSize + offset;
    lse[i] = index < count ? __ldcg(step.lse + at / kHeadSize) : -INFINITY;
    parts[i] =
        index < count ? __ldcg(reinterpret_cast<const float4*>(step.partials + at)) : float4{};
  }
  float peak = -INFINITY, mass = 0;
  for (float lse : lse) peak = fmaxf(peak, lse);
#pragma unroll
  for (int distance = kSliceLanes; distance < 32 && teams > 1; distance *= 2)
    peak = fmaxf(peak, from_partner(peak, distance));
  float sum[4] = {};
#pragma unroll
  for (int i = 0; i < kPartialsPerTeam; ++i) {
    const float weight = ptx::exp2(lse[i] - peak);
    mass += weight;
    sum[0] += weight * parts[i].x, sum[1] += weight * parts[i].y;
    sum[2] += weight * parts[i].z, sum[3] += weight * parts[i].w;
  }
#pragma unroll
  for (int distance = kSliceLanes; distance < 32 && teams > 1; distance *= 2) {
    mass += from_partner(mass, distance);
    for (float& value : sum) value += from_partner(value, distance);
  }
  if (team > 0 || count == 0) return;
  if constexpr (kGated) {
    const float2 low = unpack_bf16(gates.x), high = unpack_bf16(gates.y);
    sum[0] *= sigmoid(low.x), sum[1] *= sigmoid(low.y);
    sum[2] *= sigmoid(high.x), sum[3] *= sigmoid(high.y);
  }
  const float share = __fdividef(1.f, mass);
  bf16* output = step.attended + column * kQueryHeads * kHeadSize + offset;
  store_pair(output, sum[0] * share, sum[1] * share);
  store_pair(output + 2, sum[2] * share, sum[3] * share);
}

MK_DEVICE void compute(Consumer& consumer) {
  const Job& job = consumer.job();
  const int columns = 32 - __clz(job.columns), items = job.slices.count * columns;
  const bool has_many =
      job.columns >> lane_id() & 1 && job.words[lane_id()] >> 16 > kPartialsPerTeam;
  const int teams = kColumns > kConsumerWarps && !__ballot_sync(kWholeWarp, has_many) ? 1 : kTeams;
  const int at_once = kTeams / teams;
  consumer.await_input();
  for (int first = consumer.warp * at_once; first < items; first += kConsumerWarps * at_once) {
    const int item = first + lane_id() / kSliceLanes * (teams == 1), column = item % columns;
    const unsigned word = item < items && job.columns >> column & 1 ? job.words[column] : 0;
    merge(consumer.step, column, job.slices.first + item / columns, word & 0xffff, word >> 16,
          teams);
  }
}

}  // namespace mk::combine
