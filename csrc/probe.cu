// Compiled before a model is downloaded, to learn in seconds whether the compilers work together.

#include <cooperative_groups.h>
#include <cuda_bf16.h>

#include <concepts>

__global__ void probe(__nv_bfloat16* values) {
  static_assert(std::integral<int>);
  asm volatile("wgmma.fence.sync.aligned;");
  values[cooperative_groups::this_thread_block().thread_rank()] = __float2bfloat16(1.0f);
}
