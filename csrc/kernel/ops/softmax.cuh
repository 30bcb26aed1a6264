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

// Passes the warps' outputs through a ring slot, after which warp w has tile w of each of them.
// Heads of 256 have tiles for a second table, in the page's other slot.
struct Merge {
  static constexpr int kTiles = std::min(kv::kTiles, kConsumerWarps), kTables = kv::kTiles / kTiles;
  using Table = uint2[kConsumerWarps][kTiles][32];
  static_assert(sizeof(Table) <= kSlotBytes && kTables <= 2 - kv::kSharesSlot);

  float2 lse;                            // of the warp's own position
  uint2 terms[kTables][kConsumerWarps];  // those of a position add up to its output

  // The warps may still be reading `page` when they enter.
  MK_DEVICE Merge(const Softmax& own, Share share, kv::Page page) {
    const float2 own_mass = sum_across_tokens(own.mass);
    if (lane_id() < 4)
      shared().peaks_and_masses[warp_id()][lane_id()] = {own.peak.x, own.peak.y, own_mass.x,
                                                         own_mass.y};
    sync_consumers();
    float4 other{-INFINITY, -INFINITY, 0, 0};
    if (lane_id() / 4 < share.warps)
      other = shared().peaks_and_masses[warp_id() - share.index + lane_id() / 4][lane_id() % 4];
    const float2 peak = max_across_tokens({other.x, other.y});
    const float2 fade = exp2_of_difference({other.x, other.y}, peak);
    const float2 mass = sum_across_tokens({other.z * fade.x, other.w * fade.y});
    lse = {peak.x + __log2f(mass.x), peak.y + __log2f(mass.y)};

    float2 factor = exp2_of_difference(own.peak, peak);
    factor = {mass.x == 0 ? 0 : __fdividef(factor.x, mass.x),
              mass.y == 0 ? 0 : __fdividef(factor.y, mass.y)};
    Table* const tables[] = {reinterpret_cast<Table*>(ring_slot(page.first.index)),
                             reinterpret_cast<Table*>(ring_slot(page.second.index))};
#pragma unroll
    for (int tile = 0; tile < kv::kTiles; ++tile) {
      const float4 sum = own.output[tile];
      (*tables[tile / kTiles])[warp_id()][tile % kTiles][lane_id()] = {
          Format::pack(sum.x * factor.x, sum.y * factor.y),
          Format::pack(sum.z * factor.x, sum.w * factor.y)};
    }
    sync_consumers();
#pragma unroll
    for (int index = 0; index < kTables; ++index)
#pragma unroll
      for (int warp = 0; warp < kConsumerWarps; ++warp)
        terms[index][warp] = (*tables[index])[warp][warp_id() % kTiles][lane_id()];
  }

  // Stores the partial of each position. Their first heads lie `stride` apart from `first_head`.
  MK_DEVICE void store(const Step& step, Share share, int first_head, int stride,
                       float scale) const {
    const int own_head = lane_id() % 4 * 2;
    const auto store_heads = [&](float* at, int head_stride, float2 pair) {
      if (own_head < kGroup) __stcg(at + own_head * head_stride, pair.x);
      if (own_head + 1 < kGroup) __stcg(at + (own_head + 1) * head_stride, pair.y);
    };
    if (share.index == 0 && !share.is_idle() && lane_id() < 4)
      store_heads(step.lse + first_head + share.draft_index * stride, 1, lse);
    if (warp_id() >= kTiles) return;
#pragma unroll
    for (int index = 0; index < kTables; ++index) {
      float* tile = step.partials + first_head * kHeadSize + 16 * (warp_id() + index * kTiles);
      float4 sum{};
#pragma unroll
      for (int warp = 0; warp < kConsumerWarps; ++warp) {
        const float2 upper = Format::unpack(terms[index][warp].x),
                     lower = Format::unpack(terms[index][warp].y);
        sum = {sum.x + upper.x, sum.y + upper.y, sum.z + lower.x, sum.w + lower.y};
        if ((warp + 1) & (share.warps - 1) || warp >= share.positions * share.warps) continue;
        store_heads(tile + Format::dimension_of_lane(0), kHeadSize, {sum.x * scale, sum.y * scale});
        store_heads(tile + Format::dimension_of_lane(1), kHeadSize, {sum.z * scale, sum.w * scale});
        sum = {}, tile += stride * kHeadSize;
      }
    }
  }
};

}  // namespace mk::attention
