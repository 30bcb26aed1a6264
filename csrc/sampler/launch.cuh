// The shape of the sampler's launch: one cluster a column.
#pragma once

#include <cuda_runtime.h>

#include "sampler/sample.cuh"

namespace mk::sampler {

struct SamplerLaunch : cudaLaunchConfig_t {
  SamplerLaunch(int columns, cudaStream_t on) : cudaLaunchConfig_t{} {
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {kBlocks, 1, 1};
    gridDim = dim3(columns * kBlocks);
    blockDim = dim3(kThreads);
    stream = on;
    attrs = &cluster;
    numAttrs = 1;
  }
  SamplerLaunch(const SamplerLaunch&) = delete;

  cudaLaunchAttribute cluster{};
};

}  // namespace mk::sampler
