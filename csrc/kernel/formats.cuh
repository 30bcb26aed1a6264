// The formats of a weight matrix: how a pair of its tiles lies in the ring, and how a warp turns
// them and the staged inputs into the operands of an mma.
#pragma once

#include <type_traits>

#include "kernel/roles.cuh"

namespace mk::matmul {

constexpr int kBlock = 32;  // warps take turns along the depth in blocks of this many values
constexpr int kBlockStride = kConsumerWarps * kBlock;

enum class Scales { kNone, kOfRows, kOfBlocks };

// A slot for each tile.
struct Bf16 {
  static constexpr int kValueBytes = 2;
  static constexpr Scales kScales = Scales::kNone;

  static MK_DEVICE void stream_pair(Producer& producer, const CUtensorMap& map, int2 lines,
                                    int tile_bytes, bool lone) {
    producer.fill_slot(map, {0, 0, lines.x}, tile_bytes);
    if (!lone) producer.fill_slot(map, {0, 0, lines.y}, tile_bytes);
  }

  static MK_DEVICE int column_of_lane() { return lane_id() % 8; }

  static MK_DEVICE uint4 load_block(const bf16* block) {
    return ptx::load_matrices(block + lane_id() / 8 * 8);
  }

  Slot first, second;

  MK_DEVICE Bf16(Consumer& consumer, bool lone)
      : first(consumer.take_slot()), second(lone ? first : consumer.take_slot()) {}

  // Calls `use(block, half, operand)` for 16 values of depth at a time, and `loaded()` as soon as
  // the last read of the ring has been started.
  template <int kBlocks, class Loaded, class Use>
  MK_DEVICE void for_each_operand(int warp, Loaded loaded, Use use) const {
    const char* tile = (lane_id() & 8 ? second : first).bytes();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int unit = 4 * warp + 2 * half + lane_id() / 16;
      const char* own = tile + offset_in_box<kTileRows>(lane_id() % 8, unit);
      uint4 operands[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i)
        operands[i] = ptx::load_matrices(own + i * kTileRows * kBlockStride * kValueBytes);
      if (half == 1) loaded();
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) use(i, half, operands[i]);
    }
  }

  MK_DEVICE void release(Consumer& consumer) const { consumer.release_slots(first, second); }
};

// Both tiles share a slot, which keeps the slots as full as in BF16.
struct Fp8 {
  static constexpr int kValueBytes = 1;
  static constexpr Scales kScales = Scales::kOfRows;
  // The operands lack this factor, and the rows' scales make up for it. Sums then have a
  // resolution of 2^-29 stored units, and a scale must be below 256.
  static constexpr float kGain = 0x1p120f;

  template <class Beside = Producer::Nothing>
  static MK_DEVICE void stream_pair(Producer& producer, const CUtensorMap& map, int2 lines,
                                    int tile_bytes, bool lone, Beside beside = {}) {
    const auto copy = [&](int slot, Barrier& landed) {
      ptx::copy_box(ring_slot(slot), map, {0, 0, lines.x}, landed);
      if (!lone) ptx::copy_box(ring_slot(slot) + kSlotBytes / 2, map, {0, 0, lines.y}, landed);
    };
    producer.fill_slot(lone ? tile_bytes : 2 * tile_bytes, copy, beside);
  }

  static MK_DEVICE int column_of_lane() { return lane_id() / 4; }

  // ldmatrix gives a lane four adjacent FP8 weights, so the lane loads the matching four inputs.
  // That is not the mma's usual order along the depth, but both operands agree on it.
  static MK_DEVICE uint4 load_block(const bf16* block) {
    const uint2* own = reinterpret_cast<const uint2*>(block) + lane_id() % 4;
    return {own[0].x, own[0].y, own[4].x, own[4].y};
  }

  Slot slot;

  MK_DEVICE Fp8(Consumer& consumer, bool) : slot(consumer.take_slot()) {}

  // A lone tile is paired with whatever the slot held before. Those rows' sums are never used.
  template <int kBlocks, class Loaded, class Use>
  MK_DEVICE void for_each_operand(int warp, Loaded loaded, Use use) const {
    const char* own = slot.bytes() + (lane_id() & 8 ? kSlotBytes / 2 : 0) +
                      offset_in_box<kTileRows>(lane_id() % 8, 2 * warp + lane_id() / 16);
    uint4 packed[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      packed[i] = ptx::load_matrices(own + i * kTileRows * kBlockStride * kValueBytes);
    loaded();
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 upper = ptx::shift_fp8_to_bf16(half ? packed[i].z : packed[i].x);
        const uint2 lower = ptx::shift_fp8_to_bf16(half ? packed[i].w : packed[i].y);
        use(i, half, uint4{upper.x, lower.x, upper.y, lower.y});
      }
  }

  MK_DEVICE void release(Consumer& consumer) const { consumer.release_slots(slot, slot); }
};

// A scale for each square of 128 rows and 128 values, which is one for each line of a tile. A long
// row has too many for a job to hold, so they come with the slot. They multiply the weights, in
// BF16, since 32 columns leave no registers for the sums of a single line.
struct Fp8Blocks : Fp8 {
  static constexpr Scales kScales = Scales::kOfBlocks;
  static constexpr unsigned kSide = kLineBytes;

  // A lane copies one scale. The tiles start at `rows`, and the slot at line `first` of each row.
  static MK_DEVICE auto scale_copier(const Matrix& weights, int2 rows, int first, bool lone) {
    const int tile = lane_id() / kChunkLines, line = lane_id() % kChunkLines;
    const unsigned block_row = unsigned(tile ? rows.y : rows.x) / kSide;
    const float* from = weights.scales + block_row * (weights.depth / kSide) + first + line;
    const bool present = tile < 2 - lone && line * kSide < weights.chunk;
    return [=](int slot, Barrier& landed) {
      float2& both = shared().block_scales[slot][line];
      if (present) ptx::copy_4_bytes(tile ? &both.y : &both.x, from, landed);
      __syncwarp();
    };
  }

  using Fp8::Fp8;

  template <int kBlocks, class Loaded, class Use>
  MK_DEVICE void for_each_operand(int warp, Loaded loaded, Use use) const {
    // Lane i keeps both tiles' scales for the warp's block i.
    const unsigned line = (lane_id() % kBlocks * kBlockStride + warp * kBlock) / kSide;
    const float2 both = shared().block_scales[slot.index][line];
    const unsigned own = ptx::pack_bf16(both.x * kGain, both.y * kGain);
    unsigned upper, lower;
    Fp8::for_each_operand<kBlocks>(warp, loaded, [&](int block, int half, uint4 operand) {
      if (half == 0) {
        const unsigned scales = from_lane(own, block);
        upper = __byte_perm(scales, 0, 0x1010), lower = __byte_perm(scales, 0, 0x3232);
      }
      use(block, half,
          uint4{ptx::multiply_bf16(operand.x, upper), ptx::multiply_bf16(operand.y, lower),
                ptx::multiply_bf16(operand.z, upper), ptx::multiply_bf16(operand.w, lower)});
    });
  }
};

// A model's FP8 matrices all have the same kind of scales.
using Quantised = std::conditional_t<kBlockScales, Fp8Blocks, Fp8>;

}  // namespace mk::matmul
