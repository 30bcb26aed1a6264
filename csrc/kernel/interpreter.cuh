// The kernel: one block on each SM, and a loop for each role that hands work to the operations.
#pragma once

#include "kernel/ops/attention.cuh"
#include "kernel/ops/attention_out.cuh"
#include "kernel/ops/combine.cuh"
#include "kernel/ops/delta_net.cuh"
#include "kernel/ops/down.cuh"
#include "kernel/ops/embed.cuh"
#include "kernel/ops/gate_up.cuh"
#include "kernel/ops/head.cuh"
#include "kernel/ops/join.cuh"
#include "kernel/ops/prefetch.cuh"
#include "kernel/ops/qkv.cuh"
#include "kernel/ops/shared_expert.cuh"

namespace mk {

MK_DEVICE void run_planner(const Step& step, unsigned active) {
  Planner planner{step, active};
  const Task* tasks = step.tasks + blockIdx.x * step.tasks_per_sm;
  int loaded_layer = -1;
  for (Task upcoming = tasks[0]; upcoming.op != Op::kEnd; ++planner.task_index) {
    const Task& task = planner.task = upcoming;
    upcoming = tasks[planner.task_index + 1];
    if (task.layer != loaded_layer) planner.load_layer();
    loaded_layer = task.layer;
    switch (task.op) {
      case Op::kEmbed:
        embed::plan(planner);
        break;
      case Op::kPrefetch:
        prefetch::plan(planner);
        break;
      case Op::kTopK:
        top_k::plan(planner);
        break;
      case Op::kQkv:
        qkv::plan(planner);
        break;
      case Op::kAttention:
        attention::plan(planner);
        break;
      case Op::kCombine:
        combine::plan(planner);
        break;
      case Op::kAttentionOut:
        attention_out::plan(planner);
        break;
      case Op::kGateUp:
        gate_up::plan(planner);
        break;
      case Op::kDown:
        down::plan(planner);
        break;
      default:
        if (is_delta_net(task.op))
          delta_net::plan(planner);
        else if (is_shared_expert(task.op))
          shared_expert::plan(planner);
        else
          is_join(task.op) ? join::plan(planner) : head::plan(planner);
    }
  }
  planner.emit(false, 0, [](Job& job) { job.op = Op::kEnd; });
}

// Returns false at the end of the step.
template <class Handle>
MK_DEVICE bool take_job(Cursor<kJobs>& cursor, Handle handle) {
  cursor.await_filled(shared().job_planned);
  const Job& job = shared().jobs[cursor.index];
  if (job.op == Op::kEnd) return false;
  handle(job);
  warp_arrive(shared().job_free[cursor.index]);
  cursor.advance();
  return true;
}

MK_DEVICE void run_producer(const Step& step, const TensorMaps& maps) {
  Producer producer{step, maps};
  timeline::FirstTime<Event::kLoading> loading;
  const auto load = [&](const Job& job) {
    loading.stamp(step, job.task);
    if (is_product(job.op)) matmul::stream(producer, job);
    if (job.op == Op::kAttention) attention::stream(producer, job);
    if (is_delta_net(job.op)) delta_net::State::stream(producer, job.head);
    if (kPrefetches && job.op == Op::kPrefetch) producer.upcoming = job.rows;
    if (kExperts > 1 && job.op == Op::kDown) producer.upcoming = {};
    timeline::stamp(step, job.task, Event::kLoaded);
    timeline::stamp(step, job.task, Event::kRingFull, producer.ring_full_cycles);
  };
  for (Cursor<kJobs> cursor; take_job(cursor, load);) producer.prefetch_until_planned(cursor);
}

MK_DEVICE void run_stager(const Step& step) {
  Stager stager{step};
  timeline::FirstTime<Event::kWaiting> waiting;
  int last_reached = kNoCounter, last_residual = kNoCounter;
  const auto stage = [&](const Job& job) {
    const int counter = job.input.counter;
    waiting.stamp(step, job.task);
    if (counter != kNoCounter && counter != last_reached && counter != last_residual)
      stager.unready = &job;
    else
      stager.ready.stamp(step, job.task);
    last_reached = counter;
    if (is_product(job.op)) {
      matmul::stage(stager, job);
      if (job.product.normed) last_residual = counter;
    } else if (job.op == Op::kAttention) {
      attention::stage(stager, job);
    } else if (is_delta_net(job.op)) {
      delta_net::stage(stager, job);
    } else {
      stager.stage_nothing();
    }
  };
  for (Cursor<kJobs> cursor; take_job(cursor, stage);) continue;
}

MK_DEVICE void run_consumer(const Step& step, int warp) {
  Consumer consumer{step, warp};
  consumer.await_job();
  for (; consumer.job().op != Op::kEnd; consumer.next_job()) {
    const Op op = consumer.job().op;
    if (is_product(op)) {
      if (kExperts > 1 && op == Op::kGateUp) gate_up::weigh(consumer);
      matmul::compute(consumer, [&](const Job& job, matmul::Sums sums) {
        switch (op) {
          case Op::kQkv:
            qkv::finish(step, job, sums);
            break;
          case Op::kGateUp:
            gate_up::finish(step, job, sums);
            break;
          case Op::kAttentionOut:
            if (kParallelBlocks) return attention_out::finish(sums);
            [[fallthrough]];
          case Op::kDown:
            down::finish(step, job, sums);
            break;
          default:
            if (is_shared_expert(op)) return shared_expert::finish(sums);
            is_join(op) ? join::finish(step, job, sums) : head::finish(step, job, sums);
        }
      });
    } else if (op == Op::kAttention) {
      attention::compute(consumer);
    } else if (op == Op::kCombine) {
      combine::compute(consumer);
    } else if (kExperts > 1 && op == Op::kTopK) {
      top_k::compute(consumer);
    } else if (op == Op::kEmbed) {
      embed::compute(consumer);
    } else if (is_delta_net(op)) {
      delta_net::compute(consumer);
    } else {
      consumer.await_input();
    }
    if (kExperts > 1 && consumer.job().router_layer != kNoLayer) router::add_rows(consumer);
  }
}

// This warp's release also publishes the consumers' stores, so they never stall on a fence. It is
// the SM's watchdog too, so it stays until the other roles are done.
MK_DEVICE void run_storer(const Step& step) {
  Cursor<kJobs> cursor;
  for (int last_measured = kNoCounter;; cursor.advance()) {
    watch(shared().job_planned[cursor.index], cursor.parity);
    const Job& job = shared().jobs[cursor.index];
    if (job.op == Op::kEnd) break;
    if (is_product(job.op) && job.product.normed && job.input.counter != last_measured) {
      last_measured = job.input.counter;
      await(step, job.input, job.task);
      norm::measure(step);
      warp_arrive(shared().measured);
    }
    const int signal = job.signal;
    watch(shared().job_computed[cursor.index], cursor.parity);
    if (signal != kNoCounter) {
      if (lane_id() == 0) ptx::increment_release(counter_at(step, signal));
      timeline::stamp(step, job.task, Event::kSignalled);
    }
    warp_arrive(shared().job_free[cursor.index]);
  }
  const Cursor<kJobs> last = cursor.back(1);
  watch(shared().job_free[last.index], last.parity);
}

MK_DEVICE void set_up_barriers() {
  Workspace& s = shared();
  const int i = threadIdx.x;
  if (i < kJobs) {
    ptx::init(s.job_planned[i], 1);
    ptx::init(s.job_computed[i], kConsumerWarps);
    ptx::init(s.job_free[i], 3);  // producer, stager and storer
  }
  if (i < kPieces) ptx::init(s.piece_full[i], 1), ptx::init(s.piece_free[i], kConsumerWarps);
  if (i < kSlots) ptx::init(s.slot_full[i], 1), ptx::init(s.slot_free[i], kConsumerWarps);
  if (i == 0) ptx::init(s.routed, kConsumerWarps), ptx::init(s.measured, 1);
  ptx::fence_shared_for_copy_engine();
}

// Every warp starts with 168 registers. The consumers then take some from the other four.
constexpr int kConsumerRegisters = kColumns > 16 ? 200 : 192;
constexpr int kOtherRegisters = 3 * 168 - 2 * kConsumerRegisters;

__global__ void __launch_bounds__(32 * kWarps, 1)
    decode_step(const __grid_constant__ Step step, const __grid_constant__ TensorMaps maps) {
  const int position = lane_id() < step.columns ? step.positions[lane_id()] : -1;
  const float frequency = step.rope_frequencies[threadIdx.x % kTurnedPairs];
  // Steps alternate between two banks of counters and router sums, and each clears the other's.
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < step.bank_words / 4;
       i += blockDim.x * gridDim.x)
    reinterpret_cast<uint4*>(step.next_bank)[i] = {};
  ptx::check_shared_memory();
  set_up_barriers();
  if (threadIdx.x < kExpertsInLanes) shared().takers[threadIdx.x] = 0;
  if (threadIdx.x < kColumns) shared().position[threadIdx.x] = position;
  if (threadIdx.x < kTurnedPairs) shared().rope_frequencies[threadIdx.x] = frequency;
  if (threadIdx.x == 0) shared().faults = step.faults, shared().timeout_ticks = step.timeout_ticks;
  const unsigned active = __ballot_sync(kWholeWarp, position >= 0);
  if (active == 0) return;
  timeline::calibrate(step, 0);
  __syncthreads();

  const int warp = from_lane(warp_id(), 0);  // the shuffle shows the compiler that warps stay whole
  if (warp < kConsumerWarps) {
    ptx::raise_registers<kConsumerRegisters>();
    run_consumer(step, warp);
    return timeline::calibrate(step, 1);
  }
  ptx::lower_registers<kOtherRegisters>();
  switch (warp) {
    case kPlanner:
      run_planner(step, active);
      break;
    case kProducer:
      run_producer(step, maps);
      break;
    case kStager:
      run_stager(step);
      break;
    default:
      run_storer(step);
  }
}

}  // namespace mk
