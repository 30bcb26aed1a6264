// The first half of the MLP: SiLU(gate) x up, times the routing weight.
//
// A unit is a tile of gate rows with the matching tile of up rows. The units of all used experts,
// laid end to end, are cut into equal parts.
#pragma once

#include "kernel/matmul.cuh"
#include "kernel/ops/top_k.cuh"

namespace mk::gate_up {

MK_DEVICE void plan(Planner& planner) {
  const Task& task = planner.task;
  const int width = planner.layer.down.depth, units_per_expert = width / kTileRows;
  const int all_units = planner.used_experts * units_per_expert;
  const int end = all_units * (task.first + 1) / task.parts;
  int unit = all_units * task.first / task.parts;
  if (unit == end) planner.emit_idle();
  while (unit < end) {
    const int place = unit / units_per_expert, within = unit % units_per_expert;
    const int units = min(kMaxTiles / 2, min(end - unit, units_per_expert - within));
    const auto used = shared().used[place];
    unit += units;
    planner.emit(unit == end, 0, [&](Job& job) {
      job.columns = used.columns;
      job.expert = planner.routed == kNoCounter ? kDense : used.expert;
      const bool apart = is_shared(used.expert);
      const Product product{.weights = apart ? planner.step.shared_experts[task.layer].gate_up
                                             : planner.layer.gate_up,
                            .input = planner.step.normed,
                            .tiles = 2 * units,
                            .normed = true,
                            .first_output = place * kMaxColumns * width + within * kTileRows,
                            .output_stride = width};
      matmul::describe(job, product, [&](int tile) {
        return (2 * (apart ? 0 : used.expert) + tile % 2) * width + (within + tile / 2) * kTileRows;
      });
    });
  }
}

MK_DEVICE void finish(const Step& step, const Job& job, matmul::Sums sums) {
  constexpr int kTileLanes = kTileRows / 2;
  const float2 gate = sums.pair;
  const float2 up = {from_partner(gate.x, kTileLanes), from_partner(gate.y, kTileLanes)};
  const int tile = lane_id() / kTileLanes;
  const float weight = top_k::weight_of(sums.column, job.expert);
  if (!sums.present || tile % 2) return;
  const auto silu = [](float x) { return x * sigmoid(x); };
  const int row = tile / 2 * kTileRows + lane_id() % kTileLanes * 2;
  store_pair(
      step.activations + job.product.first_output + sums.column * job.product.output_stride + row,
      silu(gate.x) * up.x * weight, silu(gate.y) * up.y * weight);
}

}  // namespace mk::gate_up
