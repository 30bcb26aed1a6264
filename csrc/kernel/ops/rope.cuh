// Applies QK norm, where the model has it, and RoPE to a query or key head.
//
// Both need the whole head, which no SM has until attention stages it.
#pragma once

#include "kernel/ops/norm.cuh"

namespace mk::rope {

constexpr int kPairsPerLane = kHeadSize / 64;

// With partial RoPE, the rest of a head makes pairs too, which turn by an angle of 0.
MK_DEVICE bool is_turned(int own_pair) {
  return 2 * kTurnedPairs == kHeadSize || lane_id() + 32 * own_pair < kTurnedPairs;
}

MK_DEVICE int2 dimensions_of(int own_pair) {
  const int pair = lane_id() + 32 * own_pair;
  return kAdjacentPairs || !is_turned(own_pair) ? int2{2 * pair, 2 * pair + 1}
                                                : int2{pair, pair + kTurnedPairs};
}

// What a lane needs for its pairs. None of it depends on the projection, so it can be made early.
struct Rotation {
  float cosine[kPairsPerLane], sine[kPairsPerLane];
  float2 query_weight[kPairsPerLane], key_weight[kPairsPerLane];

  MK_DEVICE Rotation(const PageRun& run, int draft_index) {
    const float position = run.rotary ? shared().position[run.column] + draft_index : 0;
    const float gain = run.rotary ? kRopeGain : 1.f;
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      if constexpr (kQkNorm) {
        const int2 at = dimensions_of(i);
        const bf16 *query = run.qk_norm, *key = query + kHeadSize;
        query_weight[i] = norm::gains_of({__ldg(query + at.x), __ldg(query + at.y)});
        key_weight[i] = norm::gains_of({__ldg(key + at.x), __ldg(key + at.y)});
      }
      if (!is_turned(i)) {
        cosine[i] = 1, sine[i] = 0;
        continue;
      }
      // Range reduction in float64 is accurate at any position. sincosf's would use local memory.
      const float angle = position * shared().rope_frequencies[lane_id() + 32 * i];
      const double turns = angle * 0.15915494309189535;
      sincospif(2 * float(turns - rint(turns)), &sine[i], &cosine[i]);
      sine[i] *= gain, cosine[i] *= gain;
    }
  }

  // Called by a whole warp, for a head in shared memory.
  MK_DEVICE void apply(bf16* head, bool is_key) const {
    float2 pairs[kPairsPerLane];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      pairs[i] = {head[dimensions_of(i).x], head[dimensions_of(i).y]};
      squares += pairs[i].x * pairs[i].x + pairs[i].y * pairs[i].y;
    }
    const float inverse_rms = kQkNorm ? rsqrtf(warp_sum(squares) / kHeadSize + kNormEps) : 1.f;
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      const float2 weight = !kQkNorm ? float2{1, 1} : is_key ? key_weight[i] : query_weight[i];
      const float x = pairs[i].x * inverse_rms * weight.x, y = pairs[i].y * inverse_rms * weight.y;
      head[dimensions_of(i).x] = x * cosine[i] - y * sine[i];
      head[dimensions_of(i).y] = y * cosine[i] + x * sine[i];
    }
  }
};

}  // namespace mk::rope
