// The second half of the MLP. An owner sums every used expert onto its own rows of the residual,
// so no floating-point atomics are needed, and publishes them for the next layer.
#pragma once

#include "kernel/matmul.cuh"
#include "kernel/ops/top_k.cuh"

namespace mk::down {

MK_DEVICE void plan(Planner& planner) {
  const int width = planner.layer.down.depth;
  const norm::Publication next = norm::prepare_input(planner, planner.task.layer + 1);
  for (int place = 0; place < planner.used_experts; ++place) {
    const bool last = place + 1 == planner.used_experts;
    planner.emit(last, next.word, [&](Job& job) {
      const auto used = shared().used[place];
      job.columns = used.columns;
      job.carries = !last;
      job.router_layer = next.router_layer;
      const bool apart = is_shared(used.expert);
      matmul::describe_owned(
          job, planner.task,
          apart ? planner.step.shared_experts[planner.task.layer].down : planner.layer.down,
          planner.step.activations + place * kMaxColumns * width, apart ? 0 : used.expert);
    });
  }
  if (planner.task.first == 0 && planner.routed != kNoCounter) top_k::report(planner);
}

MK_DEVICE void finish(const Step& step, const Job& job, matmul::Sums sums) {
  norm::add_and_publish(step, job, sums.column, sums.pair, sums.present);
}

}  // namespace mk::down
