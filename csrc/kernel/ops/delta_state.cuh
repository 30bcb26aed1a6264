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

// Eight lanes share a row of the matrix. Each has every eighth group of four of its keys.
constexpr int kRowLanes = 8, kQuads = kSize / 4 / kRowLanes;
constexpr int kSlotRows = 32 * kConsumerWarps / kRowLanes, kMatrixSlots = kSize / kSlotRows;
static_assert(kSlotRows * kSize * sizeof(float) == kSlotBytes);
static_assert(!kHasDeltaNet || kSlots > kMatrixSlots, "the journal's slot is held meanwhile");

// The thread's first.
MK_DEVICE int own_row() { return threadIdx.x / kRowLanes; }
MK_DEVICE int own_quad() { return threadIdx.x % kRowLanes; }

// A lane's part of a query, a key or a row.
struct Vector {
  float4 quads[kQuads];

  // These two take the place of the lane's first quad.
  static MK_DEVICE Vector load(const float4* own) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) vector.quads[i] = own[i * kRowLanes];
    return vector;
  }

  MK_DEVICE void store(float4* own) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) __stcg(own + i * kRowLanes, quads[i]);
  }

  static MK_DEVICE Vector of_pairs(const unsigned* pairs) {
    const uint2* own = reinterpret_cast<const uint2*>(pairs) + own_quad();
    Vector vector;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const uint2 four = own[i * kRowLanes];
      const float2 low = unpack_bf16(four.x), high = unpack_bf16(four.y);
      vector.quads[i] = {low.x, low.y, high.x, high.y};
    }
    return vector;
  }

  // Of the whole vectors. Called by a whole warp.
  MK_DEVICE float dot(const Vector& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 a = quads[i], b = other.quads[i];
      sum += (a.x * b.x + a.y * b.y) + (a.z * b.z + a.w * b.w);
    }
#pragma unroll
    for (int distance = 1; distance < kRowLanes; distance *= 2) sum += from_partner(sum, distance);
    return sum;
  }

  // The fused form is spelled out, so that a commit rounds exactly as its step did.
  MK_DEVICE void update(float decay, float delta, const Vector& key) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 a = quads[i], k = key.quads[i];
      quads[i] = {fmaf(delta, k.x, decay * a.x), fmaf(delta, k.y, decay * a.y),
                  fmaf(delta, k.z, decay * a.z), fmaf(delta, k.w, decay * a.w)};
    }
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

  // The thread's row among those that came in `slot`, which is the matrix's part `part`.
  MK_DEVICE Vector row(Slot slot, int part) const {
    const int own = own_row() * (kSize / 4) + own_quad();
    const int offset = (head.index * kSize + part * kSlotRows) * (kSize / 4) + own;
    Vector row = Vector::load(reinterpret_cast<const float4*>(slot.bytes()) + own);
#pragma unroll 1
    for (int i = 0; i < kept; ++i) {
      row.update(journal.decays[i], journal.deltas[i][part * kSlotRows + own_row()],
                 Vector::of_pairs(journal.keys[i]));
      if (i + 1 == until_edge) row.store(reinterpret_cast<float4*>(head.edge_slot) + offset);
    }
    if (kept > 0) row.store(reinterpret_cast<float4*>(head.slot) + offset);
    return row;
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
  Vector rows[kMatrixSlots] = {};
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
    // Unrolled, this loop makes ptxas spill. Registers cannot be indexed, so the rows move up.
#pragma unroll 1
    for (int part = 0; part < kMatrixSlots; ++part) {
#pragma unroll
      for (int i = 1; i < kMatrixSlots; ++i) rows[i - 1] = rows[i];
      const Slot slot = consumer.take_slot();
      rows[kMatrixSlots - 1] = commit.row(slot, part);
      consumer.release_slots(slot, slot);
    }
    if (has_channels()) {
      commit.store_tail(head.edge_slot, commit.until_edge);
      commit.store_tail(head.slot, commit.kept);
#pragma unroll
      for (int i = 0; i < kTail; ++i) tail[i] = commit.journal.inputs[commit.kept + i][threadIdx.x];
    }
    if (!commit.is_possible) rows[0].quads[0].x = NAN;  // which ends the sequence with an error
    consumer.release_slots(journal_slot, journal_slot);
  }
};

}  // namespace mk::delta_net
