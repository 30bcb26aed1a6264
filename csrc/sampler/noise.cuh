// The sampler's random numbers. mk_runtime/sampling/sampler.py draws the same ones.
#pragma once

#include <cstdint>

namespace mk::sampler {

// Philox4x32-10, by Salmon, Moraes, Dror and Shaw.
__device__ inline uint4 philox(uint4 counter, uint64_t seed) {
  uint32_t key_low = uint32_t(seed);
  uint32_t key_high = uint32_t(seed >> 32);
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t(0xD2511F53u) * counter.x;
    const uint64_t second = uint64_t(0xCD9E8D57u) * counter.z;
    counter = {uint32_t(second >> 32) ^ counter.y ^ key_low, uint32_t(second),
               uint32_t(first >> 32) ^ counter.w ^ key_high, uint32_t(first)};
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  return counter;
}

__device__ inline float gumbel(uint32_t word) {
  const float uniform = (float(word >> 9) + 0.5f) * 0x1p-23f;
  // The winners have `uniform` near 1, where the fast logarithm has no correct digit.
  return -__logf(-logf(uniform));
}

// The noise of tokens 4 * quad to 4 * quad + 3, as candidates for `position`.
__device__ inline float4 quad_noise(uint64_t seed, int quad, int position) {
  const uint4 words = philox({uint32_t(quad), uint32_t(position), 0, 0}, seed);
  return {gumbel(words.x), gumbel(words.y), gumbel(words.z), gumbel(words.w)};
}

}  // namespace mk::sampler
