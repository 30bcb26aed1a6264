// The formats of a weight matrix: how a pair of its tiles lies in the ring, which part of a chunk a
// warp takes, and how it multiplies that by the staged inputs.
#pragma once

#include "kernel/chunks.cuh"

namespace mk::matmul {

constexpr int kBlock = 32;  // of the depth: a lane's inputs for one of these fill a uint4
constexpr int kBlockStride = kConsumerWarps * kBlock;

// Of one pair of tiles.
using PairSums = float4[kGroups];
constexpr int kTilePairs = kMaxTiles / 2;
using TileSums = PairSums[kTilePairs];

// Which pair of tiles a warp has got to.
struct Turn {
  int pair;
  bool lone;       // the job's last tile has no partner
  bool has_share;  // a warp without a share of the chunk has zeros for inputs
};

// Multiplies half a block. Groups without a column multiply zeros, which is quicker than branching.
template <int kBlocks>
MK_DEVICE void add_products(PairSums& sums, uint4 weights, const uint4 (&inputs)[kGroups][kBlocks],
                            int block, int half) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const uint4 both = inputs[group][block];
    ptx::mma(sums[group], weights, half ? uint2{both.z, both.w} : uint2{both.x, both.y});
  }
}

// A slot for each tile. The warps take turns along the depth, and each gets `kBlocks` blocks.
template <int kBlocks = 1>
struct Bf16 {
  static constexpr int kValueBytes = 2;
  using Inputs = uint4[kGroups][kBlocks];

  static MK_DEVICE void stream_pair(Producer& producer, const Chunks& chunks, int2 rows,
                                    bool lone) {
    const int bytes = kTileRows * chunks.weights.chunk * kValueBytes;
#pragma unroll 1
    for (int tile = 0; tile < 2 - lone; ++tile)
      producer.fill_slot(producer.maps.weights[chunks.weights.map],
                         chunks.box<kValueBytes>(0, tile ? rows.y : rows.x), bytes);
  }

  static MK_DEVICE bool has_share(const Chunks& chunks, int warp) {
    return warp * kBlock < chunks.weights.chunk;
  }

  static MK_DEVICE int column_of_lane() { return lane_id() % 8; }

  static MK_DEVICE uint4 load_block(const char* row, int warp, int block) {
    const int first = block * kBlockStride + warp * kBlock + lane_id() / 8 * 8;
    return ptx::load_matrices(row + first * kValueBytes);
  }

  MK_DEVICE Bf16(Consumer&, bool) {}

  MK_DEVICE void multiply_pair(Consumer& consumer, TileSums& sums, const Inputs& inputs,
                               Turn turn) {
    const Slot first = consumer.take_slot(), second = turn.lone ? first : consumer.take_slot();
    const char* tile = (lane_id() & 8 ? second : first).bytes();
    const int warp = turn.has_share ? consumer.warp : 0;  // past the chunk, a slot may hold NaNs
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int unit = 4 * warp + 2 * half + lane_id() / 16;
      const char* own = tile + offset_in_box<kTileRows>(lane_id() % 8, unit);
      uint4 weights[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i)
        weights[i] = ptx::load_matrices(own + i * kTileRows * kBlockStride * kValueBytes);
      if (half == 1) consumer.release_slots(first, second);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) add_products(sums[turn.pair], weights[i], inputs, i, half);
    }
  }
};

// Both tiles share a slot, which keeps the slots as full as in BF16. A warp takes one line of each
// row. That line has a single scale, whether the matrix has one for each row or for each square of
// 128 rows and 128 values, and the scales come with the slot.
struct Fp8 {
  static constexpr int kValueBytes = 1, kTileBytes = kSlotBytes / 2;
  static constexpr int kBlocks = kLineBytes / kBlock;
  // The widened weights lack this factor, and the scales make up for it. Sums then have a
  // resolution of 2^-29 stored units, and a scale must be below 256.
  static constexpr float kGain = 0x1p120f;
  using Inputs = uint4[kGroups][kBlocks];
  static_assert(kMaxChunk / kLineBytes == kConsumerWarps);

  static MK_DEVICE void stream_pair(Producer& producer, const Chunks& chunks, int2 rows,
                                    bool lone) {
    const CUtensorMap& map = producer.maps.weights[chunks.weights.map];
    const int tiles = 2 - lone, experts = 1 + chunks.has_second();
    const int3 boxes[2][2] = {
        {chunks.box<kValueBytes>(0, rows.x), chunks.box<kValueBytes>(0, rows.y)},
        {chunks.box<kValueBytes>(1, rows.x), chunks.box<kValueBytes>(1, rows.y)}};
    const float* scale = own_scale(chunks, rows, tiles);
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
          if (scale) ptx::copy_4_bytes(&shared().scales[slot][lane_id()], scale, landed);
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

  static MK_DEVICE int column_of_lane() { return lane_id() / 4; }

  // A lane takes two units of its line, in an order that avoids bank conflicts for both operands.
  // That is not the mma's usual order along the depth, but they agree on it.
  static MK_DEVICE int own_unit(int index) {
    return lane_id() % 4 * 2 + (index ^ lane_id() % 4 / 2);
  }

  static MK_DEVICE uint4 load_block(const char* row, int warp, int block) {
    return reinterpret_cast<const uint4*>(row)[2 * (8 * warp + own_unit(block / 2)) + block % 2];
  }

  const int scale_pair;
  Slot slot;
  uint4 units[2][2];
  float2 scales;

  MK_DEVICE Fp8(Consumer& consumer, bool is_second)
      : scale_pair(kBlockScales ? consumer.warp : is_second * kTileRows + lane_id() / 4) {}

  // A lone tile is paired with whatever the slot held before. Those rows' sums are never used.
  MK_DEVICE void read(Consumer& consumer) {
    slot = consumer.take_slot();
    const char* line = slot.bytes() + consumer.warp * kTileRows * kLineBytes;
#pragma unroll
    for (int index = 0; index < 2; ++index)
#pragma unroll
      for (int tile = 0; tile < 2; ++tile)
        units[index][tile] = *reinterpret_cast<const uint4*>(
            line + tile * kTileBytes + offset_in_box<kTileRows>(lane_id() / 4, own_unit(index)));
    scales = reinterpret_cast<const float2*>(shared().scales[slot.index])[scale_pair];
  }

  MK_DEVICE uint4 widen(int word) const {
    const auto of_tile = [&](int tile) {
      const uint4 unit = units[word / 4][tile];
      const unsigned words[] = {unit.x, unit.y, unit.z, unit.w};
      return ptx::shift_fp8_to_bf16(words[word % 4]);
    };
    const uint2 upper = of_tile(0), lower = of_tile(1);
    return {upper.x, lower.x, upper.y, lower.y};
  }

  MK_DEVICE void multiply_pair(Consumer& consumer, TileSums& sums, const Inputs& inputs,
                               Turn turn) {
    read(consumer);
    uint4 weights[2 * kBlocks];
#pragma unroll
    for (int word = 0; word < 2 * kBlocks; ++word) weights[word] = widen(word);
    const float upper = scales.x * kGain, lower = scales.y * kGain;
    consumer.release_slots(slot, slot);
    // Two chains of products hide each other's latency.
    constexpr int kChains = kGroups == 1 ? 2 : 1;
    PairSums lines[kChains] = {};
#pragma unroll
    for (int word = 0; word < 2 * kBlocks; ++word)
      add_products(lines[word % kChains], weights[word], inputs, word / 2, word % 2);
    if (!turn.has_share) return;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float4 term = lines[0][group];
      if (const float4 other = lines[kChains - 1][group]; kChains > 1)
        term = {term.x + other.x, term.y + other.y, term.z + other.z, term.w + other.w};
      float4& sum = sums[turn.pair][group];
      sum = {fmaf(term.x, upper, sum.x), fmaf(term.y, upper, sum.y), fmaf(term.z, lower, sum.z),
             fmaf(term.w, lower, sum.w)};
    }
  }
};

}  // namespace mk::matmul
