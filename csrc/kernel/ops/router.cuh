// The router's logits, summed by the owners as they publish the residual.
//
// No expert weight can load before the routing is known, so the router gets no hand-off of its own.
// Each owner adds what its rows contribute. The sums are in fixed point, because integer addition
// gives the same bits in any order.
#pragma once

#include "kernel/roles.cuh"

namespace mk::router {

constexpr int kOwnedTiles = kOwnedRows / kTileRows;
constexpr unsigned kTeam = std::bit_ceil(unsigned(kExpertsInLanes));
constexpr unsigned kTeams = 32 * kConsumerWarps / kTeam;
constexpr float kFixedPoint = 1 << 30;  // leaves room for logits up to 8e9
constexpr long long kForbidden = -(1ll << 62);

// L2 adds to a line one sector at a time, so a line holds four sums for each of four layers.
MK_DEVICE long long* sum_of(const Step& step, unsigned layer, int column, unsigned expert) {
  const unsigned line = (layer / 4 * kColumns + column) * ((kRouterRows + 3) / 4) + expert / 4;
  return reinterpret_cast<long long*>(step.bank + step.router_sums_at) +
         (16 * line + layer % 4 * 4 + expert % 4);
}

// Puts the owner's columns of the router into shared memory. The previous layer's are no longer in
// use, since the planner has already waited for that layer's logits.
MK_DEVICE void fetch(const Task& task, const Layer& layer) {
  const bf16 *router = layer.router, *shared_gate = layer.shared_gate;
#pragma unroll 1
  for (int tile = 0; tile < kOwnedTiles; ++tile)
#pragma unroll
    for (int first = 0; first < kRouterRows; first += 32) {
      const int expert = first + lane_id();
      if (expert >= kRouterRows) continue;
      const bf16* row = is_shared(expert) ? shared_gate : router + expert * kHidden;
      shared().router[tile][expert] =
          tile < task.tiles ? __ldg(reinterpret_cast<const uint4*>(row) + task.first + tile)
                            : uint4{};
    }
}

// The owner's part of one expert's weights.
struct Row {
  uint4 tiles[kOwnedTiles];

  MK_DEVICE explicit Row(int expert) {
#pragma unroll
    for (int tile = 0; tile < kOwnedTiles; ++tile) tiles[tile] = shared().router[tile][expert];
  }

  MK_DEVICE long long times(int column) const {
    const float2* inputs = shared().normed[column];
    float2 sums{};
#pragma unroll
    for (int pair = 0; pair < kOwnedRows / 2; ++pair) {
      const uint4 tile = tiles[pair / 4];
      const unsigned pairs[] = {tile.x, tile.y, tile.z, tile.w};
      const float2 weight = unpack_bf16(pairs[pair % 4]);
      sums = {fmaf(inputs[pair].x, weight.x, sums.x), fmaf(inputs[pair].y, weight.y, sums.y)};
    }
    return __float2ll_rn((sums.x + sums.y) * kFixedPoint);
  }
};

// Follows the publication of the job's columns. A thread has one expert, and a team of threads
// with all experts takes one column at a time. A shared expert's gate has a lane for each column.
MK_DEVICE void add_rows(const Consumer& consumer) {
  const Step& step = consumer.step;
  const int layer = consumer.job().router_layer, expert = threadIdx.x % kTeam;
  const unsigned columns = consumer.job().columns;
  const Row row(min(expert, kExperts - 1));
  const bool forbids = step.allowed_experts && blockIdx.x == 0;
  sync_consumers();
#pragma unroll 1
  for (int column = consumer.warp / (kTeam / 32); column < kColumns; column += kTeams) {
    if (!(columns >> column & 1) || expert >= kExperts) continue;
    const bool allowed =
        !forbids || step.allowed_experts[(layer * kMaxColumns + column) * kExperts + expert];
    ptx::add_relaxed(sum_of(step, layer, column, expert), allowed ? row.times(column) : kForbidden);
  }
  if (kHasSharedExpert && consumer.warp == kConsumerWarps - 1 && columns >> lane_id() & 1)
    ptx::add_relaxed(sum_of(step, layer, lane_id(), kSharedExpert),
                     Row(kSharedExpert).times(lane_id()));
}

}  // namespace mk::router
