// Projects the last residual onto the vocabulary.
#pragma once

#include "kernel/matmul.cuh"

namespace mk::head {

MK_DEVICE void plan(Planner& planner) {
  matmul::plan_projection(planner, planner.step.head, [](int row) { return row; });
}

MK_DEVICE void finish(const Step& step, const Job& job, matmul::Sums sums) {
  float* logits = step.logits + sums.column * kVocab + job.product.first_output;
  if (sums.present)
    __stcg(reinterpret_cast<float2*>(logits + sums.row),
           {sums.pair.x * kLogitScale, sums.pair.y * kLogitScale});
}

}  // namespace mk::head
