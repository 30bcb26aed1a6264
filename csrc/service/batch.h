// The host's account of a batch: which steps may be queued, and which results count.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "service/device.h"

namespace mk {

using Table = std::vector<int32_t>;
using Pages = std::array<Table, kMaxCacheGroups>;
using TokenPenalties = std::vector<MkTokenPenalty>;
using Mask = std::vector<uint32_t>;  // An empty one allows every token.

// A row, and what it brings into a batch.
struct Entry {
  MkRow row;
  Pages pages;
  TokenPenalties token_penalties;
  std::vector<int32_t> history;  // Empty unless the device drafts.
};

struct DeviceLimits {
  int columns;
  int vocabulary;
  int table_pages;                              // Entries in a row's page table.
  std::array<int, kMaxCacheGroups> pool_pages;  // 0 beyond the last cache group.
  int positions = 1;                            // Of a row in a step. Above 1, the device drafts.
  bool has_draft_model = false;
};

// Some of a step's rounds, from the first that is not queued yet.
struct Rounds {
  int slot, first, end;
};

struct Token {
  int row;
  MkResult result;
  int score_count;
  int draft_index;  // How many tokens the same step gave this row before.
};

// Entries of one page table that the device does not have yet.
struct PageWrite {
  int pool;
  int row;
  int first;
  std::vector<int32_t> pages;
};

// Whatever reaches the device passes through here, so the constructor, `grant` and `allow` check
// it. They throw std::invalid_argument and change nothing. Not thread-safe.
class Batch {
 public:
  Batch() = default;
  Batch(const DeviceLimits& limits, std::vector<Entry> entries);

  const std::vector<MkRow>& rows() const { return rows_; }
  const TokenPenalties& token_penalties(int row) const { return token_penalties_[row]; }
  const std::vector<int32_t>& history(int row) const { return histories_[row]; }

  void grant(int row, Pages pages);
  std::vector<PageWrite> take_page_writes();

  // A masked row takes one mask at the start, and one after each of its tokens has been read.
  void allow(int row, Mask mask);
  // Whether every row that needs a mask for the next round has it.
  bool has_masks() const;
  std::vector<std::pair<int, Mask>> take_masks() { return std::exchange(masks_, {}); }

  // Drafts are cut short where columns or pages run out. A masked row gets them only on a device
  // that has a draft model.
  void limit_draft(int row, int tokens);

  // None when no row needs one, or when a row may lack its page.
  std::optional<MkStep> next_step() const;
  int steps_in_flight() const { return queued_ - read_; }
  int samplers_in_flight() const { return sampled_ - read_; }
  int oldest_slot() const { return read_ % kStepsInFlight; }
  void queue_forward(const MkStep& step) { steps_[queued_++ % kStepsInFlight] = step; }
  // All that are left of the step, or only one if a masked row may need a mask after it.
  Rounds queue_rounds(bool more_masks_come);
  // Takes the new results of the oldest step in flight, but for tokens drawn without their mask.
  void read_rounds(const MkResult* results, std::vector<Token>& tokens);
  // How many tokens each row has taken from the last step.
  std::array<uint8_t, kMaxRows> kept() const;

 private:
  struct Progress {
    int position;   // Of the last token of the last step that has been read whole.
    int drawn = 0;  // Tokens taken from the last step of which any round has been read.
    bool follows_draft = false;  // The last of them equals its guess.
    int draft = 0;
    bool ended = false;
    bool has_mask = false;  // For its next token.
    std::array<int, kMaxCacheGroups> pages{};
  };

  bool runs_in(int row, int step) const;
  bool may_draw(int row, int round) const;
  int furthest_position(int row) const;
  bool has_page(int row, int position) const;

  DeviceLimits limits_{};
  std::vector<MkRow> rows_;
  std::vector<TokenPenalties> token_penalties_;
  std::vector<std::vector<int32_t>> histories_;
  std::vector<Progress> progress_;
  std::vector<std::pair<int, Mask>> masks_;
  std::vector<PageWrite> page_writes_;
  std::array<MkStep, kStepsInFlight> steps_{};
  int queued_ = 0;
  int sampled_ = 0;
  int read_ = 0;
  int rounds_queued_ = 0;  // Of step `sampled_`.
  int rounds_read_ = 0;    // Of step `read_`.
};

}  // namespace mk
