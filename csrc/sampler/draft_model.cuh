// Drafts with a draft model, which is a megakernel of its own, and by prompt lookup where that has
// a long match. mk_runtime/speculative/draft_model.py is the host's side.
//
// A step's first pass catches up with the tokens of the step before, and gives the first guess.
// Each further guess takes one more pass.
#pragma once

#include <algorithm>
#include <optional>

#include "sampler/draft_inputs.cuh"
#include "sampler/launch.cuh"
#include "sampler/simulation.cuh"

namespace mk::sampler {

template <int kVocabulary>
class DraftModel : public Drafter {
 public:
  explicit DraftModel(const MkDraftModel& model) : model_{model}, forward_(*model.forward) {
    check(cudaMemset(chains_.get(), 0, sizeof(Chains)));
  }

  void start_batch(const MkRow* rows, int count) override {
    last_.reset();
    users_ = 0;
    for (int row = 0; row < count; ++row)
      users_ |= uint32_t(rows[row].uses_draft_model != 0) << row;
  }

  void queue_drafts(const DraftBatch& batch, MkStep step, cudaStream_t on) override {
    if (users_ == 0) return lookup_.queue_drafts(batch, step, on);
    lookup_.queue_search(batch, step, on);
    if (last_) {
      queue_accepted(batch, *last_, true, on);
    } else {
      place_first_entries<<<step.rows, kInputThreads, 0, on>>>(batch, model_, chains_.get());
      queue_pass(step.rows, 1, on);
    }
    start_chains<<<dim3(kCopyBlocks, step.rows), kInputThreads, 0, on>>>(
        batch, model_, chains_.get(), lookup_.matches(), kVocabulary);
    lookup_.queue_placing(batch, step, on);
    for (int index = 0; index < passes(step); ++index) {
      if (index > 0) queue_pass(step.rows, 1, on);
      queue_guess(batch, step, index, on);
    }
  }

  void queue_before_sampler(const DraftBatch& batch, MkStep step, float* logits,
                            const MkResult* results, cudaStream_t on) override {
    if (users_ == 0) return;
    last_ = {step.rows, step.positions, results, {}};
    std::ranges::fill(last_->kept, step.positions);
    if (model_.simulated_hundredths == 0) return;
    steer<<<1, step.rows * step.positions, 0, on>>>(batch, logits, kVocabulary,
                                                    model_.simulated_hundredths);
    check(cudaGetLastError());
  }

  void queue_catch_up(const DraftBatch& batch, const uint8_t* kept, cudaStream_t on) override {
    if (!last_) return;
    std::copy_n(kept, last_->rows, last_->kept);
    queue_accepted(batch, *last_, false, on);
  }

  const char* fault() const override { return forward_.fault(forward_.context); }

 private:
  int passes(MkStep step) const {
    int most = 1;
    for (int row = 0; row < step.rows; ++row)
      if (users_ >> row & 1) most = std::max<int>(most, step.drafts[row]);
    return most;
  }

  void queue_accepted(const DraftBatch& batch, const LastStep& last, bool goes_on,
                      cudaStream_t on) {
    place_accepted<<<last.rows * last.positions, kInputThreads, 0, on>>>(
        batch, model_, chains_.get(), last, goes_on);
    queue_pass(last.rows, last.positions, on);
  }

  void queue_pass(int rows, int positions, cudaStream_t on) {
    check(cudaGetLastError());
    check(cudaError_t(forward_.launch(forward_.context, rows, positions, on)));
  }

  // The sampler gives a guess the noise that the target's draw will have, so that the two agree
  // wherever their distributions do.
  void queue_guess(const DraftBatch& batch, MkStep step, int index, cudaStream_t on) {
    Chains* chains = chains_.get();
    const DraftBatch guessing{batch.rows, chains->tokens, chains->positions};
    const Round round{guessing, 0, model_.logits, chains->results, false};
    const SamplerLaunch launch(step.rows, on);
    check(cudaLaunchKernelEx(&launch, sample<kVocabulary>, round));
    place_guesses<<<step.rows, kInputThreads, 0, on>>>(batch, model_, chains, step, index);
    check(cudaGetLastError());
  }

  const Inputs model_;
  const MkForward forward_;
  PromptLookup lookup_;
  Memory<Chains> chains_ = device_memory<Chains>(1);
  uint32_t users_ = 0;  // A bit for each row that uses the model.
  std::optional<LastStep> last_;
};

}  // namespace mk::sampler
