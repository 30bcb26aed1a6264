// Projects queries, keys and values, for attention or for Gated DeltaNet.
#pragma once

#include "kernel/matmul.cuh"

namespace mk::qkv {

// The output is ordered by KV head: its queries, its key, its value, and any gates of its queries.
// An SM then serves one head.
constexpr int kGroup = kQueryHeads / kKvHeads;
constexpr int kQueryRows = kGroup * kHeadSize, kValueRow = kQueryRows + kHeadSize;
constexpr int kGateRow = kValueRow + kHeadSize;
constexpr int kRowsPerKvHead = kGateRow + kGated * kQueryRows;

// The weights hold all queries, each followed by any gate, then all keys, then all values.
MK_DEVICE int weight_row(int output_row) {
  const int head = output_row / kRowsPerKvHead, row = output_row % kRowsPerKvHead;
  if (kGated && (row < kQueryRows || row >= kGateRow)) {
    const bool is_gate = row >= kGateRow;
    const int query_head = head * kGroup + (row - is_gate * kGateRow) / kHeadSize;
    return (2 * query_head + is_gate) * kHeadSize + row % kHeadSize;
  }
  if (row < kQueryRows) return head * kQueryRows + row;
  constexpr int kFirstKeyHead = (1 + kGated) * kQueryHeads;
  return (kFirstKeyHead + (row < kValueRow ? 0 : kKvHeads) + head) * kHeadSize + row % kHeadSize;
}

// A recurrent layer's output keeps the weights' order. Its last rows come from a second matrix,
// which is never quantised, and no task has rows of both.
MK_DEVICE void plan_recurrent(Planner& planner) {
  const bool is_second = planner.task.first * kTileRows >= kStepRow;
  const Matrix weights =
      is_second ? planner.step.delta_nets[planner.task.layer].step_and_beta : planner.layer.qkv;
  matmul::plan_projection(planner, weights, [&](int row) { return row - is_second * kStepRow; });
}

MK_DEVICE void plan(Planner& planner) {
  if (kHasDeltaNet && planner.layer.group == kRecurrent) return plan_recurrent(planner);
  matmul::plan_projection(planner, planner.layer.qkv, weight_row);
}

MK_DEVICE void finish(const Step& step, const Job& job, matmul::Sums sums) {
  if (sums.present)
    store_pair(step.qkv + sums.column * kQkvRows + job.product.first_output + sums.row, sums.pair.x,
               sums.pair.y);
}

}  // namespace mk::qkv
