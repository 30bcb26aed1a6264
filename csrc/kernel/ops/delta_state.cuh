// One head's recurrent state: in registers, in its slot, and in the journal of its last step.
//
// A step may be repeated, or kept only in part, so it leaves the slot as it is and notes in the
// journal what each position would do to it. The next step first commits the positions before its
// own. Each head has a journal to itself, so no two SMs ever touch the same memory.
#pragma once

#include "kernel/roles.cuh"

namespace mk::delta_net {

constexpr int kSize = 128;  // of a head's query, key and value
constexpr int kTail = 3;    // the earlier tokens that the convolution sees
constexpr int kHeadsPerKey = kValueHeads / kKeyHeads;
constexpr int kChannels = (2 * kKeyHeads + kValueHeads) * kSize;
constexpr int kMatrixValues = kValueHeads * kSize * kSize;
constexpr int kStateValues = kMatrixValues + kTail * kChannels;

// A head's channels. The first consumer threads each convolve one pair of them.
enum Part { kQuery, kKey, kValue, kParts };
constexpr int kPartPairs = kSize / 2, kChannelPairs = kParts * kPartPairs;

MK_DEVICE int first_channel(int head, int part) {
  return (part * kKeyHeads + (part == kValue ? head : head / kHeadsPerKey)) * kSize;
}
MK_DEVICE bool has_channels() { return threadIdx.x < kChannelPairs; }
MK_DEVICE int own_part() { return threadIdx.x / kPartPairs; }
MK_DEVICE int own_channel(int head) {
  return first_channel(head, own_part()) + 2 * (threadIdx.x % kPartPairs);
}

// mk_runtime/megakernel/journals.py has the same layout. An `unsigned` is a pair of BF16 values.
struct Journal {
  int start, count;  // the slot's position, and how many positions follow it here
  alignas(16) float decays[8];
  float deltas[kJournalPositions][kSize];  // divided by the key's length
  unsigned keys[kJournalPositions][kPartPairs];
  unsigned inputs[kTail + kJournalPositions][kChannelPairs];  // of the convolution
};
static_assert(sizeof(Journal) == kJournalBytes && sizeof(Journal) <= kSlotBytes);

// A warp has 16 rows of the matrix, as the wide operand of an mma. A lane has two of them, 8 apart,
// and four adjacent values of every 16.
constexpr int kQuads = kSize / 16, kWarpRows = kSize / kConsumerWarps;
constexpr int kSlotRows = kSlotBytes / (kSize * sizeof(float)), kMatrixSlots = kSize / kSlotRows;
static_assert(kWarpRows == 16);
static_assert(!kHasDeltaNet || kSlots > kMatrixSlots, "the journal's slot is held meanwhile");

MK_DEVICE int own_row(int half) { return warp_id() * kWarpRows + 8 * half + lane_id() / 4; }

// The lane's four BF16 values of a key or a query.
MK_DEVICE uint2 own_quad(const unsigned* pairs, int quad) {
  return reinterpret_cast<const uint2*>(pairs)[4 * quad + lane_id() % 4];
}

// A lane's part of the matrix.
struct Rows {
  float4 quads[2][kQuads] = {};

  static MK_DEVICE int index(int row, int quad) {
    return row * (kSize / 4) + 4 * quad + lane_id() % 4;
  }

  template <class Visit>
  static MK_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad)
#pragma unroll
      for (int half = 0; half < 2; ++half) visit(half, quad);
  }

  MK_DEVICE void load(Slot slot) {
    const float4* from = reinterpret_cast<const float4*>(slot.bytes());
    for_each([&](int half, int quad) {
      quads[half][quad] = from[index(own_row(half) % kSlotRows, quad)];
    });
  }

  MK_DEVICE void store(float* slot, int head) const {
    float4* to = reinterpret_cast<float4*>(slot + head * kSize * kSize);
    for_each(
        [&](int half, int quad) { __stcg(to + index(own_row(half), quad), quads[half][quad]); });
  }

  MK_DEVICE void update(const Journal& journal, int position) {
    const float decay = journal.decays[position];
    for_each([&](int half, int quad) {
      const float delta = journal.deltas[position][own_row(half)];
      const uint2 key = own_quad(journal.keys[position], quad);
      const float2 low = unpack_bf16(key.x), high = unpack_bf16(key.y);
      float4& own = quads[half][quad];
      own = {fmaf(delta, low.x, decay * own.x), fmaf(delta, low.y, decay * own.y),
             fmaf(delta, high.x, decay * own.z), fmaf(delta, high.y, decay * own.w)};
    });
  }
};

// Brings a head's slot to the job's first position, and leaves a copy at any page edge on the way.
struct Commit {
  const StateHead& head;
  const Journal& journal;
  int kept;        // of the journal's positions
  int until_edge;  // how many of those lead up to the edge, or 0
  bool is_possible;

  MK_DEVICE Commit(const StateHead& head, const Journal& journal) : head(head), journal(journal) {
    kept = shared().position[head.column] - journal.start;
    is_possible = kept >= 0 && kept <= journal.count;
    if (!is_possible) kept = 0;
    until_edge = kPageTokens - journal.start % kPageTokens;
    if (until_edge > kept || !head.edge_slot) until_edge = 0;
  }

  MK_DEVICE void advance(Rows& rows) const {
#pragma unroll 1
    for (int done = 0; done < kept;) {
      rows.update(journal, done++);
      if (done == until_edge) rows.store(head.edge_slot, head.index);
    }
    if (kept > 0) rows.store(head.slot, head.index);
  }

  // Of the heads that share a query and a key, the first stores their tails.
  MK_DEVICE void store_tail(float* slot, int positions) const {
    if (positions == 0 || (own_part() != kValue && head.index % kHeadsPerKey != 0)) return;
    float2* own = reinterpret_cast<float2*>(slot + kMatrixValues + own_channel(head.index));
#pragma unroll
    for (int i = 0; i < kTail; ++i)
      __stcg(own + i * kChannels / 2, unpack_bf16(journal.inputs[positions + i][threadIdx.x]));
  }
};

// A thread's part of the state at the job's first position.
struct State {
  // The tensor cores read the matrix as the sum of two in BF16, which keeps 16 bits of each value.
  uint4 rounded[kQuads], remainder[kQuads];
  unsigned tail[kTail] = {};  // of its pair of channels, oldest first

  static MK_DEVICE void stream(Producer& producer, const StateHead& head) {
    const auto fill = [&](const void* from, int bytes) {
      producer.fill_slot(bytes, [&](int slot, Barrier& landed) {
        ptx::copy_bulk(ring_slot(slot), from, bytes, landed);
      });
    };
    fill(head.journal, sizeof(Journal));
#pragma unroll 1
    for (int row = 0; row < kSize; row += kSlotRows)
      fill(head.slot + (head.index * kSize + row) * kSize, kSlotBytes);
  }

  // Nothing here depends on this step, so it is done while the projection is still on its way.
  MK_DEVICE State(Consumer& consumer, const StateHead& head) {
    const Slot journal_slot = consumer.take_slot();
    const Commit commit(head, *reinterpret_cast<const Journal*>(journal_slot.bytes()));
    Rows rows;
#pragma unroll 1
    for (int part = 0; part < kMatrixSlots; ++part) {
      const Slot slot = consumer.take_slot();
      if (part == consumer.warp * kWarpRows / kSlotRows) rows.load(slot);
      consumer.release_slots(slot, slot);
    }
    commit.advance(rows);
    if (has_channels()) {
      commit.store_tail(head.edge_slot, commit.until_edge);
      commit.store_tail(head.slot, commit.kept);
#pragma unroll
      for (int i = 0; i < kTail; ++i) tail[i] = commit.journal.inputs[commit.kept + i][threadIdx.x];
    }
    if (!commit.is_possible) rows.quads[0][0].x = NAN;  // which ends the sequence with an error
    consumer.release_slots(journal_slot, journal_slot);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float4 upper = rows.quads[0][quad], lower = rows.quads[1][quad];
      split(upper.x, upper.y, rounded[quad].x, remainder[quad].x);
      split(lower.x, lower.y, rounded[quad].y, remainder[quad].y);
      split(upper.z, upper.w, rounded[quad].z, remainder[quad].z);
      split(lower.z, lower.w, rounded[quad].w, remainder[quad].w);
    }
  }

  static MK_DEVICE void split(float first, float second, unsigned& rounded, unsigned& remainder) {
    const float2 near = unpack_bf16(rounded = ptx::pack_bf16(first, second));
    remainder = ptx::pack_bf16(first - near.x, second - near.y);
  }
};

}  // namespace mk::delta_net
