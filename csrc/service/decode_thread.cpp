#include "service/decode_thread.h"

#include <utility>

namespace mk {

DecodeThread::DecodeThread(const MkDevice& device, const DeviceLimits& limits)
    : device_(device), limits_(limits), thread_([this] { run(); }) {}

void DecodeThread::resume(std::vector<Entry> entries, void* stream) {
  Batch batch(limits_, std::move(entries));
  Lock lock(mutex_);
  throw_if_faulted();
  if (closed_) throw std::logic_error("The decoder is closed.");
  if (running_) throw std::logic_error("The decoder must be parked before it resumes.");
  batch_ = std::move(batch);
  stream_ = stream;
  running_ = true;
  parking_ = false;
  orders_.notify_one();
}

void DecodeThread::grant(int row, Pages pages) {
  Lock lock(mutex_);
  batch_.grant(row, std::move(pages));
  orders_.notify_one();
}

void DecodeThread::allow(int row, Mask mask) {
  Lock lock(mutex_);
  batch_.allow(row, std::move(mask));
  orders_.notify_one();
}

void DecodeThread::limit_draft(int row, int tokens) {
  Lock lock(mutex_);
  batch_.limit_draft(row, tokens);
}

std::vector<Token> DecodeThread::poll(std::chrono::duration<double> timeout) {
  // The clock overflows on an endless timeout.
  if (constexpr std::chrono::years longest(1); timeout > longest) timeout = longest;
  Lock lock(mutex_);
  const auto has_logged = [&] { return !tokens_.empty() || fault_ || closed_; };
  if (timeout.count() > 0) reports_.wait_for(lock, timeout, has_logged);
  if (tokens_.empty()) throw_if_faulted();
  return std::exchange(tokens_, {});
}

std::vector<Token> DecodeThread::park() {
  Lock lock(mutex_);
  parking_ = true;
  orders_.notify_one();
  reports_.wait(lock, [&] { return !running_; });
  throw_if_faulted();
  return std::exchange(tokens_, {});
}

void DecodeThread::close() {
  Lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  parking_ = true;
  orders_.notify_one();
  reports_.notify_all();
  lock.unlock();
  thread_.join();
}

void DecodeThread::throw_if_faulted() const {
  if (fault_) throw DeviceFault(*fault_);
}

// Everything below runs on the thread.

void DecodeThread::run() {
  Lock lock(mutex_);
  while (true) {
    orders_.wait(lock, [&] { return running_ || closed_; });
    if (!running_) return;
    try {
      decode_batch(lock);
    } catch (const std::exception& error) {
      fault_ = error.what();
    }
    running_ = false;
    reports_.notify_all();
  }
}

void DecodeThread::decode_batch(Lock& lock) {
  load_batch(lock);
  std::optional<MkStep> unsampled;  // A forward pass whose sampler is not all queued yet.
  while (true) {
    const auto next = parking_ || unsampled ? std::nullopt : batch_.next_step();
    if (next && batch_.steps_in_flight() < kStepsInFlight) {
      queue_forward(lock, *next);
      unsampled = next;
    } else if (unsampled &&
               (batch_.has_masks() || (parking_ && batch_.samplers_in_flight() == 0))) {
      // Whoever parks sends no more masks. A row without one repeats this step when it resumes.
      if (queue_rounds(lock, *unsampled)) {
        unsampled.reset();
      } else {
        read_rounds(lock);  // A masked row's next mask depends on these tokens.
      }
    } else if (batch_.samplers_in_flight() > 0) {
      read_rounds(lock);
    } else if (parking_) {
      break;
    } else {
      orders_.wait(lock);  // For a page or a mask, or for `park` once every row has ended.
    }
  }
  if (limits_.has_draft_model) call(lock, device_.queue_catch_up, batch_.kept().data());
  call(lock, device_.finish);
}

void DecodeThread::load_batch(Lock& lock) {
  const std::vector<MkRow>& rows = batch_.rows();
  call(lock, device_.load_rows, rows.data(), int(rows.size()), stream_);
  for (int row = 0; row < std::ssize(rows); ++row) {
    const TokenPenalties& token_penalties = batch_.token_penalties(row);
    if (rows[row].has_penalties)
      call(lock, device_.write_penalties, row, token_penalties.data(), int(token_penalties.size()));
    if (limits_.positions == 1) continue;
    call(lock, device_.write_history, row, batch_.history(row).data(), rows[row].position + 1);
  }
}

void DecodeThread::queue_forward(Lock& lock, MkStep step) {
  for (const auto& [pool, row, first, pages] : batch_.take_page_writes()) {
    call(lock, device_.write_pages, pool, row, first, pages.data(), int(pages.size()));
  }
  batch_.queue_forward(step);
  call(lock, device_.queue_forward, step);
}

// Returns whether they were the step's last.
bool DecodeThread::queue_rounds(Lock& lock, MkStep step) {
  const auto [slot, first, end] = batch_.queue_rounds(!parking_);
  for (const auto& [row, mask] : batch_.take_masks()) {
    call(lock, device_.write_mask, row, mask.empty() ? nullptr : mask.data());
  }
  call(lock, device_.queue_sampler, slot, step, first, end);
  return end == step.positions;
}

void DecodeThread::read_rounds(Lock& lock) {
  const MkResult* results = nullptr;
  call(lock, device_.await_step, batch_.oldest_slot(), &results);
  batch_.read_rounds(results, tokens_);
  reports_.notify_all();
}

template <class Function, class... Arguments>
void DecodeThread::call(Lock& lock, Function function, Arguments... arguments) {
  lock.unlock();
  const char* fault = function(device_.context, arguments...);
  lock.lock();
  if (fault) throw DeviceFault(fault);
}

}  // namespace mk
