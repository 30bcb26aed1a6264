// RMSNorm, in two halves so that it needs no hand-off of its own.
//
// Each owner SM keeps some rows of the residual in float32. It publishes them times the norm's
// weight, with their sum of squares. A projection is linear, so its reader applies 1 / rms last.
#pragma once

#include "kernel/ops/router.cuh"

namespace mk::norm {

// Adds any 1 in float32, since in BF16 the sum would lose most of the weight's bits.
MK_DEVICE float2 gains_of(float2 weights) {
  return kCentredNorms ? float2{1 + weights.x, 1 + weights.y} : weights;
}

struct Publication {
  unsigned word;  // the norm's weights for this lane's two rows
  int router_layer;
};

// Loads what an owner needs to publish: its rows of the norm's `weights`, and of the router of a
// `reader` that has one.
MK_DEVICE Publication prepare(const Task& task, const bf16* weights, const Layer* reader,
                              int layer) {
  const bool owned = 2 * lane_id() < task.tiles * kTileRows;
  const unsigned word = owned ? load_pair(weights + task.first * kTileRows + 2 * lane_id()) : 0;
  const bool routes = kExperts > 1 && reader && reader->router;
  if (routes) router::fetch(task, *reader);
  return {word, routes ? layer : kNoLayer};
}

// The same for the input of `layer`. Only in a parallel block does the router read that input.
MK_DEVICE Publication prepare_input(const Planner& planner, int layer) {
  const Layer* reader = planner.step.layers + layer;
  return prepare(planner.task, reader->norm, kParallelBlocks ? reader : nullptr, layer);
}

// Called by a whole warp for one column. Lanes without rows have `present` false, and zeros.
MK_DEVICE void publish(const Step& step, const Job& job, int column, float2 residual,
                       bool present) {
  const int first_row = job.product.first_output;
  const float2 weight = gains_of(unpack_bf16(job.words[lane_id()]));
  const float2 normed = {residual.x * weight.x, residual.y * weight.y};
  if (present) {
    shared().residual[column][lane_id()] = residual;
    store_pair(step.normed + column * kHidden + first_row + 2 * lane_id(), normed.x, normed.y);
  }
  const float squares = warp_sum(residual.x * residual.x + residual.y * residual.y);
  if (lane_id() == 0)
    __stcg(step.squares + column * kSquaresStride + first_row / kOwnedRows, squares);
  if (kExperts > 1 && lane_id() < kOwnedRows / 2) shared().normed[column][lane_id()] = normed;
}

MK_DEVICE void add(int column, float2 update, bool present) {
  if (!present) return;
  float2& residual = shared().residual[column][lane_id()];
  residual = {residual.x + update.x, residual.y + update.y};
}

MK_DEVICE void add_and_publish(const Step& step, const Job& job, int column, float2 update,
                               bool present) {
  const float2 before = present ? shared().residual[column][lane_id()] : float2{};
  publish(step, job, column, {before.x + update.x, before.y + update.y}, present);
}

// Called by the storer once all owners have published. A team of lanes sums each column.
MK_DEVICE void measure(const Step& step) {
  constexpr int kAtOnce = kColumns < 8 ? kColumns : 8, kTeam = 32 / kAtOnce;
#pragma unroll 2
  for (int first = 0; first < kColumns; first += kAtOnce) {
    const int column = first + lane_id() / kTeam;
    const float4* own =
        reinterpret_cast<const float4*>(step.squares + column * kSquaresStride) + lane_id() % kTeam;
    float squares = 0;
#pragma unroll
    for (int at = 0; at < kSquaresStride / 4; at += kTeam) {
      const float4 four = __ldcg(own + at);
      squares += (four.x + four.y) + (four.z + four.w);
    }
    for (int distance = 1; distance < kTeam; distance *= 2)
      squares += from_partner(squares, distance);
    if (lane_id() % kTeam == 0) shared().inverse_rms[column] = rsqrtf(squares / kHidden + kNormEps);
  }
}

}  // namespace mk::norm
