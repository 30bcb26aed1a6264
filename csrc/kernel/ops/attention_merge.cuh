// Ends a split of attention: merges the warps' shares of each position, and stores its partial.
//
// The outputs pass through the slots of the last page, and so reach global memory in whole lines.
#pragma once

#include "kernel/ops/attention_splits.cuh"
#include "kernel/ops/softmax.cuh"

namespace mk::attention {

constexpr int kHeadPairs = 4;

// A slot holds up to 128 dimensions, so heads of 256 have a second table in the page's other slot.
struct MergeTables {
  static constexpr int kDimensions = std::min(kHeadSize, 128), kCount = kHeadSize / kDimensions;
  using Table = unsigned[kConsumerWarps][kHeadPairs][kDimensions];
  static_assert(sizeof(Table) <= kSlotBytes && kCount <= 2 - kv::kSharesSlot);

  kv::Page page;

  // Two heads' outputs. The swizzle spreads the pairs of heads over the banks.
  MK_DEVICE unsigned& at(int warp, int pair, int table, int dimension) const {
    Table& own = *reinterpret_cast<Table*>(ring_slot((table ? page.second : page.first).index));
    return own[warp][pair][dimension ^ 8 * pair];
  }
};

// Puts the warp's term of its position's output into the tables, and returns the position's
// log-sum-exp. The warps may still be reading the page when they enter.
MK_DEVICE float2 offer_term(const Softmax& own, Share share, MergeTables tables) {
  const float2 own_mass = sum_across_tokens(own.mass);
  if (lane_id() < kHeadPairs)
    shared().peaks_and_masses[warp_id()][lane_id()] = {own.peak.x, own.peak.y, own_mass.x,
                                                       own_mass.y};
  sync_consumers();
  const int pair = lane_id() % kHeadPairs;
  float4 other{-INFINITY, -INFINITY, 0, 0};
  if (lane_id() / kHeadPairs < share.warps)
    other = shared().peaks_and_masses[warp_id() - share.index + lane_id() / kHeadPairs][pair];
  const float2 peak = max_across_tokens({other.x, other.y});
  const float2 fade = exp2_of_difference({other.x, other.y}, peak);
  const float2 mass = sum_across_tokens({other.z * fade.x, other.w * fade.y});

  float2 factor = exp2_of_difference(own.peak, peak);
  factor = {mass.x == 0 ? 0 : __fdividef(factor.x, mass.x),
            mass.y == 0 ? 0 : __fdividef(factor.y, mass.y)};
#pragma unroll
  for (int tile = 0; tile < kv::kTiles; ++tile) {
    const float4 sum = own.output[tile];
    const int table = 16 * tile / tables.kDimensions, first = 16 * tile % tables.kDimensions;
    tables.at(warp_id(), pair, table, first + Format::dimension_of_lane(0)) =
        Format::pack(sum.x * factor.x, sum.y * factor.y);
    tables.at(warp_id(), pair, table, first + Format::dimension_of_lane(1)) =
        Format::pack(sum.z * factor.x, sum.w * factor.y);
  }
  sync_consumers();
  return {peak.x + __log2f(mass.x), peak.y + __log2f(mass.y)};
}

// Adds up one position's terms for a pair of heads. A lane has four dimensions.
MK_DEVICE void store_sum(MergeTables tables, Share share, int draft_index, int pair, int table,
                         float scale, float* first_head) {
  const int dimension = 4 * lane_id();
  if (dimension >= tables.kDimensions || 2 * pair >= kGroup) return;
  float2 sums[4] = {};
#pragma unroll 2
  for (int i = 0; i < share.warps; ++i) {
    const int warp = draft_index * share.warps + i;
    const uint4 four = reinterpret_cast<const uint4&>(tables.at(warp, pair, table, dimension));
    const unsigned terms[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 term = Format::unpack(terms[j]);
      sums[j] = {fmaf(term.x, scale, sums[j].x), fmaf(term.y, scale, sums[j].y)};
    }
  }
  float4* to = reinterpret_cast<float4*>(first_head + 2 * pair * kHeadSize +
                                         table * tables.kDimensions + dimension);
  __stcg(to, {sums[0].x, sums[1].x, sums[2].x, sums[3].x});
  if (2 * pair + 1 < kGroup)
    __stcg(to + kHeadSize / 4, {sums[0].y, sums[1].y, sums[2].y, sums[3].y});
}

MK_DEVICE void merge(const Consumer& consumer, const Softmax& own, Share share, kv::Page last) {
  const Step& step = consumer.step;
  const Job& job = consumer.job();
  const auto first_head = [&](int draft_index) {
    return (job.pages.partial + draft_index * kPartialsPerPosition) * kQueryHeads +
           job.pages.kv_head * kGroup;
  };
  const MergeTables tables{last};
  const float2 lse = offer_term(own, share, tables);
  if (share.index == 0 && !share.is_idle()) {
    float* to = step.lse + first_head(share.draft_index) + 2 * lane_id();
    if (2 * lane_id() < kGroup) __stcg(to, lse.x);
    if (2 * lane_id() + 1 < kGroup) __stcg(to + 1, lse.y);
  }
  constexpr unsigned kItems = kHeadPairs * MergeTables::kCount;  // of a position
#pragma unroll 1
  for (unsigned item = consumer.warp; item < share.positions * kItems; item += kConsumerWarps)
    store_sum(tables, share, item / kItems, item % kHeadPairs, item % kItems / kHeadPairs,
              kFp8Kv ? job.kv.value_scale : 1.f,
              step.partials + first_head(item / kItems) * kHeadSize);
}

}  // namespace mk::attention
