// The formats of a weight matrix: how a pair of its tiles lies in the ring, and how a warp turns
// them and the staged inputs into the operands of an mma.
#pragma once

#include "kernel/roles.cuh"

namespace mk::matmul {

constexpr int kBlock = 32;  // warps take turns along the depth in blocks of this many values
constexpr int kBlocksPerWarp = kMaxChunk / kBlock / kConsumerWarps;
constexpr int kBlockStride = kConsumerWarps * kBlock;
// Every warp has at least this many blocks in every chunk, so those blocks need no bounds check.
constexpr int kFewestBlocks = kMinChunk / kBlockStride;

// Where a box of `weights` starts, given a row and a line within it.
MK_DEVICE int3 box_at(const Matrix& weights, int value_bytes, int row, int line) {
  return {0, 0, weights.first_line + row * (weights.depth * value_bytes / kLineBytes) + line};
}

// A slot for each tile.
struct Bf16 {
  static constexpr int kValueBytes = 2;
  static constexpr bool kScaled = false;

  static MK_DEVICE void stream_pair(Producer& producer, const Matrix& weights, const int* rows,
                                    int line, bool lone) {
    for (int tile = 0; tile < (lone ? 1 : 2); ++tile)
      producer.fill_slot(producer.maps.weights[weights.map],
                         box_at(weights, kValueBytes, rows[tile], line),
                         kTileRows * weights.chunk * kValueBytes);
  }

  static MK_DEVICE int column_of_lane() { return lane_id() % 8; }

  static MK_DEVICE uint4 load_block(const bf16* block) {
    return ptx::load_matrices(block + lane_id() / 8 * 8);
  }

  Slot first, second;

  MK_DEVICE Bf16(Consumer& consumer, bool lone)
      : first(consumer.take_slot()), second(lone ? first : consumer.take_slot()) {}

  // Calls `use(block, half, operand)` for 16 values of depth at a time.
  template <class Use>
  MK_DEVICE void for_each_operand(int blocks, Use use) const {
    const char* tile = (lane_id() & 8 ? second : first).bytes();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int unit = 4 * warp_id() + 2 * half + lane_id() / 16;
      const char* own = tile + offset_in_box<kTileRows>(lane_id() % 8, unit);
      uint4 operands[kBlocksPerWarp];
#pragma unroll
      for (int i = 0; i < kBlocksPerWarp; ++i)
        operands[i] = ptx::load_matrices(own + i * kTileRows * kBlockStride * kValueBytes);
#pragma unroll
      for (int i = 0; i < kBlocksPerWarp; ++i) {
        if (i >= kFewestBlocks && i >= blocks) break;
        use(i, half, operands[i]);
      }
    }
  }

  MK_DEVICE void release(Consumer& consumer) const { consumer.release_slots(first, second); }
};

// Both tiles share a slot, which keeps the slots as full as in BF16. Their scales load with them.
struct Fp8 {
  static constexpr int kValueBytes = 1;
  static constexpr bool kScaled = true;

  static MK_DEVICE void stream_pair(Producer& producer, const Matrix& weights, const int* rows,
                                    int line, bool lone) {
    constexpr int kScaleBytes = kTileRows * sizeof(float);
    const int tiles = lone ? 1 : 2;
    producer.fill_slot(tiles * (kTileRows * weights.chunk + kScaleBytes), [&](int slot,
                                                                              Barrier& landed) {
      for (int tile = 0; tile < tiles; ++tile) {
        ptx::copy_box(ring_slot(slot) + tile * kSlotBytes / 2, producer.maps.weights[weights.map],
                      box_at(weights, kValueBytes, rows[tile], line), landed);
        ptx::copy_bulk(shared().slot_scales[slot][tile], weights.scales + rows[tile], kScaleBytes,
                       landed);
      }
    });
  }

  static MK_DEVICE int column_of_lane() { return lane_id() / 4; }

  // ldmatrix gives a lane four adjacent FP8 weights, so the lane loads the matching four inputs.
  // That is not the mma's usual order along the depth, but both operands agree on it.
  static MK_DEVICE uint4 load_block(const bf16* block) {
    const uint2* own = reinterpret_cast<const uint2*>(block) + lane_id() % 4;
    return {own[0].x, own[0].y, own[4].x, own[4].y};
  }

  Slot slot;
  int second_tile;

  MK_DEVICE Fp8(Consumer& consumer, bool lone) : slot(consumer.take_slot()), second_tile(!lone) {}

  template <class Use>
  MK_DEVICE void for_each_operand(int blocks, Use use) const {
    const char* own = slot.bytes() + (lane_id() & 8 ? second_tile * kSlotBytes / 2 : 0) +
                      offset_in_box<kTileRows>(lane_id() % 8, 2 * warp_id() + lane_id() / 16);
    constexpr int kAtOnce = kGroups > 2 ? 1 : kBlocksPerWarp;  // as registers allow
    uint4 packed[kBlocksPerWarp];
#pragma unroll
    for (int i = 0; i < kBlocksPerWarp; ++i) {
      if (i >= kFewestBlocks && i >= blocks) break;
#pragma unroll
      for (int next = i; i % kAtOnce == 0 && next < i + kAtOnce; ++next)
        packed[next] = ptx::load_matrices(own + next * kTileRows * kBlockStride * kValueBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 upper = ptx::widen_fp8(half ? packed[i].z : packed[i].x);
        const uint2 lower = ptx::widen_fp8(half ? packed[i].w : packed[i].y);
        use(i, half, uint4{upper.x, lower.x, upper.y, lower.y});
      }
    }
  }

  // The scales of the lane's row in the first and in the second tile.
  MK_DEVICE float2 scales() const {
    const auto& both = shared().slot_scales[slot.index];
    return {both[0][lane_id() / 4], both[second_tile][lane_id() / 4]};
  }

  MK_DEVICE void release(Consumer& consumer) const { consumer.release_slots(slot, slot); }
};

MK_DEVICE bool is_fp8(const Matrix& weights) { return kHasFp8 && weights.scales != nullptr; }

}  // namespace mk::matmul
