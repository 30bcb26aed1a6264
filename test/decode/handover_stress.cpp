// Drives the decode thread through seeded random schedules. Built with a sanitizer.
#include <cstdio>
#include <cstdlib>

#include "fake_device.h"
#include "service/decode_thread.h"

namespace {

constexpr int kPoolPages = 1000;

// With a draft model, masked rows draft too.
mk::DeviceLimits limits(bool has_draft_model) {
  return {fake::kRows, fake::kVocabulary, fake::kTablePages, {kPoolPages, kPoolPages},
          4,           has_draft_model};
}

class Schedule {
 public:
  explicit Schedule(unsigned seed)
      : seed_(seed),
        random_(seed),
        failing_step_(seed % 4 == 0 ? below(100) : -1),
        device_(seed, failing_step_, true),
        thread_(device_.table, limits(seed % 2)) {}

  // It ends with the thread running, so that closing a busy thread is covered too.
  long run() {
    try {
      change_batch();
      for (int action = 0; action < 200; ++action) act();
    } catch (const mk::DeviceFault& fault) {
      expect(failing_step_ >= 0 && fault.what() == std::string("the planted fault"), fault.what());
    }
    return tokens_;
  }

 private:
  int below(int bound) { return random_() % bound; }

  void expect(bool suppresses, const char* problem) const {
    if (suppresses) return;
    std::printf("seed %u: %s\n", seed_, problem);
    std::exit(1);
  }

  void act() {
    const int choice = below(10);
    if (choice == 0) {
      take(thread_.park());
      expect(device_.idle(), "the device is busy after park");
      change_batch();
    } else if (choice < 4) {
      const int row = below(rows_.size());
      const mk::Pages granted{{{below(kPoolPages)}, {below(kPoolPages)}}};
      for (int pool : {0, 1}) pages_[row][pool].push_back(granted[pool][0]);
      thread_.grant(row, granted);
    } else {
      take(thread_.poll(std::chrono::microseconds(below(200))));
      send_masks();
    }
  }

  // Some are late, and so miss a park.
  void send_masks() {
    for (int index = 0; index < std::ssize(rows_); ++index) {
      mk::Mask& mask = masks_[index];
      if (!rows_[index].masked || !mask.empty() || below(8) == 0) continue;
      const bool allows_all = below(4) == 0;
      for (int word = 0; word < fake::kMaskWords; ++word)
        mask.push_back(allows_all ? ~0u : random_() | 1);
      thread_.allow(index, allows_all ? mk::Mask{} : mask);
    }
  }

  void change_batch() {
    rows_.resize(1 + below(fake::kRows));
    pages_.resize(rows_.size());
    masks_.assign(rows_.size(), {});
    for (int index = 0; index < std::ssize(rows_); ++index) {
      MkRow& row = rows_[index];
      if (row.position < row.end_position) continue;
      row.token = below(fake::kVocabulary);
      row.position = below(mk::kTokensPerPage);
      row.end_position = row.position + 1 + below(150);
      row.stop_count = below(2);
      row.stop_tokens[0] = below(fake::kVocabulary);
      row.masked = seed_ % 3 > 0 && below(3) == 0;
      row.has_penalties = below(2);
      row.repetition_penalty = 1;
      pages_[index] = {{{below(kPoolPages)}, {below(kPoolPages)}}};
    }
    std::vector<mk::Entry> entries;
    for (const MkRow& row : rows_) {
      entries.push_back({row, pages_[entries.size()], {{1, 1, 0}}});
      entries.back().history.assign(row.position + 1, row.token);
    }
    thread_.resume(entries, nullptr);
    for (int index = 0; index < std::ssize(rows_); ++index) thread_.limit_draft(index, below(4));
  }

  void take(const std::vector<mk::Token>& tokens) {
    for (const auto& [index, result, score_count, draft_index] : tokens) {
      MkRow& row = rows_.at(index);
      expect(row.position < row.end_position, "a row went on after its end");
      const int entry = row.position++ / mk::kTokensPerPage;
      const auto& [full, sliding] = pages_[index];
      row.token = fake::next_token(row.token, row.position - 1, full.at(entry), sliding.at(entry));
      if (row.masked) {
        expect(!masks_[index].empty(), "a token was drawn without its mask");
        row.token = fake::first_allowed(row.token, masks_[index].data());
        masks_[index].clear();
      }
      expect(result.token == row.token && result.logprob == -row.position, "a token is wrong");
      if (row.stop_count > 0 && row.token == row.stop_tokens[0]) row.end_position = row.position;
      ++tokens_;
    }
  }

  const unsigned seed_;
  std::mt19937 random_;
  const int failing_step_;
  fake::Device device_;
  mk::DecodeThread thread_;
  std::vector<MkRow> rows_;
  std::vector<mk::Pages> pages_;
  std::vector<mk::Mask> masks_;
  long tokens_ = 0;
};

}  // namespace

int main() {
  long tokens = 0;
  for (unsigned seed = 0; seed < 60; ++seed) tokens += Schedule(seed).run();
  std::printf("%ld\n", tokens);
}
