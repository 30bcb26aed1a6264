// The formats of the KV cache: how a page lies in the ring, and how a warp turns 16 tokens of it
// into the wide operand of an mma. The narrow operand is one position's query heads.
#pragma once

#include <type_traits>

#include "kernel/roles.cuh"

namespace mk::kv {

constexpr int kHeadUnits = kKvHeadBytes / 16;
constexpr int kTiles = kHeadSize / 16;                  // of a head's dimensions
constexpr int kPlaneBytes = kBoxTokens * kKvHeadBytes;  // of keys, or of values
constexpr bool kSharesSlot = 2 * kPlaneBytes <= kSlotBytes;

// One token's key or value in shared memory, in units of 16 bytes.
struct Row {
  unsigned start;  // from the start of shared memory
  unsigned line_stride, swizzle;

  static MK_DEVICE Row plain(const char* start) {
    return {unsigned(start - ptx::shared_memory()), kLineBytes, 0};
  }

  static MK_DEVICE Row in_box(const char* box, unsigned token) {
    const unsigned line = token / kTokensPerLine, first_unit = token % kTokensPerLine * kHeadUnits;
    return {plain(box).start + line * kLineBytes, kBoxTokens * kLineBytes,
            (first_unit ^ line % 8) * 16};
  }

  // Unit 2 * pair + second. `pair` is a constant, so the lane's part is computed only once.
  MK_DEVICE const char* unit(int pair, unsigned second) const {
    return ptx::shared_memory() +
           (start + pair / 4 * line_stride + (pair % 4 * 32 ^ (second * 16 ^ swizzle)));
  }
};

// One KV head's page in the ring, or `kBoxTokens` of it.
struct Page {
  Slot first, second;

  static MK_DEVICE void stream(Producer& producer, int pool, int key_row, int value_row) {
    const CUtensorMap& map = producer.maps.pools[pool];
    const int3 keys{0, key_row / kTokensPerLine, 0}, values{0, value_row / kTokensPerLine, 0};
    if constexpr (kSharesSlot) {
      producer.fill_slot(2 * kPlaneBytes, [&](int slot, Barrier& landed) {
        ptx::copy_box(ring_slot(slot), map, keys, landed);
        ptx::copy_box(ring_slot(slot) + kPlaneBytes, map, values, landed);
      });
    } else {
#pragma unroll 1
      for (int plane = 0; plane < 2; ++plane)
        producer.fill_slot(map, plane ? values : keys, kPlaneBytes);
    }
  }

  MK_DEVICE explicit Page(Consumer& consumer)
      : first(consumer.take_slot()), second(kSharesSlot ? first : consumer.take_slot()) {}

  MK_DEVICE const char* plane(bool values) const {
    return values ? second.bytes() + kSharesSlot * kPlaneBytes : first.bytes();
  }

  MK_DEVICE void release(Consumer& consumer) const { consumer.release_slots(first, second); }
};

using Queries = uint2[kTiles];

struct Bf16 {
  static MK_DEVICE unsigned pack(float low, float high) { return ptx::pack_bf16(low, high); }
  static MK_DEVICE float2 unpack(unsigned pair) { return unpack_bf16(pair); }
  static MK_DEVICE void mma(float4& c, uint4 a, uint2 b) { ptx::mma(c, a, b); }

  static MK_DEVICE void round_in_place(char*, float) {}

  // `head(i)` is where query head i is staged.
  template <class Head>
  static MK_DEVICE void load_queries(Queries& queries, Head head) {
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      const uint4 both = ptx::load_matrices(head(lane_id() % 8) + (2 * tile + lane_id() / 8) * 16);
      queries[tile] = {both.x, both.y}, queries[tile + 1] = {both.z, both.w};
    }
  }

  // These call `use(tile, operand)` for each tile, given what ldmatrix made of a pair of units.
  template <class Use>
  static MK_DEVICE void use_keys(int pair, uint4 units, Use use) {
    use(pair, units);
  }

  template <class Use>
  static MK_DEVICE void use_values(int pair, uint4 units, Use use) {
    use(pair, units);
  }

  // Which of a tile's dimensions the lane gets in the upper or lower half of the values' product.
  static MK_DEVICE int dimension_of_lane(int half) { return lane_id() / 4 + 8 * half; }
};

// E4M3, multiplied in FP16, to which one instruction widens two values. BF16 would take four.
struct Fp8 {
  static MK_DEVICE unsigned pack(float low, float high) { return ptx::pack_fp16(low, high); }
  static MK_DEVICE float2 unpack(unsigned pair) { return ptx::unpack_fp16(pair); }
  static MK_DEVICE void mma(float4& c, uint4 a, uint2 b) { ptx::mma_fp16(c, a, b); }

  // Called by a whole warp. Turns a staged BF16 key or value into what the cache stores.
  static MK_DEVICE void round_in_place(char* head, float scale) {
    float2 pairs[kHeadSize / 64];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHeadSize / 64; ++i)
      pairs[i] = unpack_bf16(reinterpret_cast<unsigned*>(head)[32 * i + lane_id()]);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHeadSize / 64; ++i)
      reinterpret_cast<uint16_t*>(head)[32 * i + lane_id()] =
          ptx::pack_fp8(pairs[i].x / scale, pairs[i].y / scale);
  }

  // ldmatrix gives a lane four adjacent values of a key, so it loads the matching four of a query.
  template <class Head>
  static MK_DEVICE void load_queries(Queries& queries, Head head) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint2 four = reinterpret_cast<uint2*>(head(lane_id() / 4))[4 * tile + lane_id() % 4];
      const float2 low = unpack_bf16(four.x), high = unpack_bf16(four.y);
      queries[tile] = {pack(low.x, low.y), pack(high.x, high.y)};
    }
  }

  template <class Use>
  static MK_DEVICE void use_keys(int pair, uint4 units, Use use) {
#pragma unroll
    for (int unit = 0; unit < 2; ++unit) {
      const uint2 early = ptx::widen_fp8_to_fp16(unit ? units.z : units.x);
      const uint2 late = ptx::widen_fp8_to_fp16(unit ? units.w : units.y);
      use(2 * pair + unit, uint4{early.x, late.x, early.y, late.y});
    }
  }

  // ldmatrix transposes pairs of bytes, so a lane gets two dimensions of two tokens, interleaved.
  template <class Use>
  static MK_DEVICE void use_values(int pair, uint4 units, Use use) {
    const auto by_dimension = [](unsigned four) {
      return ptx::widen_fp8_to_fp16(__byte_perm(four, 0, 0x3120));
    };
#pragma unroll
    for (int unit = 0; unit < 2; ++unit) {
      const uint2 early = by_dimension(unit ? units.y : units.x);
      const uint2 late = by_dimension(unit ? units.w : units.z);
      use(2 * pair + unit, uint4{early.x, early.y, late.x, late.y});
    }
  }

  static MK_DEVICE int dimension_of_lane(int half) { return lane_id() / 4 * 2 + half; }
};

using Format = std::conditional_t<kFp8Kv, Fp8, Bf16>;

}  // namespace mk::kv
