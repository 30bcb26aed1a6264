// The real MkDevice: a plain step is a forward pass and one sampler launch.
// Built with -DMK_VOCABULARY.
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <string>

#include "sampler/draft_model.cuh"
#include "sampler/launch.cuh"
#include "sampler/logits_processors.cuh"
#include "sampler/prompt_lookup.cuh"
#include "sampler/sample.cuh"
#include "service/device.h"
#include "service/forward.h"

namespace mk::sampler {
namespace {

constexpr int kMaskWords = ceil_div(MK_VOCABULARY, kMaskBits);

__global__ void place_rows(const DraftBatch all) {
  all.tokens[blockIdx.x] = all.rows[blockIdx.x].token;
  all.positions[blockIdx.x] = all.rows[blockIdx.x].position;
}

// What the megakernel owns.
struct Binding {
  MkForward forward;
  int32_t* tokens;
  int32_t* positions;
  int32_t* page_tables;  // [cache group, column, entry]
  float* logits;
  int columns;
  int table_pages;
  int max_positions;
  int gpu;
};

class CudaDevice {
 public:
  CudaDevice(const Binding& binding, const MkDraftModel* draft_model)
      : binding_(binding),
        rows_(device_memory<MkRow>(binding.columns)),
        staged_rows_(pinned_memory<MkRow>(binding.columns)),
        staged_tables_(pinned_memory<int32_t>(table_offset(kMaxCacheGroups, 0))),
        results_(pinned_memory<MkResult>(kStepsInFlight * binding.columns)),
        token_penalties_(device_memory<MkTokenPenalty>(MK_VOCABULARY)),
        states_(device_memory<TokenState>(size_t(binding.columns) * MK_VOCABULARY)),
        masks_(pinned_memory<uint32_t>(size_t(binding.columns) * kMaskWords)),
        histories_(
            device_memory<int32_t>(drafts() ? size_t(binding.columns) * history_length() : 1)),
        draft_tokens_(device_memory<int32_t>(binding.columns)),
        step_done_{untimed_event(), untimed_event()} {
    const auto kernel = sample<MK_VOCABULARY>;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    const SamplerLaunch launch(1, nullptr);
    int clusters = 0;
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &launch));
    if (clusters == 0) throw std::runtime_error("no cluster of 16 blocks fits");
    if (draft_model) {
      drafter_ = std::make_unique<DraftModel<MK_VOCABULARY>>(*draft_model);
    } else if (drafts()) {
      drafter_ = std::make_unique<PromptLookup>();
    }
  }

  MkDevice table{this,
                 guarded<&CudaDevice::load_rows>,
                 guarded<&CudaDevice::write_penalties>,
                 guarded<&CudaDevice::write_history>,
                 guarded<&CudaDevice::write_pages>,
                 guarded<&CudaDevice::write_mask>,
                 guarded<&CudaDevice::queue_forward>,
                 guarded<&CudaDevice::queue_sampler>,
                 guarded<&CudaDevice::await_step>,
                 guarded<&CudaDevice::queue_catch_up>,
                 guarded<&CudaDevice::finish>};

 private:
  void load_rows(const MkRow* rows, int count, void* stream) {
    check(cudaSetDevice(binding_.gpu));
    stream_ = static_cast<cudaStream_t>(stream);
    processes_logits_ = scores_ = false;
    for (int index = 0; index < count; ++index) {
      const MkRow& row = rows[index];
      processes_logits_ |=
          row.masked || row.has_penalties || row.position + 1 < row.suppressed_until;
      scores_ |= row.scored_count > 0;
      if (row.masked) write_mask(index, nullptr);
    }
    if (drafter_) drafter_->start_batch(rows, count);
    if (count == 0) return;
    upload(rows, count, staged_rows_.get(), rows_.get());
    place_rows<<<count, 1, 0, stream_>>>(batch());
    check(cudaGetLastError());
  }

  // A copy from pageable memory has left its source when the call returns.
  void write_penalties(int row, const MkTokenPenalty* token_penalties, int count) {
    TokenState* states = states_.get() + size_t(row) * MK_VOCABULARY;
    check(cudaMemsetAsync(states, 0, MK_VOCABULARY * sizeof(TokenState), stream_));
    if (count == 0) return;
    check(cudaMemcpyAsync(token_penalties_.get(), token_penalties, count * sizeof(MkTokenPenalty),
                          cudaMemcpyHostToDevice, stream_));
    spread_penalties<<<ceil_div(count, kProcessorThreads), kProcessorThreads, 0, stream_>>>(
        token_penalties_.get(), count, states);
    check(cudaGetLastError());
  }

  void write_history(int row, const int32_t* tokens, int count) {
    check(cudaMemcpyAsync(&histories_[size_t(row) * history_length()], tokens,
                          count * sizeof *tokens, cudaMemcpyHostToDevice, stream_));
  }

  // Each entry has a staging place of its own, so a later grant never overwrites a queued one.
  void write_pages(int pool, int row, int first, const int32_t* pages, int count) {
    const size_t offset = table_offset(pool, row) + first;
    upload(pages, count, &staged_tables_[offset], binding_.page_tables + offset);
  }

  void write_mask(int row, const uint32_t* words) {
    uint32_t* mask = &masks_[size_t(row) * kMaskWords];
    if (words) {
      std::copy_n(words, kMaskWords, mask);
    } else {
      std::fill_n(mask, kMaskWords, ~0u);
    }
  }

  void queue_forward(MkStep step) {
    if (drafter_) drafter_->queue_drafts(batch(), step, stream_);
    const MkForward& forward = binding_.forward;
    check(cudaError_t(forward.launch(forward.context, step.rows, step.positions, stream_)));
  }

  void queue_sampler(int slot, MkStep step, int first_round, int end_round) {
    if (drafter_ && first_round == 0)
      drafter_->queue_before_sampler(batch(), step, binding_.logits, results_of(slot), stream_);
    for (int first = first_round * step.rows; first < end_round * step.rows; first += step.rows) {
      float* logits = binding_.logits + size_t(first) * MK_VOCABULARY;
      queue_round({batch(), first, logits, results_of(slot) + first, drafts()}, step.rows);
    }
    check(cudaEventRecord(step_done_[slot].get(), stream_));
  }

  void queue_round(const Round& round, int rows) {
    if (processes_logits_) {
      const dim3 grid(ceil_div(MK_VOCABULARY, kProcessorTokens), rows);
      process_logits<MK_VOCABULARY>
          <<<grid, kProcessorThreads, 0, stream_>>>(round, masks_.get(), states_.get());
      check(cudaGetLastError());
    }
    const SamplerLaunch launch(rows, stream_);
    check(cudaLaunchKernelEx(&launch, sample<MK_VOCABULARY>, round));
    if (scores_) {
      score<MK_VOCABULARY><<<rows, kMaxScoredTokens, 0, stream_>>>(round);
      check(cudaGetLastError());
    }
  }

  void await_step(int slot, const MkResult** results) {
    check(cudaEventSynchronize(step_done_[slot].get()));
    if (forward_fault()) throw std::runtime_error("its results are void");
    *results = results_of(slot);
  }

  void queue_catch_up(const uint8_t* kept) {
    if (drafter_) drafter_->queue_catch_up(batch(), kept, stream_);
  }

  void finish() { check(cudaStreamSynchronize(stream_)); }

  template <class T>
  void upload(const T* values, int count, T* staging, T* destination) {
    std::copy_n(values, count, staging);
    check(cudaMemcpyAsync(destination, staging, count * sizeof(T), cudaMemcpyDefault, stream_));
  }

  bool drafts() const { return binding_.max_positions > 1; }
  int history_length() const { return binding_.table_pages * kTokensPerPage + 1; }
  DraftBatch batch() const {
    return {rows_.get(),      binding_.tokens,  binding_.positions,
            histories_.get(), history_length(), draft_tokens_.get()};
  }
  size_t table_offset(int pool, int row) const {
    return (size_t(pool) * binding_.columns + row) * binding_.table_pages;
  }
  MkResult* results_of(int slot) const { return &results_[slot * binding_.columns]; }
  const char* forward_fault() const {
    const char* fault = binding_.forward.fault(binding_.forward.context);
    return fault || !drafter_ ? fault : drafter_->fault();
  }

  // A method as a function of the table, which no exception may leave.
  template <auto method, class... Arguments>
  static const char* guarded(void* context, Arguments... arguments) {
    CudaDevice& self = *static_cast<CudaDevice*>(context);
    try {
      (self.*method)(arguments...);
      return nullptr;
    } catch (const std::exception& error) {
      self.fault_ = std::string("A decode step failed on the GPU (") + error.what() + ")";
      if (const char* cause = self.forward_fault()) self.fault_ += std::string(": ") + cause;
      return self.fault_.c_str();
    }
  }

  const Binding binding_;
  Memory<MkRow> rows_;
  Memory<MkRow> staged_rows_;
  Memory<int32_t> staged_tables_;
  Memory<MkResult> results_;
  Memory<MkTokenPenalty> token_penalties_;
  Memory<TokenState> states_;
  Memory<uint32_t> masks_;
  Memory<int32_t> histories_;
  Memory<int32_t> draft_tokens_;
  std::array<Event, kStepsInFlight> step_done_;
  std::unique_ptr<Drafter> drafter_;
  cudaStream_t stream_ = nullptr;
  bool processes_logits_ = false;
  bool scores_ = false;
  std::string fault_;
};

}  // namespace
}  // namespace mk::sampler

// Sets `table` and returns null, or returns why it could not. `draft_model` may be null.
extern "C" const char* mk_open_device(const MkForward* forward, int32_t* tokens, int32_t* positions,
                                      int32_t* page_tables, float* logits, int columns,
                                      int table_pages, int max_positions, int gpu,
                                      const MkDraftModel* draft_model, MkDevice** table) {
  using namespace mk::sampler;
  static thread_local std::string failure;
  try {
    check(cudaSetDevice(gpu));
    const Binding binding{*forward, tokens,      positions,     page_tables, logits,
                          columns,  table_pages, max_positions, gpu};
    *table = &(new CudaDevice(binding, draft_model))->table;
    return nullptr;
  } catch (const std::exception& error) {
    failure = error.what();
    return failure.c_str();
  }
}

extern "C" void mk_close_device(MkDevice* table) {
  delete static_cast<mk::sampler::CudaDevice*>(table->context);
}
