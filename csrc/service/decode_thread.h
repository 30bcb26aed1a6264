// Keeps a device decoding between `resume` and `park`. It never takes the GIL.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "service/batch.h"
#include "service/device.h"

namespace mk {

struct DeviceFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The methods are those of `Decoder` in mk_runtime/decode/interface.py. A fault is final: once the
// tokens from before it have been polled, `resume`, `poll` and `park` all throw it.
class DecodeThread {
 public:
  DecodeThread(const MkDevice& device, const DeviceLimits& limits);
  ~DecodeThread() { close(); }

  void resume(std::vector<Entry> entries, void* stream);
  void grant(int row, Pages pages);
  void allow(int row, Mask mask);
  void limit_draft(int row, int tokens);
  std::vector<Token> poll(std::chrono::duration<double> timeout);
  std::vector<Token> park();
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;

  void run();
  void decode_batch(Lock& lock);
  void load_batch(Lock& lock);
  void queue_forward(Lock& lock, MkStep step);
  bool queue_rounds(Lock& lock, MkStep step);
  void read_rounds(Lock& lock);
  template <class Function, class... Arguments>
  void call(Lock& lock, Function function, Arguments... arguments);
  void throw_if_faulted() const;

  const MkDevice device_;
  const DeviceLimits limits_;

  std::mutex mutex_;  // Guards all below. Never held across a call to the device.
  std::condition_variable orders_;
  std::condition_variable reports_;
  Batch batch_;
  void* stream_ = nullptr;
  std::vector<Token> tokens_;
  std::optional<std::string> fault_;
  bool running_ = false;  // Set by `resume`. Cleared by the thread, once the device is idle.
  bool parking_ = false;
  bool closed_ = false;

  std::thread thread_;  // Last, so that it starts after the rest exists.
};

}  // namespace mk
