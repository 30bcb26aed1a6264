// What the sampler needs from a drafter.
#pragma once

#include <cstddef>

#include "service/device.h"

namespace mk::sampler {

// The batch as a drafter sees it. The sampler keeps each row's history up to its last token.
struct DraftBatch {
  const MkRow* rows;
  int32_t* tokens;
  int32_t* positions;
  int32_t* histories;
  int history_length;
  int32_t* draft_tokens;  // For each column, its `MkResult::draft_token`.

  __device__ int32_t* history(int row) const { return histories + size_t(row) * history_length; }
};

struct Drafter {
  virtual ~Drafter() = default;
  // Queues the work that fills `draft_tokens`, and the tokens and positions of the drafts' columns.
  virtual void queue_drafts(const DraftBatch& batch, MkStep step, cudaStream_t stream) = 0;

  // The rest is for a drafter that has a state of its own.
  virtual void start_batch(const MkRow*, int /* count */) {}
  // Comes after the step's forward pass. The sampler will write to `results`.
  virtual void queue_before_sampler(const DraftBatch&, MkStep, float* /* logits */,
                                    const MkResult* /* results */, cudaStream_t) {}
  virtual void queue_catch_up(const DraftBatch&, const uint8_t* /* kept */, cudaStream_t) {}
  virtual const char* fault() const { return nullptr; }
};

}  // namespace mk::sampler
