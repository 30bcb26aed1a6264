// The expert that every column takes. Its halves are tasks of their own, which fill two waits: the
// first loads while the routing is unknown, and the second runs while the other experts hand over.
#pragma once

#include "kernel/ops/gate_up.cuh"

namespace mk::shared_expert {

MK_DEVICE void plan_gate_up(Planner& planner) {
  gate_up::plan_part(planner, planner.layer.shared_gate_up, 1, [](Job& job, int) {
    job.op = Op::kGateUp, job.expert = kSharedExpert;
    return int2{0, kSharedExpert};
  });
}

MK_DEVICE void plan_down(Planner& planner) {
  const Matrix& weights = planner.layer.shared_down;
  const bf16* input = planner.step.activations + kSharedExpert * kMaxColumns * weights.depth;
  planner.emit(true, 0,
               [&](Job& job) { matmul::describe_owned(job, planner.task, weights, input); });
}

MK_DEVICE void plan(Planner& planner) {
  planner.task.op == Op::kSharedDown ? plan_down(planner) : plan_gate_up(planner);
}

MK_DEVICE void finish(matmul::Sums sums) { norm::add(sums.column, sums.pair, sums.present); }

}  // namespace mk::shared_expert
