// A cluster of one block.
#pragma once

#include <cuda_runtime.h>

namespace cooperative_groups {

struct this_cluster {
  void sync() const { __syncthreads(); }
  int block_rank() const { return 0; }
  auto* map_shared_rank(auto* address, int) const { return address; }
};

}  // namespace cooperative_groups
