// What the sampler needs from a drafter.
#pragma once

#include <cstddef>

#include "service/device.h"

namespace mk::sampler {

constexpr int kNoDraft = -1;

// The batch as a drafter sees it. The sampler keeps each row's history up to its last token.
struct DraftBatch {
  const MkRow* rows;
  int32_t* tokens;
  int32_t* positions;
  int32_t* histories;
  int history_length;
  int32_t* draft_tokens;  // A guess at the token that each column will draw, or kNoDraft.

  __device__ int32_t* history(int row) const { return histories + size_t(row) * history_length; }
};

struct Drafter {
  virtual ~Drafter() = default;
  // Queues the work that fills `draft_tokens`, and the tokens and positions of the drafts' columns.
  virtual void queue_drafts(const DraftBatch& batch, MkStep step, cudaStream_t stream) = 0;
};

}  // namespace mk::sampler
