// Projects the attention's output onto an owner's rows of the residual. A sequential block then
// publishes them for its MLP.
#pragma once

#include "kernel/matmul.cuh"

namespace mk::attention_out {

MK_DEVICE void plan(Planner& planner) {
  const Task& task = planner.task;
  const Layer& layer = planner.layer;
  const auto next = kParallelBlocks ? norm::Publication{}
                                    : norm::prepare(task, layer.mlp_norm, &layer, task.layer);
  planner.emit(true, next.word, [&](Job& job) {
    job.router_layer = next.router_layer;
    matmul::describe_owned(job, task, layer.attention_out, planner.step.attended);
  });
}

// For a parallel block. A sequential one ends as `down` does.
MK_DEVICE void finish(matmul::Sums sums) { norm::add(sums.column, sums.pair, sums.present); }

}  // namespace mk::attention_out
