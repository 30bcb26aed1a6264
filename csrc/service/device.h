// The C table through which the decode thread drives a device. csrc/sampler has the real one.
#pragma once

#include <cstdint>

namespace mk {

constexpr int kMaxCacheGroups = 2;
constexpr int kTokensPerPage = 64;
constexpr int kMaxStopTokens = 64;
constexpr int kMaxTopLogprobs = 32;
constexpr int kMaxScoredTokens = 256;
constexpr int kMaxRows = 32;
constexpr int kMaxRowPositions = 8;  // Of one row in one step: its own token, and a draft.
constexpr int kStepsInFlight = 2;
constexpr int kMaskBits = 32;  // Token t is allowed if bit t % 32 of word t / 32 is set.
constexpr int kNoDraft = -1;
constexpr int kByModel = 1 << 30;  // Added to a guess that is a draft model's.

constexpr int ceil_div(int amount, int unit) { return (amount + unit - 1) / unit; }

}  // namespace mk

extern "C" {

// A row as it stands when its batch starts. From then on the device advances it.
struct MkRow {
  int32_t token;
  int32_t position;
  int32_t end_position;  // The token drawn for this position is the row's last.
  float temperature;     // 0 is greedy.
  float top_p;
  float min_p;
  int32_t top_k;  // 0 keeps every token.
  int32_t top_logprobs;
  uint64_t seed;
  int32_t stop_count;
  int32_t stop_tokens[mk::kMaxStopTokens];

  // The rest is for the launches around the sampler. A row of zeros needs none of them.
  int32_t masked;         // Each step has a mask.
  int32_t has_penalties;  // The penalties and the biases apply.
  float frequency_penalty;
  float presence_penalty;
  float repetition_penalty;
  int32_t suppressed_until;  // The first position for which a suppressed token can be drawn.
  int32_t suppressed_count;
  int32_t suppressed_tokens[mk::kMaxStopTokens];
  int32_t scored_count;
  int32_t scored_tokens[mk::kMaxScoredTokens];
  int32_t uses_draft_model;
};

// A token that has a bias, or is in a row's output up to and including `MkRow::token`.
struct MkTokenPenalty {
  int32_t token;
  int32_t count;
  float bias;
};

// Its columns are laid out as in forward.h.
struct MkStep {
  int32_t rows;
  int32_t positions;
  uint8_t drafts[mk::kMaxRows];  // The longest draft of each row, which is below `positions`.
};

// What a step drew for a column.
struct MkResult {
  int32_t is_drawn;     // Not if the row had ended, or has left its draft. The rest is then stale.
  int32_t draft_token;  // The drafter's guess at this token, verified or not, or kNoDraft.
  int32_t token;
  float logprob;  // NaN when a logit was NaN, or the greatest was infinite.
  int32_t ended;
  int32_t top_count;
  int32_t top_tokens[mk::kMaxTopLogprobs];
  float top_logprobs[mk::kMaxTopLogprobs];
  float scores[mk::kMaxScoredTokens];  // The logprobs of the row's scored tokens.
};

// One thread calls these functions, and their work runs on the device in the order of the calls.
// Each returns null, or a description of a fault that lasts until the next call.
struct MkDevice {
  void* context;
  // Starts a batch, behind whatever `stream` holds. Only at first, or after `finish`.
  const char* (*load_rows)(void* context, const MkRow* rows, int count, void* stream);
  // Once for each row that has penalties, before the first step. No token comes twice.
  const char* (*write_penalties)(void* context, int row, const MkTokenPenalty* token_penalties,
                                 int count);
  // Once for each row, if the device drafts: its tokens up to and including `MkRow::token`.
  const char* (*write_history)(void* context, int row, const int32_t* tokens, int count);
  // Sets `count` entries of a page table from entry `first`. An entry is set once in a batch.
  const char* (*write_pages)(void* context, int pool, int row, int first, const int32_t* pages,
                             int count);
  // Replaces a masked row's mask, which at first allows every token, as null does. This call alone
  // takes effect at once, so every sampler queued so far must have been awaited.
  const char* (*write_mask)(void* context, int row, const uint32_t* words);
  // A step is these two, with the same `step`. `slot` is below kStepsInFlight and not in flight.
  const char* (*queue_forward)(void* context, MkStep step);
  // The sampler draws in rounds, one for each position. They may be queued a few at a time, each
  // part being awaited before the next, so that a masked row gets a new mask within its draft.
  const char* (*queue_sampler)(void* context, int slot, MkStep step, int first_round,
                               int end_round);
  // Waits for the step in `slot`. Its results, one a column, last until the slot is used again.
  const char* (*await_step)(void* context, int slot, const MkResult** results);
  // For a draft model, after a batch's last step: how many of its tokens each row keeps.
  const char* (*queue_catch_up)(void* context, const uint8_t* kept);
  // Waits until the device is idle.
  const char* (*finish)(void* context);
};
}
