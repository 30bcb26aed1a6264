// As much of CUDA's language and runtime as the kernel uses, for a host compiler.
#pragma once

#include <math.h>

#include <bit>
#include <utility>

#include "threads.h"

#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

// clang-format off
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct int3 { int x, y, z; };

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T __ldg(const T* at) { return *at; }
template <class T> T __ldcg(const T* at) { return *at; }
template <class T> void __stcg(T* at, std::type_identity_t<T> value) { *at = value; }
template <class T> void atomicAdd(T* at, std::type_identity_t<T> amount) { *at += amount; }
template <class T> void atomicOr(T* at, std::type_identity_t<T> bits) { *at |= bits; }
// clang-format on

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned bytes = 0;
  for (int i = 0; i < 4; ++i)
    bytes |= ((uint64_t(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return bytes;
}
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline long long __float2ll_rn(float value) { return llrintf(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __expf expf
#define __log2f log2f
#define sincospif(x, sine, cosine) (*(sine) = sin(M_PI * (x)), *(cosine) = cos(M_PI * (x)))

inline void __syncwarp() { emulator::exchange(0); }
inline void __syncthreads() { emulator::meet(0, blockDim.x); }
inline void __threadfence_system() {}
inline void __nanosleep(unsigned) { emulator::let_other_warps_run(); }
inline int64_t clock64() { return emulator::rounds << 17; }
inline void __trap() { emulator::trapped = true, emulator::let_other_warps_run(); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return emulator::exchange(value)(lane);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto of = emulator::exchange(vote);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(of(lane)) << lane;
  return votes;
}
inline unsigned __reduce_add_sync(unsigned, unsigned value) {
  const auto of = emulator::exchange(value);
  unsigned sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += of(lane);
  return sum;
}
inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  const auto of = emulator::exchange(value);
  for (int lane = 0; lane < 32; ++lane) value = max(value, of(lane));
  return value;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorLaunchFailure };
enum { cudaEnableDefault, cudaFuncAttributeMaxDynamicSharedMemorySize };
enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE };
enum {
  CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
  CU_TENSOR_MAP_INTERLEAVE_NONE,
  CU_TENSOR_MAP_SWIZZLE_128B,
  CU_TENSOR_MAP_L2_PROMOTION_NONE,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
};
using cudaStream_t = void*;
using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;

// Of three dimensions, of which the first is one line of 128 bytes.
struct CUtensorMap {
  const char* base;
  uint64_t sizes[2], strides[2], box[2];
};

inline CUresult cuTensorMapEncodeTiled(CUtensorMap* map, int, int, void* base,
                                       const cuuint64_t* sizes, const cuuint64_t* strides,
                                       const cuuint32_t* box, const cuuint32_t*, int, int, int,
                                       int) {
  *map = {
      static_cast<char*>(base), {sizes[1], sizes[2]}, {strides[0], strides[1]}, {box[1], box[2]}};
  return CUDA_SUCCESS;
}

inline cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, int, int) {
  *function = reinterpret_cast<void*>(cuTensorMapEncodeTiled);
  return cudaSuccess;
}
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaFuncSetAttribute(auto, int, int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "the emulated launch failed"; }

template <class First, class Second>
cudaError_t cudaLaunchCooperativeKernel(void (*kernel)(First, Second), dim3 grid, dim3 block,
                                        void** arguments, size_t bytes, cudaStream_t) {
  emulator::launch(grid, block, bytes, [&] {
    kernel(*static_cast<First*>(arguments[0]), *static_cast<Second*>(arguments[1]));
  });
  return std::exchange(emulator::trapped, false) ? cudaErrorLaunchFailure : cudaSuccess;
}
