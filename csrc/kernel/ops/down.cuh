// The second half of the MLP. An owner sums every used expert onto its own rows of the residual,
// so no floating-point atomics are needed, and publishes them for the next layer.
#pragma once

#include "kernel/matmul.cuh"
#include "kernel/ops/top_k.cuh"

namespace mk::down {

MK_DEVICE void plan(Planner& planner) {
  const Task& task = planner.task;
  const Layer& layer = planner.layer;
  const bool routed = top_k::is_routed(layer);
  const norm::Publication next = norm::prepare_input(planner, task.layer + 1);
  planner.emit(true, next.word, [&](Job& job) {
    job.router_layer = next.router_layer;
    matmul::describe_owned(job, task, layer.down, planner.step.activations);
    job.product.experts = routed ? planner.used_experts : 0;
  });
  if (task.first == 0 && routed) top_k::report(planner);
}

MK_DEVICE void finish(const Step& step, const Job& job, matmul::Sums sums) {
  norm::add_and_publish(step, job, sums.column, sums.pair, sums.present);
}

}  // namespace mk::down
