#include "service/batch.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

namespace mk {
namespace {

void require(bool holds, int row, const char* problem) {
  if (!holds) throw std::invalid_argument("Row " + std::to_string(row) + " " + problem + ".");
}

template <class T>
bool within(T value, T low, T high) {
  return low <= value && value <= high;
}

void check_row(const DeviceLimits& limits, const MkRow& row, int index) {
  const int context = limits.table_pages * kTokensPerPage;
  require(within(row.token, 0, limits.vocabulary - 1), index, "has a token outside the vocabulary");
  require(row.position >= 0, index, "has a negative position");
  require(row.end_position > row.position, index, "has no tokens remaining");
  require(row.end_position <= context, index, "would run past the context");
  require(std::isfinite(row.temperature) && row.temperature >= 0, index,
          "has a temperature that is negative or not finite");
  require(within(row.top_p, 0.f, 1.f), index, "has a top_p outside 0 to 1");
  require(within(row.min_p, 0.f, 1.f), index, "has a min_p outside 0 to 1");
  require(row.top_k >= 0, index, "has a negative top_k");
  require(within(row.top_logprobs, 0, kMaxTopLogprobs), index, "has top_logprobs out of range");
  require(within(row.stop_count, 0, kMaxStopTokens), index, "has too many stop tokens");
  require(!row.uses_draft_model || (limits.has_draft_model && row.position > 0), index,
          "can use a draft model only if there is one, after position 0");
}

void check_penalties(const DeviceLimits& limits, const MkRow& row,
                     const TokenPenalties& token_penalties, int index) {
  const auto is_token = [&](int32_t token) { return within(token, 0, limits.vocabulary - 1); };
  require(within(row.suppressed_count, 0, kMaxStopTokens), index, "has too many suppressed tokens");
  require(within(row.scored_count, 0, kMaxScoredTokens), index, "has too many scored tokens");
  require(std::ranges::all_of(std::span(row.suppressed_tokens, row.suppressed_count), is_token) &&
              std::ranges::all_of(std::span(row.scored_tokens, row.scored_count), is_token) &&
              std::ranges::all_of(token_penalties, is_token, &MkTokenPenalty::token),
          index, "names a token outside the vocabulary");
  if (!row.has_penalties) return;
  require(std::isfinite(row.frequency_penalty + row.presence_penalty + row.repetition_penalty) &&
              row.repetition_penalty > 0,
          index, "has a penalty out of range");
  require(std::ranges::all_of(
              token_penalties,
              [](const MkTokenPenalty& penalty) { return std::isfinite(penalty.bias); }),
          index, "has a bias that is not finite");
}

void check_history(const DeviceLimits& limits, const Entry& entry, int index) {
  if (limits.positions == 1) return;
  const auto is_token = [&](int32_t token) { return within(token, 0, limits.vocabulary - 1); };
  require(std::ssize(entry.history) == entry.row.position + 1 &&
              entry.history.back() == entry.row.token,
          index, "has a history that does not end with its token");
  require(std::ranges::all_of(entry.history, is_token), index,
          "has a history outside the vocabulary");
}

}  // namespace

Batch::Batch(const DeviceLimits& limits, std::vector<Entry> entries) : limits_(limits) {
  require(std::ssize(entries) <= limits.columns, limits.columns, "is past the widest batch");
  for (Entry& entry : entries) {
    const int index = std::ssize(rows_);
    check_row(limits, entry.row, index);
    check_penalties(limits, entry.row, entry.token_penalties, index);
    check_history(limits, entry, index);
    rows_.push_back(entry.row);
    token_penalties_.push_back(std::move(entry.token_penalties));
    histories_.push_back(std::move(entry.history));
    progress_.push_back({entry.row.position});
    grant(index, std::move(entry.pages));
  }
}

void Batch::grant(int row, Pages pages) {
  require(0 <= row && row < std::ssize(rows_), row, "is not in the batch");
  for (int pool = 0; pool < kMaxCacheGroups; ++pool) {
    const int size = limits_.pool_pages[pool];
    if (size == 0) pages[pool].clear();
    const auto in_pool = [size](int32_t page) { return within(page, 0, size - 1); };
    require(std::ranges::all_of(pages[pool], in_pool), row, "has a page outside its pool");
  }
  for (int pool = 0; pool < kMaxCacheGroups; ++pool) {
    int& held = progress_[row].pages[pool];
    // No row runs past its table, so pages granted beyond it are never needed.
    const int count = std::min<int64_t>(std::ssize(pages[pool]), limits_.table_pages - held);
    if (count == 0) continue;
    pages[pool].resize(count);
    page_writes_.push_back({pool, row, held, std::move(pages[pool])});
    held += count;
  }
}

std::vector<PageWrite> Batch::take_page_writes() { return std::exchange(page_writes_, {}); }

void Batch::allow(int row, Mask mask) {
  require(0 <= row && row < std::ssize(rows_) && rows_[row].masked, row, "is not a masked row");
  require(mask.empty() || std::ssize(mask) == ceil_div(limits_.vocabulary, kMaskBits), row,
          "has a mask of the wrong size");
  if (!runs_in(row, read_)) return;
  require(!progress_[row].has_mask, row, "already has its mask");
  progress_[row].has_mask = true;
  masks_.emplace_back(row, std::move(mask));
}

bool Batch::has_masks() const {
  for (int row = 0; row < std::ssize(rows_); ++row) {
    const bool needs_mask = rows_[row].masked && may_draw(row, rounds_queued_);
    if (needs_mask && (samplers_in_flight() > 0 || !progress_[row].has_mask)) return false;
  }
  return true;
}

void Batch::limit_draft(int row, int tokens) {
  require(0 <= row && row < std::ssize(rows_), row, "is not in the batch");
  const bool may_draft = !rows_[row].masked || limits_.has_draft_model;
  progress_[row].draft = may_draft ? std::clamp(tokens, 0, limits_.positions - 1) : 0;
}

std::optional<MkStep> Batch::next_step() const {
  MkStep step{int(rows_.size()), 1, {}};
  while (step.rows > 0 && !runs_in(step.rows - 1, queued_)) --step.rows;
  for (int row = 0; row < step.rows; ++row) {
    if (!runs_in(row, queued_)) continue;
    const int furthest = furthest_position(row), last = rows_[row].end_position - 1;
    int draft = std::min(progress_[row].draft, limits_.columns / step.rows - 1);
    while (draft >= 0 && !has_page(row, std::min(furthest + draft, last))) --draft;
    if (draft < 0) return std::nullopt;
    step.drafts[row] = draft;
    step.positions = std::max(step.positions, draft + 1);
  }
  return step.rows > 0 ? std::optional(step) : std::nullopt;
}

Rounds Batch::queue_rounds(bool more_masks_come) {
  const int slot = sampled_ % kStepsInFlight, first = rounds_queued_;
  const MkStep& step = steps_[slot];
  int end = step.positions;
  for (int row = 0; row < step.rows && more_masks_come; ++row) {
    if (rows_[row].masked && may_draw(row, first) && step.drafts[row] > first) end = first + 1;
  }
  rounds_queued_ = end % step.positions;
  sampled_ += end == step.positions;
  return {slot, first, end};
}

void Batch::read_rounds(const MkResult* results, std::vector<Token>& tokens) {
  const MkStep& step = steps_[oldest_slot()];
  const int end = read_ < sampled_ ? step.positions : rounds_queued_;
  for (int row = 0; row < step.rows; ++row) {
    Progress& progress = progress_[row];
    if (rounds_read_ == 0) progress.drawn = 0;
    for (int round = rounds_read_; round < end && round == progress.drawn; ++round) {
      const MkResult& result = results[row + round * step.rows];
      if (progress.ended || !result.is_drawn) break;
      // Bad logits are reported even without the mask, since the row's pages must be zeroed.
      if (rows_[row].masked && !progress.has_mask && !std::isnan(result.logprob)) break;
      tokens.push_back({row, result, rows_[row].scored_count, round});
      progress.ended = result.ended;
      progress.follows_draft = result.token == result.draft_token % kByModel;
      progress.has_mask = false;
      ++progress.drawn;
    }
    if (end == step.positions) progress.position += progress.drawn;
  }
  rounds_read_ = end % step.positions;
  read_ += end == step.positions;
}

std::array<uint8_t, kMaxRows> Batch::kept() const {
  std::array<uint8_t, kMaxRows> counts{};
  std::ranges::transform(progress_, counts.begin(), &Progress::drawn);
  return counts;
}

// The length limit is known ahead. A stop token or an accepted draft is not, so it may cost one
// idle step.
bool Batch::runs_in(int row, int step) const {
  return !progress_[row].ended && progress_[row].position + step - read_ < rows_[row].end_position;
}

// Where the row will stand if the steps in flight accept all of their drafts.
int Batch::furthest_position(int row) const {
  int position = progress_[row].position;
  for (int step = read_; step < queued_; ++step) {
    position += 1 + steps_[step % kStepsInFlight].drafts[row];
  }
  return position;
}

// In step `sampled_`, whose earlier rounds must have been read.
bool Batch::may_draw(int row, int round) const {
  const Progress& progress = progress_[row];
  const bool is_in_draft = progress.drawn == round && progress.follows_draft &&
                           round <= steps_[sampled_ % kStepsInFlight].drafts[row];
  return runs_in(row, sampled_) && (round == 0 || is_in_draft);
}

bool Batch::has_page(int row, int position) const {
  for (int pool = 0; pool < kMaxCacheGroups; ++pool) {
    const bool used = limits_.pool_pages[pool] > 0;
    if (used && position / kTokensPerPage >= progress_[row].pages[pool]) return false;
  }
  return true;
}

}  // namespace mk
