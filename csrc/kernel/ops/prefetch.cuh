// Names rows of the coming weights, which the producer fetches into L2 whenever it has to wait.
//
// The hand-offs of a sequential block last longer than the ring does. Only every second row is
// fetched, so that memory stays busy when their turn comes.
#pragma once

#include "kernel/roles.cuh"

namespace mk::prefetch {

MK_DEVICE void plan(Planner& planner) {
  const Task& task = planner.task;
  const Matrix& weights = Op(task.parts) == Op::kQkv ? planner.layer.qkv : planner.layer.gate_up;
  const int row_lines = weights.depth * (is_fp8(weights) ? 1 : 2) / kLineBytes;
  const int end_row = (task.first + task.tiles) * kTileRows;
  planner.emit(true, 0, [&](Job& job) {
    job.rows = {weights.first_line + end_row * row_lines, row_lines, task.tiles * kTileRows / 2};
  });
}

}  // namespace mk::prefetch
