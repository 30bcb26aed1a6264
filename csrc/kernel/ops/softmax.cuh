// The running softmax of attention.
//
// A warp has one position's query heads and a share of the tokens, so the warps need no barrier
// between pages. They merge their shares once, at the end of a split.
#pragma once

#include "kernel/kv_formats.cuh"
#include "kernel/ops/qkv.cuh"

namespace mk::attention {

using kv::Format;
using qkv::kGroup;
constexpr int kBlockTokens = 16;
static_assert(kGroup <= 8 && kMaxPositions <= kConsumerWarps);

// The warps of a position are adjacent, and their number is a power of two.
struct Share {
  int positions, warps, draft_index, index;

  // With one position as a constant, the compiler drops the code for drafts.
  MK_DEVICE explicit Share(const PageRun& run, int warp)
      : positions(kMaxPositions > 1 ? run.positions : 1) {
    const int bits = (positions <= 4) + (positions <= 2) + (positions == 1);
    warps = 1 << bits, index = warp & (warps - 1);
    draft_index = kMaxPositions > 1 ? warp >> bits : 0;
  }

  MK_DEVICE bool is_idle() const { return draft_index >= positions; }
};

// Combines the values of the eight lanes that have the same two heads.
template <class Combine>
MK_DEVICE float2 across_tokens(float2 value, Combine combine) {
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2)
    value = {combine(value.x, from_partner(value.x, distance)),
             combine(value.y, from_partner(value.y, distance))};
  return value;
}

MK_DEVICE float2 max_across_tokens(float2 value) {
  return across_tokens(value, [](float a, float b) { return fmaxf(a, b); });
}

MK_DEVICE float2 sum_across_tokens(float2 value) {
  return across_tokens(value, [](float a, float b) { return a + b; });
}

MK_DEVICE float2 exp2_of_difference(float2 a, float2 b) {
  return {ptx::exp2(a.x - b.x), ptx::exp2(a.y - b.y)};
}

// Lane i has heads 2 (i % 4) and the next: in x and y of each member, and in z and w again.
struct Softmax {
  // A score may pass the peak by this much before all sums are scaled to a new one.
  static constexpr float kSlack = 4;
  // Of a head's units. Heads of 256 leave few registers for loading them ahead.
  static constexpr int kPairs = kv::kHeadUnits / 2, kPairsAhead = kHeadSize > 128 ? 2 : kPairs;

  float2 peak = {-1e30f, -1e30f};  // finite, since a warp may see no token
  float2 mass = {};                // of the lane's own tokens
  float4 output[kv::kTiles] = {};

  // Attends to a block of tokens. `find(values, token)` gives the row of a token of the block, and
  // `sees(token)` whether it is visible.
  template <class Find, class Sees>
  MK_DEVICE void add_block(const kv::Queries& queries, float scale, Find find, Sees sees) {
    const kv::Row key = find(false, lane_id() % 16),
                  value = find(true, lane_id() % 8 + lane_id() / 16 * 8);
    // The keys' pairs of units come first, and then the values'.
    const auto load = [&](int pair) {
      return pair < kPairs
                 ? ptx::load_matrices(key.unit(pair, lane_id() / 16))
                 : ptx::load_matrices_transposed(value.unit(pair - kPairs, lane_id() / 8 % 2));
    };
    uint4 units[kPairsAhead];
#pragma unroll
    for (int pair = 0; pair < kPairsAhead; ++pair) units[pair] = load(pair);
    float4 sums[2] = {};  // two chains of products hide each other's latency
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      Format::use_keys(pair, units[pair % kPairsAhead], [&](int tile, uint4 keys) {
        Format::mma(sums[tile % 2], keys, queries[tile]);
      });
      units[pair % kPairsAhead] = load(pair + kPairsAhead);
    }
    const auto scores = [&](int token, float first, float second) {
      return sees(token) ? float2{first * scale, second * scale} : float2{-INFINITY, -INFINITY};
    };
    const float2 early = scores(lane_id() / 4, sums[0].x + sums[1].x, sums[0].y + sums[1].y);
    const float2 late = scores(lane_id() / 4 + 8, sums[0].z + sums[1].z, sums[0].w + sums[1].w);
    raise_peak({fmaxf(early.x, late.x), fmaxf(early.y, late.y)});
    const uint2 weights{weigh(early), weigh(late)};
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      Format::use_values(pair, units[pair % kPairsAhead], [&](int tile, uint4 values) {
        Format::mma(output[tile], values, weights);
      });
      if (pair + kPairsAhead < kPairs)
        units[pair % kPairsAhead] = load(kPairs + pair + kPairsAhead);
    }
  }

  MK_DEVICE void raise_peak(float2 best) {
    if (!__ballot_sync(kWholeWarp, best.x > peak.x + kSlack || best.y > peak.y + kSlack)) return;
    const float2 raised = max_across_tokens({fmaxf(best.x, peak.x), fmaxf(best.y, peak.y)});
    const float2 fade = exp2_of_difference(peak, raised);
    peak = raised, mass = {mass.x * fade.x, mass.y * fade.y};
#pragma unroll
    for (float4& sum : output)
      sum = {sum.x * fade.x, sum.y * fade.y, sum.z * fade.x, sum.w * fade.y};
  }

  // Turns the scores of 8 tokens into half of the narrow operand.
  MK_DEVICE unsigned weigh(float2 scores) {
    const float2 weights = exp2_of_difference(scores, peak);
    mass = {mass.x + weights.x, mass.y + weights.y};
    return ptx::transpose(Format::pack(weights.x, weights.y));
  }
};

}  // namespace mk::attention
