// Brings coming weights into L2, since the hand-offs of a sequential block outlast the ring.
#pragma once

#include "kernel/roles.cuh"

namespace mk::prefetch {

MK_DEVICE int lines_of_row(const Matrix& weights) {
  return unsigned(weights.depth) * (is_fp8(weights) ? 1 : 2) / kLineBytes;
}

// Names rows that the producer fetches whenever it has to wait. It takes only every second one, so
// that memory stays busy when their turn comes.
MK_DEVICE void plan(Planner& planner) {
  const Task& task = planner.task;
  const Matrix& weights = Op(task.parts) == Op::kQkv ? planner.layer.qkv : planner.layer.gate_up;
  const int row_lines = lines_of_row(weights);
  const int end_row = (task.first + task.tiles) * kTileRows;
  planner.emit(true, 0, [&](Job& job) {
    job.rows = {weights.first_line + end_row * row_lines, row_lines, task.tiles * kTileRows / 2};
  });
}

// Memory is idle until the producers learn which experts were chosen, so each SM fetches a slice of
// an expert the moment it is chosen. Larger slices would delay the producers' first loads.
constexpr int kPrefetchedPart = std::max(8, 4 * kColumns);

MK_DEVICE ExpertLines own_slice(const Layer& layer) {
  const Matrix& weights = layer.gate_up;
  const int lines = 2 * layer.down.depth * lines_of_row(weights), share = lines / gridDim.x;
  return {weights.first_line + int(blockIdx.x) * share, lines, max(share / kPrefetchedPart, 1)};
}

MK_DEVICE void slice_of_expert(const Step& step, ExpertLines lines, int expert) {
  const int64_t line = lines.first + expert * lines.stride;
  ptx::prefetch(step.weights_base + line * kLineValues, lines.count * kLineBytes);
}

}  // namespace mk::prefetch
