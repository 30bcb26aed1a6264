// The parts of CUDA's runtime that csrc/sampler uses. Everything runs at once, in the caller.
// Blocks run one after the other, so shared memory can be static, and a cluster is one block.
#pragma once

#include <cuda_runtime.h>

#include <cstdlib>

#undef __shared__
#define __shared__ static

// clang-format off
template <class T> void atomicMax(T* at, T value) { *at = max(*at, value); }
template <class T> void atomicAnd(T* at, T bits) { *at &= bits; }
// clang-format on
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
#define __logf logf

inline int reduce_warp(int value, auto combine) {
  const auto of = emulator::exchange(value);
  int all = of(0);
  for (int lane = 1; lane < 32; ++lane) all = combine(all, of(lane));
  return all;
}
inline int __reduce_max_sync(unsigned, int value) { return reduce_warp(value, max<int>); }
inline int __reduce_min_sync(unsigned, int value) { return reduce_warp(value, min<int>); }
inline int __reduce_add_sync(unsigned, int value) { return reduce_warp(value, std::plus<>()); }
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }

namespace emulator {

// Stands for `kernel<<<grid, block, 0, stream>>>`, and takes the kernel's arguments next.
inline auto configure(auto kernel, dim3 grid, dim3 block, int, cudaStream_t) {
  return [=](auto... arguments) {
    for (unsigned i = 0; i < grid.x * grid.y; ++i) {
      blockIdx = dim3(i % grid.x, i / grid.x);
      if (block.x % kLanes == 0) {
        launch(1, block, 0, [&] { kernel(arguments...); }, blockIdx);
      } else {  // These kernels' threads do not talk to each other.
        for (threadIdx.x = 0; threadIdx.x < block.x; ++threadIdx.x) kernel(arguments...);
      }
    }
  };
}

}  // namespace emulator

enum {
  cudaLaunchAttributeClusterDimension,
  cudaFuncAttributeNonPortableClusterSizeAllowed,
  cudaHostAllocMapped,
  cudaEventDisableTiming,
  cudaMemcpyHostToDevice,
  cudaMemcpyDefault
};
struct cudaLaunchAttribute {
  int id;
  struct {
    dim3 clusterDim;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  int numAttrs;
};
struct CUevent_st;
using cudaEvent_t = CUevent_st*;

inline cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* launch, auto kernel, auto round) {
  emulator::configure(kernel, launch->gridDim, launch->blockDim, 0, nullptr)(round);
  return cudaSuccess;
}
inline cudaError_t cudaGetLastError() {
  return std::exchange(emulator::trapped, false) ? cudaErrorLaunchFailure : cudaSuccess;
}
inline cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, auto, auto) {
  return *clusters = 1, cudaSuccess;
}

// New memory is all ones, so that using it before it is written shows.
template <class T>
cudaError_t cudaMalloc(T** memory, size_t bytes) {
  return *memory = static_cast<T*>(std::memset(std::malloc(bytes), -1, bytes)), cudaSuccess;
}
inline cudaError_t cudaHostAlloc(auto memory, size_t bytes, int) {
  return cudaMalloc(memory, bytes);
}
inline cudaError_t cudaFree(void* memory) { return std::free(memory), cudaSuccess; }
inline cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }
inline cudaError_t cudaMemset(void* at, int byte, size_t bytes) {
  return std::memset(at, byte, bytes), cudaSuccess;
}
inline cudaError_t cudaMemsetAsync(void* at, int byte, size_t bytes, cudaStream_t) {
  return cudaMemset(at, byte, bytes);
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, cudaStream_t) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int) {
  return *event = nullptr, cudaSuccess;
}
inline cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
