// CUDA memory and events that free themselves.
#pragma once

#include <memory>
#include <stdexcept>

namespace mk::sampler {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
using Memory = std::unique_ptr<T[], cudaError_t (*)(void*)>;
using Event = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;

template <class T>
Memory<T> device_memory(size_t count) {
  T* memory;
  check(cudaMalloc(&memory, count * sizeof(T)));
  return {memory, cudaFree};
}

// With unified addressing, a kernel reaches this memory through the same pointer.
template <class T>
Memory<T> pinned_memory(size_t count) {
  T* memory;
  check(cudaHostAlloc(&memory, count * sizeof(T), cudaHostAllocMapped));
  return {memory, cudaFreeHost};
}

inline Event untimed_event() {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return {event, cudaEventDestroy};
}

}  // namespace mk::sampler
