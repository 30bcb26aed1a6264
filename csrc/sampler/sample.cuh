// The launch that ends a step: one cluster a row draws its token, reports it and advances the row.
#pragma once

#include "sampler/drafter.cuh"
#include "sampler/slice.cuh"
#include "service/device.h"

namespace mk::sampler {

// A step draws in rounds, one for each position. A row takes part in a round only if the forward
// pass was given the token that the row has just drawn, so a draft never changes a result.
struct Round : DraftBatch {
  int first_column;
  float* logits;      // From `first_column` on, as are the results.
  MkResult* results;  // In host memory.
  bool drafts;

  // 0 for a row that draws nothing.
  __device__ int position_to_draw(int row) const {
    const int column = first_column + row;
    const bool follows = positions[column] == positions[row] && tokens[column] == tokens[row];
    return follows ? positions[row] + 1 : 0;
  }
};

// Applies top-p and top-k without a sort. They keep the tokens above some logit, so if they reject
// a candidate, all that they keep lie above it, and the greatest key there is the next candidate.
// The result is the greatest key among the kept tokens, after about ln(all / kept) rounds.
template <int kVocabulary>
__device__ Tally filter(const Slice<kVocabulary>& slice, ClusterMerger& merger, const MkRow& row,
                        Scale scale, const Tally& all) {
  const float mass_limit = row.top_p < 1 ? row.top_p * all.mass : INFINITY;
  const int count_limit = row.top_k > 0 ? row.top_k : kVocabulary;
  Tally candidate = all;
  if (row.top_p >= 1 && count_limit >= kVocabulary) return candidate;
  while (candidate.logit < scale.peak) {
    const Tally above = merger.merge(slice.above(candidate.logit, scale));
    if (above.mass <= mass_limit && above.count < count_limit) break;
    candidate = above;
  }
  return candidate;
}

// Thread i of the cluster returns the token of rank i, if i is below `count`.
template <int kVocabulary>
__device__ Tally rank_tokens(const Slice<kVocabulary>& slice, ClusterMerger& merger, int count,
                             int thread, const Tally& peak) {
  Tally last = peak;
  Tally mine = peak;
  for (int rank = 1; rank < count; ++rank) {
    last = merger.merge(slice.after(last));
    if (rank == thread) mine = last;
  }
  return mine;
}

// Called by the whole first warp of the cluster.
__device__ inline void advance(const Round& round, int column, int position, int token,
                               float logprob, int top_count) {
  const MkRow& row = round.rows[column];
  bool ends = isnan(logprob) || position >= row.end_position;
#pragma unroll
  for (int first = 0; first < kMaxStopTokens; first += kLanes) {
    const int i = first + threadIdx.x;
    ends |= (row.stop_tokens[i] == token) & (i < row.stop_count);
  }
  ends = __any_sync(kAllLanes, ends);
  if (threadIdx.x != 0) return;
  round.tokens[column] = token;
  round.positions[column] = ends ? -1 : position;
  if (round.drafts) round.history(column)[position] = token;
  MkResult& result = round.results[column];
  result.draft_token = round.drafts ? round.draft_tokens[round.first_column + column] : kNoDraft;
  result.token = token;
  result.logprob = logprob;
  result.ended = ends;
  result.top_count = top_count;
}

template <int kVocabulary>
__global__ void __launch_bounds__(kThreads, 1) sample(const __grid_constant__ Round round) {
  static_assert(kMaxTopLogprobs <= kLanes, "the first warp holds the ranking");
  __shared__ ClusterMerger::Shared shared;
  const int column = blockIdx.x / kBlocks;
  const int thread = blockIdx.x % kBlocks * kThreads + threadIdx.x;
  const MkRow& row = round.rows[column];

  // Every thread has read it by the first merge, long before the row is advanced.
  const int position = round.position_to_draw(column);
  if (thread == 0) round.results[column].is_drawn = position > 0;
  if (position == 0) return;
  Slice<kVocabulary> slice(round.logits + size_t(column) * kVocabulary, thread);
  ClusterMerger merger(shared);

  const Tally peak = merger.merge(slice.peak());
  if (peak.count > 0 || isinf(peak.logit)) {
    if (thread < kLanes) advance(round, column, position, 0, NAN, 0);
    return;
  }

  const Scale scale = Scale::of(peak.logit, row.temperature);
  if (row.temperature > 0) {
    slice.set_noisy_keys(scale, row.min_p, row.seed, position);
  } else {
    slice.set_greedy_keys();
  }
  const Tally all = merger.merge(slice.above(-INFINITY, scale));
  const Tally chosen = filter(slice, merger, row, scale, all);
  const int top_count = min(row.top_logprobs, all.count);
  const Tally ranked = rank_tokens(slice, merger, top_count, thread, peak);

  if (thread >= kLanes) return;
  const float lse = logf(all.mass);
  if (thread < top_count) {
    round.results[column].top_tokens[thread] = ranked.token;
    round.results[column].top_logprobs[thread] = scale.score(ranked.logit) - lse;
  }
  advance(round, column, position, chosen.token, scale.score(chosen.logit) - lse, top_count);
}

}  // namespace mk::sampler
