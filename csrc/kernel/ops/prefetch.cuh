// Names the start of an owner's rows of `down`, which the producer fetches into L2 whenever the
// ring is full. A dense sequential block waits longer for attention than the ring lasts.
#pragma once

#include "kernel/roles.cuh"

namespace mk::prefetch {

constexpr int kMostLines = 64 * 1024 / kLineBytes;

MK_DEVICE void plan(Planner& planner) {
  const Matrix down = planner.layer.down;
  const int tile_lines = kTileRows * down.depth * (down.scales ? 1 : 2) / kLineBytes;
  planner.emit(true, 0, [&](Job& job) {
    job.lines = {down.first_line + planner.task.first * tile_lines, min(tile_lines, kMostLines)};
  });
}

}  // namespace mk::prefetch
