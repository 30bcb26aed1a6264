// The launches around the sampler, for batches that ask for more than a plain draw.
// mk_runtime/sampling/logits_processors.py does the same in PyTorch.
#pragma once

#include <cfloat>

#include "sampler/sample.cuh"

namespace mk::sampler {

constexpr int kProcessorThreads = 1024;
constexpr int kProcessorTokens = 4 * kProcessorThreads;  // Of one block.

// A row's counts and biases, with an entry for every token.
struct alignas(8) TokenState {
  int32_t count;
  float bias;
};

__global__ void spread_penalties(const MkTokenPenalty* token_penalties, int count,
                                 TokenState* states) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count)
    states[token_penalties[index].token] = {token_penalties[index].count,
                                            token_penalties[index].bias};
}

__device__ inline float penalize(float logit, const MkRow& row, TokenState state) {
  if (state.count > 0) {
    logit -= row.frequency_penalty * state.count + row.presence_penalty;
    logit = logit < 0 ? logit * row.repetition_penalty : logit / row.repetition_penalty;
  }
  return logit + state.bias;
}

// Before the sampler. The grid is (blocks of tokens, rows), and `masks` is in host memory. Tokens
// are ruled out by adding -infinity, so that a NaN stays and ends its row.
template <int kVocabulary>
__global__ void __launch_bounds__(kProcessorThreads)
    process_logits(const Round round, const uint32_t* masks, TokenState* states) {
  constexpr int kBlockWords = kProcessorTokens / kMaskBits;
  constexpr int kRowWords = (kVocabulary + kMaskBits - 1) / kMaskBits;
  __shared__ uint32_t allowed[kBlockWords];
  const int column = blockIdx.y;
  const int first = blockIdx.x * kProcessorTokens;
  const MkRow& row = round.rows[column];
  const int position = round.position_to_draw(column) - 1;
  const bool suppresses = position + 1 < row.suppressed_until;
  if (position < 0 || !(row.has_penalties || row.masked || suppresses)) return;

  if (threadIdx.x < kBlockWords) {
    const int word = first / kMaskBits + threadIdx.x;
    const bool is_given = row.masked && word < kRowWords;
    allowed[threadIdx.x] = is_given ? masks[size_t(column) * kRowWords + word] : ~0u;
  }
  __syncthreads();
  if (suppresses && int(threadIdx.x) < row.suppressed_count) {
    const int place = row.suppressed_tokens[threadIdx.x] - first;
    if (0 <= place && place < kProcessorTokens) {
      atomicAnd(&allowed[place / kMaskBits], ~(1u << place % kMaskBits));
    }
  }
  __syncthreads();

  // The counts that were uploaded include the token with which the row began, and none after it.
  const int uncounted = position > row.position ? round.tokens[column] : -1;
#pragma unroll
  for (int turn = 0; turn < kProcessorTokens / kProcessorThreads; ++turn) {
    const int place = turn * kProcessorThreads + threadIdx.x;
    const int token = first + place;
    if (token >= kVocabulary) break;
    const size_t index = size_t(column) * kVocabulary + token;
    float logit = round.logits[index];
    if (row.has_penalties) {
      TokenState state = states[index];
      if (token == uncounted) states[index].count = ++state.count;
      logit = penalize(logit, row, state);
    }
    const bool is_allowed = allowed[place / kMaskBits] >> place % kMaskBits & 1;
    round.logits[index] = is_allowed ? logit : logit - INFINITY;
  }
}

// After the sampler, a block a column. Any logprob follows from that of the token drawn.
template <int kVocabulary>
__global__ void __launch_bounds__(kMaxScoredTokens) score(const Round round) {
  const int column = blockIdx.x;
  const MkRow& row = round.rows[column];
  if (int(threadIdx.x) >= row.scored_count) return;
  const float* logits = round.logits + size_t(column) * kVocabulary;
  const Scale from_drawn = Scale::of(logits[round.tokens[column]], row.temperature);
  MkResult& result = round.results[column];
  const float logprob = result.logprob + from_drawn.score(logits[row.scored_tokens[threadIdx.x]]);
  result.scores[threadIdx.x] = fmaxf(logprob, -FLT_MAX);
}

}  // namespace mk::sampler
