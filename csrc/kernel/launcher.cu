// The host side of one compiled width of the kernel, as a C interface.
#include <cuda_runtime.h>

#include <array>
#include <cstdio>
#include <utility>

#include "kernel/interpreter.cuh"
#include "service/forward.h"

namespace mk {
namespace {

static_assert(kWarps <= kFaultsPerSm);

// Launchers form a chain from the narrowest schedule to the widest.
struct Launcher {
  MkForward forward;
  const MkForward* wider;
  Step step;
  TensorMaps maps;
  int sms;
  char message[200];
};

using Sizes = std::array<cuuint32_t, 2>;

// The innermost dimension is one line. The arguments describe the other two.
cudaError_t make_map(CUtensorMap& map, const void* base, Sizes sizes, Sizes strides, Sizes box) {
  if (sizes[0] == 0) return cudaSuccess;  // a pool without layers
  void* encode;
  if (auto error = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000,
                                                    cudaEnableDefault))
    return error;
  const cuuint64_t all_sizes[] = {kLineValues, sizes[0], sizes[1]},
                   byte_strides[] = {strides[0], strides[1]};
  const cuuint32_t box_sizes[] = {kLineValues, box[0], box[1]}, steps[] = {1, 1, 1};
  const CUresult result = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, const_cast<void*>(base), all_sizes, byte_strides,
      box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t make_maps(TensorMaps& maps, const Step& step) {
  constexpr cuuint32_t kHeadLines = kKvHeadBytes * kTokensPerLine / kLineBytes;
  for (int group = 0; group < kCacheGroups; ++group) {
    const cuuint32_t rows = step.pools[group].rows / kTokensPerLine;
    if (auto error = make_map(maps.pools[group], step.pools[group].base, {rows, kHeadLines},
                              {kHeadLines * kLineBytes, kLineBytes},
                              {kBoxTokens / kTokensPerLine, kHeadLines}))
      return error;
  }
  for (int i = 0; i < kWeightMaps; ++i)
    if (auto error = make_map(maps.weights[i], step.weights_base, {kTileRows, INT32_MAX},
                              {kRowLinesOfMap[i] * kLineBytes, kLineBytes},
                              {kTileRows, kChunkLinesOfMap[i]}))
      return error;
  return cudaSuccess;
}

int launch(void* context, int rows, int positions, void* stream) {
  Launcher& self = *static_cast<Launcher*>(context);
  if (rows * positions > kColumns || positions > kMaxPositions)
    return self.wider ? self.wider->launch(self.wider->context, rows, positions, stream)
                      : cudaErrorInvalidValue;
  self.step.rows = rows, self.step.columns = rows * positions;
  void* arguments[] = {&self.step, &self.maps};
  const cudaError_t error =
      cudaLaunchCooperativeKernel(decode_step, self.sms, 32 * kWarps, arguments, kSharedBytes,
                                  static_cast<cudaStream_t>(stream));
  if (error == cudaSuccess) std::swap(self.step.bank, self.step.next_bank);
  return error;
}

// Counters are numbered in the order of the forward pass, so the lowest stuck one is the cause.
const char* fault(void* context) {
  Launcher& self = *static_cast<Launcher*>(context);
  const Fault *faults = self.step.faults, *cause = nullptr;
  for (const Fault* at = faults; at < faults + self.sms * kFaultsPerSm; ++at)
    if (at->raised && (!cause || unsigned(at->counter) < unsigned(cause->counter))) cause = at;
  if (!cause) return nullptr;
  const int sm = (cause - faults) / kFaultsPerSm, warp = (cause - faults) % kFaultsPerSm;
  if (cause->counter == kNoCounter)
    snprintf(self.message, sizeof self.message,
             "SM %d, warp %d timed out on a barrier in shared memory", sm, warp);
  else
    snprintf(self.message, sizeof self.message,
             "SM %d, task %d timed out on counter %d, which reached %d of %d", sm, cause->task,
             cause->counter, cause->seen, cause->wanted);
  return self.message;
}

}  // namespace
}  // namespace mk

#define MK_EXPORT extern "C" __attribute__((visibility("default")))

// Returns a cudaError_t.
MK_EXPORT int mk_open(const mk::Step* step, int device, int sms, const MkForward* wider,
                      MkForward** opened) {
  using namespace mk;
  TensorMaps maps{};
  if (auto error = cudaSetDevice(device)) return error;
  if (auto error = cudaFuncSetAttribute(decode_step, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        kSharedBytes))
    return error;
  if (auto error = make_maps(maps, *step)) return error;
  auto* launcher = new Launcher{{nullptr, launch, fault}, wider, *step, maps, sms, {}};
  launcher->forward.context = launcher;
  *opened = &launcher->forward;
  return cudaSuccess;
}

MK_EXPORT void mk_close(MkForward* opened) { delete static_cast<mk::Launcher*>(opened->context); }

MK_EXPORT const char* mk_error_text(int error) { return cudaGetErrorString(cudaError_t(error)); }
