// The first half of the MLP: SiLU(gate) x up, times the routing weight.
//
// A unit is a tile of gate rows with the matching tile of up rows. The units of all used experts,
// laid end to end, are cut into equal parts.
#pragma once

#include "kernel/matmul.cuh"
#include "kernel/ops/top_k.cuh"

namespace mk::gate_up {

// Plans the task's part of a matrix of `experts`. `describe(job, place)` sets the job's expert and
// columns, and returns the expert's index in the matrix and the place of its activations.
template <class Describe>
MK_DEVICE void plan_part(Planner& planner, const Matrix& weights, int experts, Describe describe) {
  const Task& task = planner.task;
  const unsigned width = planner.layer.down.depth, units_per_expert = width / kTileRows;
  const unsigned all_units = experts * units_per_expert,
                 first = all_units * task.first / task.parts;
  int left = all_units * (task.first + 1) / task.parts - first;
  int place = first / units_per_expert, within = first % units_per_expert;
  if (left == 0) planner.emit_idle();
  while (left > 0) {
    const int units = min(kMaxTiles / 2, min(left, int(units_per_expert) - within));
    left -= units;
    planner.emit(left == 0, 0, [&](Job& job) {
      const auto [index, output_place] = describe(job, place);
      const Product product{
          .weights = weights,
          .input = planner.step.normed,
          .tiles = 2 * units,
          .normed = true,
          .first_output = int(output_place * kMaxColumns * width + within * kTileRows),
          .output_stride = int(width)};
      const int first_row = 2 * index * width + within * kTileRows;
      matmul::describe(job, product, [&](int tile) {
        return first_row + tile % 2 * width + tile / 2 * kTileRows;
      });
    });
    if ((within += units) == units_per_expert) within = 0, ++place;
  }
}

MK_DEVICE void plan(Planner& planner) {
  const Layer& layer = planner.layer;
  if (!top_k::is_routed(layer))
    return plan_part(planner, layer.gate_up, 1, [](Job& job, int) {
      job.expert = kDense;
      return int2{};
    });
  top_k::list_used(planner);
  plan_part(planner, layer.gate_up, planner.used_experts, [](Job& job, int place) {
    const UsedExpert used = shared().used[place];
    job.expert = used.expert, job.columns = used.columns;
    return int2{used.expert, place};
  });
}

MK_DEVICE float weight_of(const Step& step, const Job& job, int column) {
  if (job.expert == kDense) return 1;
  if (!is_shared(job.expert)) return top_k::weight_of(column, job.expert);
  const long long sum = __ldcg(router::sum_of(step, job.layer, column, kSharedExpert));
  return sigmoid(sum / router::kFixedPoint * shared().inverse_rms[column]);
}

// Runs before the product, when the expert's weights are often still on their way.
MK_DEVICE void weigh(Consumer& consumer) {
  const Job& job = consumer.job();
  consumer.await_rms();
#pragma unroll 1
  for (int group = 0; group < kGroups; ++group)
    if (const int column = matmul::column_of(group, consumer.warp); job.columns >> column & 1)
      shared().expert_weights[group][consumer.warp] = weight_of(consumer.step, job, column);
}

MK_DEVICE void finish(const Step& step, const Job& job, matmul::Sums sums) {
  constexpr int kTileLanes = kTileRows / 2;
  const float2 gate = sums.pair;
  const float2 up = {from_partner(gate.x, kTileLanes), from_partner(gate.y, kTileLanes)};
  const int tile = sums.row / kTileRows;
  const float weight =
      kExperts > 1 ? shared().expert_weights[sums.column / kGroupColumns][warp_id()] : 1;
  if (!sums.present || tile % 2) return;
  const auto silu = [](float x) { return x * sigmoid(x); };
  const int row = tile / 2 * kTileRows + sums.row % kTileRows;
  store_pair(
      step.activations + job.product.first_output + sums.column * job.product.output_stride + row,
      silu(gate.x) * up.x * weight, silu(gate.y) * up.y * weight);
}

}  // namespace mk::gate_up
