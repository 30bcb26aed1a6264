// The C interface of a compiled megakernel: one forward pass for the batch now on the device.
#pragma once

extern "C" {

struct MkForward {
  void* context;
  // Queues a pass on a CUDA stream, and returns a cudaError_t. Column `row + draft_index * rows`
  // holds the token `draft_index` places after that row's own, for `draft_index` below `positions`.
  // A column whose position is negative is idle, and the row's later ones must be too.
  int (*launch)(void* context, int rows, int positions, void* stream);
  // Null, or the wait that timed out. It reads host memory only, so it works after a trap.
  const char* (*fault)(void* context);
};
}
