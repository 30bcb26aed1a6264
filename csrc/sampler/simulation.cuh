// Simulated acceptance, for timing random weights.
// mk_runtime/speculative/simulation.py does the same on the host.
#pragma once

#include "sampler/drafter.cuh"

namespace mk::sampler {

// A thread a column, after the forward pass. Makes the draw accept or reject the column's guess,
// so that steps give `hundredths` / 100 tokens.
__global__ void steer(const DraftBatch all, float* logits, int vocabulary, int hundredths) {
  constexpr float kPush = 1e4f;
  const int column = threadIdx.x, guess = all.draft_tokens[column];
  const int64_t position = all.positions[column] + 1;
  if (guess == kNoDraft || position == 0) return;
  const bool ends_step = 100 * position / hundredths != 100 * (position + 1) / hundredths;
  logits[size_t(column) * vocabulary + guess % kByModel] += ends_step ? -kPush : kPush;
}

}  // namespace mk::sampler
