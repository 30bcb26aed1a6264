// The small launches around a draft model's passes, which make its inputs and take its guesses.
//
// Its entry for position t is made from token t and the target's hidden state at t - 1.
#pragma once

#include "kernel/lanes.cuh"
#include "sampler/prompt_lookup.cuh"
#include "service/forward.h"

extern "C" {

// What a megakernel leaves of each column's last hidden state. See kernel/ops/norm.cuh.
struct MkHiddenStates {
  const uint32_t* normed;  // Pairs of BF16 values, here and below.
  const float* squares;
  float norm_eps;
};

// mk_runtime/decode/device.py fills this in.
struct MkDraftModel {
  const MkForward* forward;
  int32_t* tokens;
  int32_t* positions;
  uint32_t* inputs;  // For each column: an embedding, then a hidden state.
  float* logits;
  MkHiddenStates own, target;
  const uint32_t* embedding;
  const uint32_t* input_norms;  // Null, or the RMSNorms' weights for a column's inputs, less 1.
  uint32_t* last_hidden;        // The target's, at the last filled position of each full page.
  const int32_t* page_table;    // Of the full group: [row, entry].
  int table_pages;
  int hidden_pairs;
  int squares_stride;
  int simulated_hundredths;  // Of a token a step. 0 unless acceptance is simulated.
};
}

namespace mk::sampler {

constexpr int kInputThreads = 1024;  // so that a thread makes few round trips to memory
constexpr int kCopyBlocks = 64;

// Where each row's chain of guesses stands.
struct Chains {
  int32_t start[kMaxRows];   // The row's position when the step began.
  int32_t column[kMaxRows];  // Of the row's newest entry, in the step's first pass.
  // The sampler draws a guess for each row whose position is not negative.
  int32_t tokens[kMaxRows];
  int32_t positions[kMaxRows];
  MkResult results[kMaxRows];
};

// The step before, whose tokens the draft model has yet to see.
struct LastStep {
  int rows, positions;
  const MkResult* results;
  uint8_t kept[kMaxRows];  // At most so many of each row's tokens count.
};

// A block's access to the draft model's buffers.
struct Inputs : MkDraftModel {
  __device__ uint32_t* hidden_of_page(int row, int position) const {
    return last_hidden +
           size_t(page_table[row * table_pages + position / kTokensPerPage]) * hidden_pairs;
  }
  __device__ uint32_t* hidden_input(int column) const {
    return inputs + (2 * column + 1) * hidden_pairs;
  }

  __device__ void copy(const uint32_t* from, uint32_t* to) const {
    for (int i = threadIdx.x; i < hidden_pairs; i += kInputThreads) to[i] = from[i];
  }

  __device__ void finish_norm(const MkHiddenStates& states, int column, uint32_t* to) const {
    float squares = 0;
    for (int i = lane_id(); i < squares_stride; i += 32)
      squares += states.squares[column * squares_stride + i];
    const float scale = rsqrtf(warp_sum(squares) / (2 * hidden_pairs) + states.norm_eps);
    for (int i = threadIdx.x; i < hidden_pairs; i += kInputThreads) {
      const float2 pair = unpack_bf16(states.normed[column * hidden_pairs + i]);
      to[i] = ptx::pack_bf16(pair.x * scale, pair.y * scale);
    }
  }

  // An RMSNorm in place. Each thread reads only the pairs that it has written.
  __device__ void normalise(uint32_t* values, const uint32_t* weights) const {
    __shared__ float warp_squares[kInputThreads / 32];
    float squares = 0;
    for (int i = threadIdx.x; i < hidden_pairs; i += kInputThreads) {
      const float2 pair = unpack_bf16(values[i]);
      squares += pair.x * pair.x + pair.y * pair.y;
    }
    squares = warp_sum(squares);
    __syncthreads();  // The sums of the call before have been read.
    if (lane_id() == 0) warp_squares[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0;
    for (const float each : warp_squares) squares += each;
    const float scale = rsqrtf(squares / (2 * hidden_pairs) + own.norm_eps);
    for (int i = threadIdx.x; i < hidden_pairs; i += kInputThreads) {
      const float2 pair = unpack_bf16(values[i]), weight = unpack_bf16(weights[i]);
      values[i] = ptx::pack_bf16(pair.x * scale * (1 + weight.x), pair.y * scale * (1 + weight.y));
    }
  }

  // Completes a column whose hidden state is in place. The whole block must call it.
  __device__ void place(int column, int token, int position) const {
    uint32_t* embedded = inputs + 2 * column * hidden_pairs;
    copy(embedding + size_t(token) * hidden_pairs, embedded);
    if (input_norms) {
      normalise(embedded, input_norms);
      normalise(hidden_input(column), input_norms + hidden_pairs);
    }
    if (threadIdx.x == 0) tokens[column] = token, positions[column] = position;
  }
  __device__ void leave_idle(int column) const {
    if (threadIdx.x == 0) positions[column] = -1;
  }
};

// A block a row, before a batch's first pass. The hidden state comes from the row's page.
__global__ void place_first_entries(const DraftBatch all, const Inputs model, Chains* chains) {
  const int row = blockIdx.x, position = all.positions[row];
  if (!all.rows[row].uses_draft_model) return model.leave_idle(row);
  model.copy(model.hidden_of_page(row, position - 1), model.hidden_input(row));
  model.place(row, all.tokens[row], position);
  if (threadIdx.x == 0) chains->column[row] = row;
}

// A block for each column of the last step. One that drew a token gives that token's entry. The
// newest token gets its entry only if the row goes on, since its page may not exist otherwise.
__global__ void place_accepted(const DraftBatch all, const Inputs model, Chains* chains,
                               const __grid_constant__ LastStep last, bool goes_on) {
  const int column = blockIdx.x, row = column % last.rows, index = column / last.rows;
  const bool may_count = lane_id() < min(last.positions, int(last.kept[row]));
  const int drawn = __popc(
      __ballot_sync(kWholeWarp, may_count && last.results[row + lane_id() * last.rows].is_drawn));
  if (!all.rows[row].uses_draft_model || index >= drawn) return model.leave_idle(column);

  const int position = chains->start[row] + index;
  const bool is_newest = index + 1 == drawn;
  model.finish_norm(model.target, column, model.hidden_input(column));
  if (is_newest || (position + 1) % kTokensPerPage == 0)  // Each thread copies what it wrote.
    model.copy(model.hidden_input(column), model.hidden_of_page(row, position));
  if (is_newest && (!goes_on || all.positions[row] < 0)) return model.leave_idle(column);
  model.place(column, all.history(row)[position + 1], position + 1);
  if (is_newest && threadIdx.x == 0) chains->column[row] = column;
}

// After a step's first pass. The grid is (kCopyBlocks, rows). Chooses between prompt lookup's match
// and the model, and brings the logits to where the sampler looks for them.
__global__ void start_chains(const DraftBatch all, const Inputs model, Chains* chains,
                             unsigned* matches, int vocabulary) {
  const int row = blockIdx.y, position = all.positions[row];
  const bool has_entry = all.rows[row].uses_draft_model && position >= 0;
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    const bool copies = matches[row] >> kPositionBits >= kLongMatch && !model.simulated_hundredths;
    if (has_entry && !copies) matches[row] = 0;
    chains->start[row] = position;
    chains->positions[row] = has_entry && !copies ? position : -1;
  }
  if (!has_entry || chains->column[row] == row) return;
  const int quads = vocabulary / 4;
  float4* logits = reinterpret_cast<float4*>(model.logits);
  const float4* from = logits + size_t(chains->column[row]) * quads;
  for (int i = blockIdx.x * kInputThreads + threadIdx.x; i < quads;
       i += kCopyBlocks * kInputThreads)
    logits[size_t(row) * quads + i] = from[i];
}

// A block a row, after the sampler has drawn guess number `index`. Puts it into the target's next
// column, and makes it the next pass's input if the draft is to be longer.
__global__ void place_guesses(const DraftBatch all, const Inputs model, Chains* chains,
                              const __grid_constant__ MkStep step, int index) {
  const int row = blockIdx.x, position = chains->start[row] + index + 1;
  const MkResult& guess = chains->results[row];
  if (!guess.is_drawn) return model.leave_idle(row);
  const bool is_verified = !guess.ended && index < step.drafts[row];
  const bool goes_on = is_verified && index + 1 < step.drafts[row];
  if (threadIdx.x == 0) {
    const int column = row + index * step.rows, next = column + step.rows;
    all.draft_tokens[column] = guess.token + kByModel;
    if (is_verified) all.tokens[next] = guess.token, all.positions[next] = position;
    if (!goes_on) chains->positions[row] = -1;
  }
  if (!goes_on) return model.leave_idle(row);
  model.finish_norm(model.own, index == 0 ? chains->column[row] : row, model.hidden_input(row));
  model.place(row, guess.token, position);
}

}  // namespace mk::sampler
