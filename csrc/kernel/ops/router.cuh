// The router's logits, summed by the owners as they publish the residual.
//
// No expert weight can load before the routing is known, so the router gets no hand-off of its own.
// Each owner adds what its rows contribute. The sums are in fixed point, because integer addition
// gives the same bits in any order.
#pragma once

#include "kernel/roles.cuh"

namespace mk::router {

constexpr int kExpertsPerLane = (kExperts + 31) / 32;  // lane i has experts i, i + 32, ...
constexpr int kRowsPerLane = (kRouterRows + 31) / 32;
constexpr float kFixedPoint = 1 << 30;  // leaves room for logits up to 8e9
constexpr long long kForbidden = -(1ll << 62);

MK_DEVICE long long* own_sums(const Step& step, int layer, int column) {
  return reinterpret_cast<long long*>(step.bank + step.router_sums_at) +
         (layer * kColumns + column) * kRouterRows + lane_id();
}

// Puts the owner's columns of the router into shared memory. The previous layer's are no longer in
// use, since the planner has already waited for that layer's logits.
MK_DEVICE void fetch(const Task& task, const bf16* weights) {
  const uint4* own = reinterpret_cast<const uint4*>(weights + lane_id() * kHidden) + task.first;
  constexpr int kTilesAtOnce =
      kExperts > 128 ? 1 : kOwnedRows / kTileRows;  // for lack of registers
#pragma unroll kTilesAtOnce
  for (int tile = 0; tile < kOwnedRows / kTileRows; ++tile)
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const bool present = tile < task.tiles && lane_id() + 32 * i < kExperts;
      shared().router[tile][lane_id() + 32 * i] =
          present ? __ldg(own + tile + 32 * i * kHidden / kTileRows) : uint4{};
    }
}

// Follows `fetch`, on the lane that has the row.
MK_DEVICE void fetch_shared_gate(const Task& task, const bf16* gate) {
  if (lane_id() != kSharedExpert % 32) return;
#pragma unroll
  for (int tile = 0; tile < kOwnedRows / kTileRows; ++tile)
    if (tile < task.tiles)
      shared().router[tile][kSharedExpert] =
          __ldg(reinterpret_cast<const uint4*>(gate) + task.first + tile);
}

// Called by a whole warp for one column. Lane i has the owner's rows 2i and 2i + 1, or zeros.
MK_DEVICE void add_rows(const Step& step, int layer, int column, float2 rows) {
  float logits[kRowsPerLane] = {};
#pragma unroll
  for (int pair = 0; pair < kOwnedRows / 2; ++pair) {
    const float2 x = {from_lane(rows.x, pair), from_lane(rows.y, pair)};
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const uint4 tile = shared().router[pair / 4][lane_id() + 32 * i];
      const unsigned pairs[] = {tile.x, tile.y, tile.z, tile.w};
      const float2 weight = unpack_bf16(pairs[pair % 4]);
      logits[i] = fmaf(x.x, weight.x, fmaf(x.y, weight.y, logits[i]));
    }
  }
  const bool forbids = step.allowed_experts && blockIdx.x == 0;
  const bool* allowed =
      step.allowed_experts + (layer * kMaxColumns + column) * kExperts + lane_id();
#pragma unroll
  for (int i = 0; i < kRowsPerLane; ++i)
    if (lane_id() + 32 * i < kRouterRows)
      ptx::add_relaxed(own_sums(step, layer, column) + 32 * i,
                       forbids && !is_shared(lane_id() + 32 * i) && !allowed[32 * i]
                           ? kForbidden
                           : __float2ll_rn(logits[i] * kFixedPoint));
}

}  // namespace mk::router
