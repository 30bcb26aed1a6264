// A drafter that guesses that a row goes on as it did where its last tokens came before.
// mk_runtime/speculative/prompt_lookup.py does the same on the host.
#pragma once

#include "sampler/drafter.cuh"
#include "sampler/memory.cuh"

namespace mk::sampler {

constexpr int kShortestMatch = 3, kLongestMatch = 12;
constexpr int kLongMatch = 8;  // From this length on, a match is trusted over a draft model.
constexpr int kLookupBlocks = 128, kLookupThreads = 256;
// A match is packed as its length, then the position of its last token. So the greatest value is
// the longest match, and among those the latest.
constexpr int kPositionBits = 28;

// The grid is (kLookupBlocks, rows).
__global__ void __launch_bounds__(kLookupThreads)
    find_matches(const DraftBatch all, unsigned* matches) {
  const int32_t* history = all.history(blockIdx.y);
  const int last = all.positions[blockIdx.y];
  unsigned best = 0;
  for (int end = blockIdx.x * kLookupThreads + threadIdx.x; end < last;
       end += kLookupBlocks * kLookupThreads) {
    int length = 0;
    while (length < kLongestMatch && length <= end &&
           history[end - length] == history[last - length])
      ++length;
    if (length >= kShortestMatch) best = max(best, unsigned(length) << kPositionBits | end);
  }
  best = __reduce_max_sync(~0u, best);
  if (best > 0 && threadIdx.x % 32 == 0) atomicMax(matches + blockIdx.y, best);
}

// A warp a row. Fills the columns of the row's draft, and leaves the rest of them idle.
__global__ void place_drafts(const DraftBatch all, unsigned* matches,
                             const __grid_constant__ MkStep step) {
  const int row = blockIdx.x, draft_index = threadIdx.x;
  const int last = all.positions[row];
  const unsigned match = matches[row];
  __syncwarp();
  if (draft_index == 0) matches[row] = 0;
  if (draft_index >= step.positions) return;

  // A copy that catches up with the row's end goes on with what it has copied.
  const int end = match % (1u << kPositionBits);
  const int draft_token = match ? all.history(row)[end + 1 + draft_index % (last - end)] : kNoDraft;
  all.draft_tokens[row + draft_index * step.rows] = draft_token;
  if (draft_index + 1 == step.positions) return;
  const int column = row + (draft_index + 1) * step.rows, position = last + draft_index + 1;
  const bool drafts =
      match && draft_index < step.drafts[row] && position < all.rows[row].end_position;
  all.tokens[column] = drafts ? draft_token : 0;
  all.positions[column] = drafts ? position : -1;
}

class PromptLookup : public Drafter {
 public:
  PromptLookup() { check(cudaMemset(matches_.get(), 0, kMaxRows * sizeof(unsigned))); }

  void queue_drafts(const DraftBatch& batch, MkStep step, cudaStream_t on) override {
    queue_search(batch, step, on);
    queue_placing(batch, step, on);
  }

  // Between the two halves, a row's match can be read, or set to zero to do without it.
  unsigned* matches() const { return matches_.get(); }
  void queue_search(const DraftBatch& batch, MkStep step, cudaStream_t on) {
    find_matches<<<dim3(kLookupBlocks, step.rows), kLookupThreads, 0, on>>>(batch, matches_.get());
  }
  void queue_placing(const DraftBatch& batch, MkStep step, cudaStream_t on) {
    place_drafts<<<step.rows, 32, 0, on>>>(batch, matches_.get(), step);
    check(cudaGetLastError());
  }

 private:
  Memory<unsigned> matches_ = device_memory<unsigned>(kMaxRows);  // Zero between steps.
};

}  // namespace mk::sampler
