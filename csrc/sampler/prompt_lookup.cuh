// The drafter: it guesses that a row goes on as it did where its last tokens came before.
// mk_runtime/speculative/prompt_lookup.py does the same on the host.
#pragma once

#include <cstddef>

#include "service/device.h"

namespace mk::sampler {

constexpr int kShortestMatch = 3, kLongestMatch = 12;
constexpr int kNoDraft = -1;
constexpr int kLookupBlocks = 128, kLookupThreads = 256;
// A match is its length above the position of its last token, so the greatest is the longest, and
// among those the latest.
constexpr int kPositionBits = 28;

struct Histories {
  int32_t* tokens;
  int length;

  __device__ int32_t* of(int row) const { return tokens + size_t(row) * length; }
};

struct Lookup {
  const MkRow* rows;
  int32_t* tokens;
  int32_t* positions;
  Histories histories;
  unsigned* matches;      // One a row, and 0 between steps.
  int32_t* draft_tokens;  // For the token that each column will draw.
};

// The grid is (kLookupBlocks, rows).
__global__ void __launch_bounds__(kLookupThreads) find_matches(const Lookup all) {
  const int32_t* history = all.histories.of(blockIdx.y);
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
  if (best > 0 && threadIdx.x % 32 == 0) atomicMax(all.matches + blockIdx.y, best);
}

// A warp a row. Fills the columns of the row's draft, and leaves the rest of them idle.
__global__ void place_drafts(const Lookup all, const __grid_constant__ MkStep step) {
  const int row = blockIdx.x, draft_index = threadIdx.x;
  const int last = all.positions[row];
  const unsigned match = all.matches[row];
  __syncwarp();
  if (draft_index == 0) all.matches[row] = 0;
  if (draft_index >= step.positions) return;

  // A copy that catches up with the row's end goes on with what it has copied.
  const int end = match % (1u << kPositionBits);
  const int draft_token =
      match ? all.histories.of(row)[end + 1 + draft_index % (last - end)] : kNoDraft;
  all.draft_tokens[row + draft_index * step.rows] = draft_token;
  if (draft_index + 1 == step.positions) return;
  const int column = row + (draft_index + 1) * step.rows, position = last + draft_index + 1;
  const bool drafts =
      match && draft_index < step.drafts[row] && position < all.rows[row].end_position;
  all.tokens[column] = drafts ? draft_token : 0;
  all.positions[column] = drafts ? position : -1;
}

}  // namespace mk::sampler
