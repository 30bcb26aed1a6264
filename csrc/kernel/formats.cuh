// The formats of a weight matrix: how a pair of its tiles lies in the ring, and how a warp
// multiplies its share of them by the staged inputs.
#pragma once

#include "kernel/inputs.cuh"

namespace mk::matmul {

// Of one pair of tiles.
using PairSums = float4[kGroups];
constexpr int kTilePairs = kMaxTiles / 2;
using TileSums = PairSums[kTilePairs];

// Which pair of tiles a warp has got to.
struct Turn {
  bool lone;       // the job's last tile has no partner
  bool last;       // of the job, whose sums then pass through the last slot
  bool has_share;  // of the chunk, which may be too short for all lanes
};

// Multiplies four of a lane's values in each tile: half of one of its blocks. Groups without a
// column multiply zeros, which is quicker than branching.
MK_DEVICE void add_products(PairSums& sums, uint2 upper, uint2 lower, const Inputs& inputs,
                            int quad) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const uint4 both = inputs[group][quad / 2];
    ptx::mma(sums[group], {upper.x, lower.x, upper.y, lower.y},
             quad % 2 ? uint2{both.z, both.w} : uint2{both.x, both.y});
  }
}

// A slot for each tile.
struct Bf16 {
  static constexpr int kValueBytes = 2;
  static constexpr bool kSkipsEmptyShares = false;  // so their inputs must be zeros

  static MK_DEVICE void stream_pair(Producer& producer, const Chunks& chunks, int2 rows,
                                    bool lone) {
    const int bytes = kTileRows * chunks.weights.chunk * kValueBytes;
#pragma unroll 1
    for (int tile = 0; tile < 2 - lone; ++tile)
      producer.fill_slot(producer.maps.weights[chunks.weights.map],
                         chunks.box<kValueBytes>(0, tile ? rows.y : rows.x), bytes);
  }

  static MK_DEVICE bool has_share(const Chunks& chunks, int warp) {
    return own_block(warp, 0) * kBlockValues < chunks.weights.chunk;
  }

  static MK_DEVICE void multiply_pair(Consumer& consumer, const Chunks&, PairSums& sums,
                                      const Inputs& inputs, Turn turn) {
    const Slot first = consumer.take_slot(), second = turn.lone ? first : consumer.take_slot();
    uint4 upper[kBlocks], lower[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      // Past the chunk, a slot may hold NaNs.
      const int offset =
          offset_in_box<kTileRows>(lane_id() / 4, turn.has_share ? own_block(consumer.warp, i) : 0);
      upper[i] = *reinterpret_cast<const uint4*>(first.bytes() + offset);
      lower[i] = *reinterpret_cast<const uint4*>(second.bytes() + offset);
    }
    consumer.finish_reads();
    if (!turn.lone) consumer.release_slot(first);
    if (!turn.last) consumer.release_slot(second);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      add_products(sums, {upper[i].x, upper[i].y}, {lower[i].x, lower[i].y}, inputs, 2 * i);
      add_products(sums, {upper[i].z, upper[i].w}, {lower[i].z, lower[i].w}, inputs, 2 * i + 1);
    }
  }
};

// Both tiles share a slot, which keeps the slots as full as in BF16. A warp takes one line of each
// row. That line has a single scale, whether the matrix has one for each row or for each square of
// 128 rows and 128 values, and the scales come with the slot.
struct Fp8 {
  static constexpr int kValueBytes = 1, kTileBytes = kSlotBytes / 2;
  static constexpr bool kSkipsEmptyShares = true;
  // The widened weights lack this factor, and the scales make up for it. Sums then have a
  // resolution of 2^-29 stored units, and a scale must be below 256.
  static constexpr float kGain = 0x1p120f;
  static_assert(kWarpValues == kLineBytes);

  static MK_DEVICE void stream_pair(Producer& producer, const Chunks& chunks, int2 rows,
                                    bool lone) {
    const CUtensorMap& map = producer.maps.weights[chunks.weights.map];
    const int tiles = 2 - lone, experts = 1 + chunks.has_second();
    const int3 boxes[2][2] = {
        {chunks.box<kValueBytes>(0, rows.x), chunks.box<kValueBytes>(0, rows.y)},
        {chunks.box<kValueBytes>(1, rows.x), chunks.box<kValueBytes>(1, rows.y)}};
    producer.fill_slot(
        tiles * experts * kTileRows * chunks.weights.chunk,
        [&](int slot, Barrier& landed) {
#pragma unroll
          for (int expert = 0; expert < 2; ++expert)
#pragma unroll
            for (int tile = 0; tile < 2; ++tile)
              if (expert < experts && tile < tiles)
                ptx::copy_box(ring_slot(slot) + tile * kTileBytes + expert * kTileBytes / 2, map,
                              boxes[expert][tile], landed);
        },
        [&](int slot, Barrier& landed) {
          if (const float* scale = own_scale(chunks, rows, tiles))
            ptx::copy_4_bytes(&shared().scales[slot][lane_id()], scale, landed);
          __syncwarp();
        });
  }

  // The scale that this lane copies, if any. Odd lanes have the second tile's. A pair of lanes
  // stands for a line, or else for a row of the first expert, and then of the second.
  static MK_DEVICE const float* own_scale(const Chunks& chunks, int2 rows, int tiles) {
    const Matrix& weights = chunks.weights;
    const unsigned tile = lane_id() % 2, pair = lane_id() / 2, first_row = tile ? rows.y : rows.x;
    const bool second = kBlockScales ? chunks.is_second(pair) : pair >= kTileRows;
    const unsigned row = chunks.row(second, first_row), side = kLineBytes;
    const unsigned index = kBlockScales
                               ? row / side * (weights.depth / side) + chunks.first_value / side +
                                     chunks.line_of_expert(pair)
                               : row + pair % kTileRows;
    const bool present = kBlockScales ? chunks.has_line(pair) : second <= chunks.has_second();
    return present && tile < tiles ? weights.scales + index : nullptr;
  }

  static MK_DEVICE bool has_share(const Chunks& chunks, int warp) { return chunks.has_line(warp); }

  // A lone tile is paired with whatever the slot held before. Those rows' sums are never used.
  static MK_DEVICE void multiply_pair(Consumer& consumer, const Chunks& chunks, PairSums& sums,
                                      const Inputs& inputs, Turn turn) {
    const int warp = consumer.warp;
    const Slot slot = consumer.take_slot();
    uint2 weights[2][2 * kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; i += 2)
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        const int offset = offset_in_box<kTileRows>(lane_id() / 4, own_block(warp, i) / 2);
        const uint4 unit =
            *reinterpret_cast<const uint4*>(slot.bytes() + tile * kTileBytes + offset);
        const unsigned quads[] = {unit.x, unit.y, unit.z, unit.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) weights[tile][2 * i + j] = ptx::shift_fp8_to_bf16(quads[j]);
      }
    const int own_scales = kBlockScales ? warp : chunks.is_second(warp) * kTileRows + lane_id() / 4;
    const float2 scales = reinterpret_cast<const float2*>(shared().scales[slot.index])[own_scales];
    const float upper = scales.x * kGain, lower = scales.y * kGain;
    consumer.finish_reads();
    if (!turn.last) consumer.release_slot(slot);
    // Two chains of products hide each other's latency.
    constexpr int kChains = kGroups == 1 ? 2 : 1;
    PairSums lines[kChains] = {};
#pragma unroll
    for (int quad = 0; quad < 2 * kBlocks; ++quad)
      add_products(lines[quad % kChains], weights[0][quad], weights[1][quad], inputs, quad);
    if (!turn.has_share) return;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float4 term = lines[0][group];
      if (const float4 other = lines[kChains - 1][group]; kChains > 1)
        term = {term.x + other.x, term.y + other.y, term.z + other.z, term.w + other.w};
      float4& sum = sums[group];
      sum = {fmaf(term.x, upper, sum.x), fmaf(term.y, upper, sum.y), fmaf(term.z, lower, sum.z),
             fmaf(term.w, lower, sum.w)};
    }
  }
};

}  // namespace mk::matmul
