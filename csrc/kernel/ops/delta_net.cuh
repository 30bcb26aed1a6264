// A step of Gated DeltaNet, from the projection to the gated norm.
//
// A job is one value head of one sequence, at all of its positions. The heads of all live
// sequences, laid end to end, are cut into equal parts.
#pragma once

#include "kernel/ops/delta_rule.cuh"

namespace mk::delta_net {

// The projection's output has the channels, then the gates, then each head's step and its beta.
constexpr int kGateRow = kChannels;
static_assert(kStepRow == kGateRow + kValueHeads * kSize);

MK_DEVICE void plan(Planner& planner) {
  const Step& step = planner.step;
  const Task& task = planner.task;
  const DeltaNetLayer layer = step.delta_nets[task.layer];
  const int own_positions = planner.positions_of_row();
  const Seat own_seat = step.seats[lane_id()];
  const unsigned live = __ballot_sync(kWholeWarp, own_positions > 0);
  const int own_rank = __popc(live & ((1u << lane_id()) - 1));
  const int items = __popc(live) * kValueHeads, end = items * (task.first + 1) / task.parts;
  int item = items * task.first / task.parts;
  if (item == end) planner.emit_idle();
  for (; item < end; ++item) {
    const int row = __ffs(live & __ballot_sync(kWholeWarp, own_rank == item / kValueHeads)) - 1;
    const int head = item % kValueHeads, positions = from_lane(own_positions, row);
    const int64_t slot = from_lane(own_seat.slot, row), edge = from_lane(own_seat.edge_slot, row),
                  journal = from_lane(own_seat.journal, row);
    planner.emit(item + 1 == end, 0, [&](Job& job) {
      job.head = {.slot = layer.states + slot * kStateValues,
                  .edge_slot = edge ? layer.states + edge * kStateValues : nullptr,
                  .journal = layer.journals + (journal * kValueHeads + head) * sizeof(Journal),
                  .convolution = layer.convolution,
                  .norm = layer.head_norm,
                  .column = row,
                  .positions = positions,
                  .index = head,
                  .step_bias = layer.step_bias[head],
                  .log_rate = layer.log_rate[head]};
    });
  }
}

MK_DEVICE void stage(Stager& stager, const Job& job) {
  constexpr int kPartBytes = kSize * sizeof(bf16), kScalarBytes = 2 * kValueHeads * sizeof(bf16);
  const int positions = job.head.positions, head = job.head.index;
  const int bytes = positions * ((kParts + 1) * kPartBytes + kScalarBytes);
  const bf16* from = stager.step.qkv + job.head.column * kQkvRows;
  stager.stage(positions, bytes, [&](Piece piece, Barrier& landed) {
    if (!ptx::elect_one()) return;
#pragma unroll 1
    for (int i = 0; i < positions; ++i, from += stager.step.rows * kQkvRows) {
      Staged& to = Staged::of(piece, i);
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        ptx::copy_bulk(to.channels[part], from + first_channel(head, part), kPartBytes, landed);
      ptx::copy_bulk(to.gates, from + kGateRow + head * kSize, kPartBytes, landed);
      ptx::copy_bulk(to.steps, from + kStepRow, kScalarBytes, landed);
    }
  });
}

MK_DEVICE float silu(float x) { return x * sigmoid(x); }

// For the threads that have channels. `taps` has four weights for each of the two.
MK_DEVICE void convolve(Piece piece, int positions, uint4 taps, unsigned (&tail)[kTail],
                        Journal& journal) {
  const auto weigh = [](unsigned early, unsigned late, float a, float b, float c, float d) {
    const float2 first = unpack_bf16(early), second = unpack_bf16(late);
    return silu(first.x * a + first.y * b + second.x * c + second.y * d);
  };
#pragma unroll
  for (int i = 0; i < kTail; ++i) __stcg(&journal.inputs[i][threadIdx.x], tail[i]);
#pragma unroll 1
  for (int i = 0; i < positions; ++i) {
    unsigned& staged = Staged::of(piece, i).channels[own_part()][threadIdx.x % kPartPairs];
    const unsigned input = staged;
    const float2 a = unpack_bf16(tail[0]), b = unpack_bf16(tail[1]), c = unpack_bf16(tail[2]),
                 d = unpack_bf16(input);
    const unsigned output = staged = ptx::pack_bf16(weigh(taps.x, taps.y, a.x, b.x, c.x, d.x),
                                                    weigh(taps.z, taps.w, a.y, b.y, c.y, d.y));
    __stcg(&journal.inputs[kTail + i][threadIdx.x], input);
    if (own_part() == kKey) __stcg(&journal.keys[i][threadIdx.x % kPartPairs], output);
    tail[0] = tail[1], tail[1] = tail[2], tail[2] = input;
  }
}

MK_DEVICE void find_rates(const StateHead& head, Staged& staged, float& noted_decay) {
  const float step = float(staged.steps[head.index]) + head.step_bias;
  const float softplus = fmaxf(step, 0) + log1pf(expf(-fabsf(step)));
  __stcg(&noted_decay, staged.decay = expf(-expf(head.log_rate) * softplus));
  staged.beta = sigmoid(float(staged.betas[head.index]));
}

// Called by a whole warp, whose lanes have four values each.
MK_DEVICE void store_normed(const Staged& staged, uint2 weights, bf16* to) {
  const float4 own = reinterpret_cast<const float4*>(staged.outputs)[lane_id()];
  const float squares = warp_sum(own.x * own.x + own.y * own.y + own.z * own.z + own.w * own.w);
  const float inverse_rms = rsqrtf(squares / kSize + kNormEps);
  const auto store = [&](int pair, float first, float second, unsigned own_weights) {
    const float2 weight = unpack_bf16(own_weights), gate = unpack_bf16(staged.gates[pair]);
    store_pair(to + 2 * pair, first * inverse_rms * weight.x * silu(gate.x),
               second * inverse_rms * weight.y * silu(gate.y));
  };
  store(2 * lane_id(), own.x, own.y, weights.x);
  store(2 * lane_id() + 1, own.z, own.w, weights.y);
}

MK_DEVICE void compute(Consumer& consumer) {
  const StateHead& head = consumer.job().head;
  const int positions = kMaxPositions > 1 ? head.positions : 1;
  const bf16* own_taps = head.convolution + own_channel(head.index) * (kTail + 1);
  const uint4 taps = has_channels() ? __ldg(reinterpret_cast<const uint4*>(own_taps)) : uint4{};
  const uint2 norm_weights = __ldg(reinterpret_cast<const uint2*>(head.norm) + lane_id());
  State state(consumer, head);

  Journal& journal = *reinterpret_cast<Journal*>(head.journal);
  if (threadIdx.x == 0)
    __stcg(reinterpret_cast<int2*>(&journal.start), {shared().position[head.column], positions});
  const Piece piece = consumer.take_piece();
  if (has_channels())
    convolve(piece, positions, taps, state.tail, journal);
  else if (const int i = threadIdx.x - kChannelPairs; i < positions)
    find_rates(head, Staged::of(piece, i), journal.decays[i]);
  sync_consumers();
  apply_rule(state, piece, positions, journal);
  sync_consumers();
  if (consumer.warp < positions) {
    const int column = head.column + consumer.warp * consumer.step.rows;
    store_normed(Staged::of(piece, consumer.warp), norm_weights,
                 consumer.step.attended + (column * kValueHeads + head.index) * kSize);
  }
  consumer.finish_reads();
  consumer.release_piece(positions);
}

}  // namespace mk::delta_net
