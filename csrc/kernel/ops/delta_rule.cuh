// The delta rule for one head, at all positions of a step at once.
//
// At each position the matrix decays, and then takes a step of size beta towards mapping the key to
// the value. Only its products with the keys and queries are needed now. So the tensor cores make
// those for the matrix as it stands, and each position then corrects the later ones' products.
#pragma once

#include "kernel/ops/delta_state.cuh"

namespace mk::delta_net {

// One position's row of the staging area.
struct Staged {
  static constexpr int kSkew = 32;  // puts adjacent positions into different banks

  // The convolution replaces them. The padding puts queries and keys into different banks.
  unsigned channels[kParts][kPartPairs + 16];
  unsigned gates[kPartPairs];
  alignas(16) float outputs[kSize];  // before their norm
  bf16 steps[kValueHeads], betas[kValueHeads];
  float decay, beta;

  static MK_DEVICE Staged& of(Piece piece, int draft_index) {
    return *reinterpret_cast<Staged*>(piece.row(draft_index) + draft_index % 2 * kSkew);
  }
};
static_assert(sizeof(Staged) + Staged::kSkew <= kRowBytes && kMaxPositions <= kConsumerWarps);

// The keys and queries of four positions, in turn, are the narrow operand of an mma. Lane i then
// gets the products of the quartet's position i % 4.
constexpr int kQuartets = (kMaxPositions + 3) / 4;

struct Products {
  // Key and query with the lane's first row, and then with its second.
  float4 with_rows[kQuartets];
  // The same with vector i / 4 of the first quartet, and then of the last.
  float4 with_vectors[kQuartets];

  MK_DEVICE Products(const State& state, Piece piece, int positions) : with_vectors{} {
    float4 large[kQuartets] = {}, small[kQuartets] = {};
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      uint2 vectors[kQuartets];
#pragma unroll
      for (int i = 0; i < kQuartets; ++i) {
        const Staged& staged = Staged::of(piece, min(4 * i + lane_id() / 8, positions - 1));
        vectors[i] = own_quad(staged.channels[lane_id() / 4 % 2 ? kQuery : kKey], quad);
      }
      const uint2 first = vectors[0], last = vectors[kQuartets - 1];
#pragma unroll
      for (int i = 0; i < kQuartets; ++i) {
        ptx::mma(large[i], state.rounded[quad], vectors[i]);
        ptx::mma(small[i], state.remainder[quad], vectors[i]);
        ptx::mma(with_vectors[i], {first.x, last.x, first.y, last.y}, vectors[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kQuartets; ++i)
      with_rows[i] = {large[i].x + small[i].x, large[i].y + small[i].y, large[i].z + small[i].z,
                      large[i].w + small[i].w};
  }

  // The lane's key and query of `quartet`, times those of position `first + offset`. `first` is a
  // multiple of 4.
  MK_DEVICE float2 with(Part part, int first, int offset, int quartet) const {
    const float4 own = with_vectors[quartet];
    const int lane = 8 * offset + 4 * (part == kQuery) + lane_id() % 4;
    return {from_lane(first ? own.z : own.x, lane), from_lane(first ? own.w : own.y, lane)};
  }
};

// Leaves each position's outputs in its staged row, and its deltas in the journal.
MK_DEVICE void apply_rule(const State& state, Piece piece, int positions, Journal& journal) {
  constexpr float kLengthEps = 1e-6f;
  Products products(state, piece, positions);
  const int own_offset = lane_id() % 4;
#pragma unroll
  for (int quartet = 0; quartet < kQuartets; ++quartet) {
    const int first = 4 * quartet, own_index = first + own_offset;
    Staged& staged = Staged::of(piece, min(own_index, positions - 1));
    const float key_scale = rsqrtf(products.with(kKey, first, own_offset, quartet).x + kLengthEps);
    const float query_scale =
        rsqrtf((products.with(kQuery, first, own_offset, quartet).y + kLengthEps) * kSize);
    const bf16* values = reinterpret_cast<const bf16*>(staged.channels[kValue]);
    const float2 value{values[own_row(0)], values[own_row(1)]};
    const float own_decay = staged.decay, rate = staged.beta * key_scale;
    const float4& own = products.with_rows[quartet];
    float2 own_delta;
#pragma unroll
    for (int offset = 0; offset < 4 && first + offset < kMaxPositions; ++offset) {
      if (own_offset >= offset)
        own_delta = {rate * (value.x - own_decay * key_scale * own.x),
                     rate * (value.y - own_decay * key_scale * own.z)};
      const int source = lane_id() - own_offset + offset;
      const float decay = from_lane(own_decay, source);
      const float2 delta{from_lane(own_delta.x, source), from_lane(own_delta.y, source)};
#pragma unroll
      for (int later = quartet; later < kQuartets; ++later) {
        const float2 overlap = products.with(kKey, first, offset, later);
        float4& sums = products.with_rows[later];
        if (later > quartet || own_offset >= offset)
          sums = {decay * sums.x + delta.x * overlap.x, decay * sums.y + delta.x * overlap.y,
                  decay * sums.z + delta.y * overlap.x, decay * sums.w + delta.y * overlap.y};
      }
    }
    if (own_index >= positions) continue;
    staged.outputs[own_row(0)] = query_scale * own.y;
    staged.outputs[own_row(1)] = query_scale * own.w;
    __stcg(&journal.deltas[own_index][own_row(0)], own_delta.x);
    __stcg(&journal.deltas[own_index][own_row(1)], own_delta.y);
  }
}

}  // namespace mk::delta_net
