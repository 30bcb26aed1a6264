// Starts an owner's rows of the residual from each column's token.
#pragma once

#include "kernel/ops/norm.cuh"

namespace mk::embed {

MK_DEVICE void plan(Planner& planner) {
  const Task& task = planner.task;
  const norm::Publication next = norm::prepare_input(planner, 0);
  planner.emit(true, next.word, [&](Job& job) {
    job.router_layer = next.router_layer;
    job.product.tiles = task.tiles;
    job.product.first_output = task.first * kTileRows;
  });
}

MK_DEVICE void compute(Consumer& consumer) {
  const Step& step = consumer.step;
  const Job& job = consumer.job();
  consumer.await_input();
  const bool present = 2 * lane_id() < job.product.tiles * kTileRows;
  for (int column = consumer.warp; column < kColumns; column += kConsumerWarps) {
    if (!(job.columns >> column & 1)) continue;
    const bf16* rows =
        step.embedding + int64_t(step.tokens[column]) * kHidden + job.product.first_output;
    norm::publish(step, job, column, unpack_bf16(present ? load_pair(rows + 2 * lane_id()) : 0),
                  present);
  }
}

}  // namespace mk::embed
