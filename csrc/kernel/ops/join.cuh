// A draft model's start: projects each column's embedding and hidden state onto an owner's rows of
// the residual. The launch before this one has put the two side by side.
#pragma once

#include "kernel/matmul.cuh"

namespace mk::join {

MK_DEVICE void plan(Planner& planner) {
  const norm::Publication next = norm::prepare_input(planner, 0);
  planner.emit(true, next.word, [&](Job& job) {
    job.router_layer = next.router_layer;
    matmul::describe_owned(job, planner.task, planner.step.projection, planner.step.inputs);
  });
}

MK_DEVICE void finish(const Step& step, const Job& job, matmul::Sums sums) {
  norm::publish(step, job, sums.column, sums.pair, sums.present);
}

}  // namespace mk::join
