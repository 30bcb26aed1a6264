// An MkDevice without a GPU. A thread plays the stream, at a random pace, and a hash plays the
// model. It reports any breach of the table's contract as a fault.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "service/device.h"

namespace fake {

constexpr int kRows = 8;
constexpr int kVocabulary = 97;
constexpr int kTablePages = 4096;
constexpr int kMaskWords = (kVocabulary + mk::kMaskBits - 1) / mk::kMaskBits;

inline int next_token(int token, int position, int full_page, int sliding_page) {
  return (31 * token + 7 * position + 3 * full_page + 5 * sliding_page) % kVocabulary;
}

// The first token from `token` on that `mask` allows.
inline int first_allowed(int token, const uint32_t* mask) {
  while (!(mask[token / mk::kMaskBits] >> token % mk::kMaskBits & 1))
    token = (token + 1) % kVocabulary;
  return token;
}

class Device {
 public:
  // Step number `failing_step` faults. Without `sliding`, that pool's pages all read as 0.
  Device(unsigned seed, int failing_step, bool sliding)
      : random_(seed),
        failing_step_(failing_step),
        sliding_(sliding),
        worker_([this] { work(); }) {}

  ~Device() {
    enqueue(nullptr);
    worker_.join();
  }

  MkDevice table{this,
                 entry<&Device::load_rows>,
                 entry<&Device::write_penalties>,
                 entry<&Device::write_history>,
                 entry<&Device::write_pages>,
                 entry<&Device::write_mask>,
                 entry<&Device::queue_forward>,
                 entry<&Device::queue_sampler>,
                 entry<&Device::await_step>,
                 entry<&Device::queue_catch_up>,
                 entry<&Device::finish>};

  std::atomic<int> steps_run = 0;
  std::atomic<int> columns_run = 0;
  std::atomic<int> steps_queued_ahead = 0;  // Begun before the step in front was read.

  std::array<uint8_t, kRows> kept{};  // As of the last catch-up.

  bool idle() {
    std::lock_guard lock(mutex_);
    return done_ == queued_;
  }

 private:
  template <auto method, class... Arguments>
  static const char* entry(void* context, Arguments... arguments) {
    return (static_cast<Device*>(context)->*method)(arguments...);
  }

  const char* load_rows(const MkRow* rows, int count, void*) {
    if (!idle()) return "a batch was loaded onto a busy device";
    for (auto& mask : masks_) mask.fill(~0u);
    enqueue([this, rows = std::vector(rows, rows + count)] {
      rows_ = rows;
      tables_ = {};
    });
    return nullptr;
  }

  const char* write_penalties(int row, const MkTokenPenalty* token_penalties, int count) {
    enqueue([=, this, token_penalties = std::vector(token_penalties, token_penalties + count)] {
      token_penalties_.at(row) = token_penalties;
    });
    return nullptr;
  }

  const char* write_history(int, const int32_t*, int) { return nullptr; }

  const char* write_mask(int row, const uint32_t* words) {
    if (std::ranges::max(tickets_) > 0) return "a mask was replaced under a sampler";
    masks_.at(row).fill(~0u);
    if (words) std::copy_n(words, kMaskWords, masks_[row].begin());
    return nullptr;
  }

  const char* write_pages(int pool, int row, int first, const int32_t* pages, int count) {
    enqueue([=, this, pages = std::vector(pages, pages + count)] {
      auto& table = tables_.at(pool).at(row);
      if (first != std::ssize(table) || first + count > kTablePages) fail("pages are misplaced");
      table.insert(table.end(), pages.begin(), pages.end());
    });
    return nullptr;
  }

  const char* queue_forward(MkStep step) {
    if (std::exchange(unsampled_, step.rows * step.positions) != 0)
      return "a forward pass had no sampler";
    steps_queued_ahead += std::ranges::max(tickets_) > 0;
    return nullptr;
  }

  const char* queue_sampler(int slot, MkStep step, int first_round, int end_round) {
    if (unsampled_ != step.rows * step.positions) return "a sampler had no forward pass";
    if (first_round != next_round_ || end_round <= first_round) return "rounds are out of order";
    next_round_ = end_round % step.positions;
    if (end_round == step.positions) unsampled_ = 0;
    if (tickets_.at(slot) != 0) return "a slot was used twice";
    tickets_[slot] = enqueue([=, this] { run_rounds(slot, step, first_round, end_round); });
    return nullptr;
  }

  const char* await_step(int slot, const MkResult** results) {
    *results = results_[slot].data();
    return wait_for(std::exchange(tickets_.at(slot), 0));
  }

  const char* queue_catch_up(const uint8_t* kept) {
    std::copy_n(kept, kRows, this->kept.begin());
    return nullptr;
  }

  const char* finish() {
    return unsampled_ ? "the last forward pass had no sampler" : wait_for(enqueue([] {}));
  }

  void run_rounds(int slot, MkStep step, int first_round, int end_round) {
    if (first_round == 0) start_step(slot, step);
    for (int round = first_round; round < end_round; ++round) {
      for (int index = 0; index < std::ssize(rows_); ++index) {
        if (rows_[index].position < 0 || round > accepted_[index]) continue;
        MkResult& result = results_[slot][index + round * step.rows];
        advance(index, rows_[index], result);
        if (round < accepted_[index]) result.draft_token = result.token;
      }
    }
  }

  // A row accepts a random part of its longest draft, all of which needs pages.
  void start_step(int slot, MkStep step) {
    accepted_.fill(-1);
    if (steps_run++ == failing_step_) return fail("the planted fault");
    columns_run += step.rows * step.positions;
    if (step.rows < 1 || step.rows > std::ssize(rows_) || step.rows * step.positions > kRows)
      return fail("the width is out of range");
    results_[slot].fill({});
    for (int index = 0; index < std::ssize(rows_); ++index) {
      MkRow& row = rows_[index];
      if (row.position < 0) continue;
      if (index >= step.rows) return fail("a live row was left out");
      const int draft = step.drafts[index];
      if (draft >= step.positions) return fail("a draft is too long");
      page(0, index, std::min(row.position + draft, row.end_position - 1));
      accepted_[index] = random_() % (draft + 1);
    }
  }

  void advance(int column, MkRow& row, MkResult& result) {
    const int sliding_page = sliding_ ? page(1, column, row.position) : 0;
    row.token = next_token(row.token, row.position, page(0, column, row.position), sliding_page);
    if (row.masked) row.token = first_allowed(row.token, masks_[column].data());
    ++row.position;
    result = {true, -1, row.token, -float(row.position), row.position == row.end_position};
    result.ended |= std::count(row.stop_tokens, row.stop_tokens + row.stop_count, row.token) > 0;
    for (int& rank = result.top_count; rank < row.top_logprobs; ++rank) {
      result.top_tokens[rank] = row.token + rank;
      result.top_logprobs[rank] = -float(rank);
    }
    for (int index = 0; index < row.scored_count; ++index) {
      result.scores[index] = row.has_penalties ? score(column, row.scored_tokens[index]) : 0;
    }
    if (result.ended) row.position = -1;
  }

  // Shows what the device was told of a token.
  float score(int column, int token) const {
    const auto penalty = std::ranges::find(token_penalties_[column], token, &MkTokenPenalty::token);
    if (penalty == token_penalties_[column].end()) return 0;
    return penalty->bias - penalty->count * rows_[column].frequency_penalty;
  }

  int page(int pool, int column, int position) {
    const auto& table = tables_[pool][column];
    if (position / mk::kTokensPerPage < std::ssize(table)) {
      return table[position / mk::kTokensPerPage];
    }
    fail("a step ran without its page");
    return 0;
  }

  void fail(const char* fault) {
    std::lock_guard lock(mutex_);
    if (!fault_) fault_ = fault, failed_ticket_ = done_ + 1;
  }

  int enqueue(std::function<void()> job) {
    std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    changed_.notify_all();
    return ++queued_;
  }

  const char* wait_for(int ticket) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return done_ >= ticket; });
    return ticket >= failed_ticket_ ? fault_ : nullptr;
  }

  void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return !jobs_.empty(); });
      const auto job = std::move(jobs_.front());
      jobs_.pop_front();
      if (!job) return;
      lock.unlock();
      const std::chrono::microseconds delay(random_() % 8 == 0 ? random_() % 50 : 0);
      std::this_thread::sleep_for(delay);
      job();
      lock.lock();
      ++done_;
      changed_.notify_all();
    }
  }

  // The worker's own. Nothing but the order of the calls protects `results_` and `masks_`, as on a
  // GPU.
  std::minstd_rand random_;
  const int failing_step_;
  const bool sliding_;
  std::vector<MkRow> rows_;
  std::array<int, kRows> accepted_{};
  std::array<std::vector<MkTokenPenalty>, kRows> token_penalties_;
  std::array<std::array<uint32_t, kMaskWords>, kRows> masks_{};
  std::array<std::array<std::vector<int32_t>, kRows>, mk::kMaxCacheGroups> tables_;
  std::array<std::array<MkResult, kRows>, mk::kStepsInFlight> results_{};

  // The caller's own.
  std::array<int, mk::kStepsInFlight> tickets_{};
  int unsampled_ = 0;
  int next_round_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  int queued_ = 0;
  int done_ = 0;
  const char* fault_ = nullptr;
  int failed_ticket_ = 0;

  std::thread worker_;
};

}  // namespace fake
