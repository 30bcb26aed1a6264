// The state that each role's warp keeps between jobs, and the calls that operations make on it.
#pragma once

#include "kernel/producer.cuh"

namespace mk {

// Turns tasks into jobs. It waits for routing and for room in the job queue.
struct Planner {
  const Step& step;
  unsigned active;  // a bit for each live column
  int task_index = 0;
  Task task{};
  const Layer& layer = shared().layer;
  Cursor<1> routings;
  int used_experts = 0;
  Cursor<kJobs> next;
  timeline::FirstTime<Event::kPlanned> planned;

  // `describe` fills in the job, on every lane. `word` is each lane's own.
  template <class Describe>
  MK_DEVICE void emit(bool ends_task, unsigned word, Describe describe) {
    next.await_freed(shared().job_free);
    Job& job = shared().jobs[next.index];
    job.words[lane_id()] = word;
    job.op = task.op;
    job.task = task_index;
    job.layer = task.layer;
    job.input = task.input;
    job.signal = ends_task ? task.signal : kNoCounter;
    job.columns = active;
    job.carries = false;
    job.router_layer = kNoLayer;
    __syncwarp();
    describe(job);
    if constexpr (kBiases) load_biases(job);
    planned.stamp(step, task_index);
    warp_arrive(shared().job_planned[next.index]);
    next.advance();
  }

  MK_DEVICE void load_biases(Job& job) const {
    __syncwarp();
    if (!is_product(job.op)) return;
    const bf16* biases = step.biases[task.layer * kProducts + int(job.op) - int(Op::kQkv)];
    for (int row = 2 * lane_id(); row < kMaxTiles * kTileRows; row += 64) {
      const bool has_bias = biases && row < job.product.tiles * kTileRows;
      job.words[32 + row / 2] =
          has_bias ? load_pair(biases + job.tile_rows[row / kTileRows] + row % kTileRows) : 0;
    }
  }

  MK_DEVICE void load_layer() const {
    static_assert(sizeof(Layer) <= 32 * sizeof(uint2));
    __syncwarp();
    if (lane_id() < sizeof(Layer) / sizeof(uint2))
      reinterpret_cast<uint2*>(&shared().layer)[lane_id()] =
          __ldg(reinterpret_cast<const uint2*>(step.layers + task.layer) + lane_id());
    __syncwarp();
  }

  // Lane r gets the number of row r's live columns.
  MK_DEVICE int positions_of_row() const {
    const int rows = step.rows;
    int positions = 0;
#pragma unroll
    for (int draft_index = 0; draft_index < kMaxPositions; ++draft_index) {
      const int column = lane_id() + draft_index * rows;
      positions += lane_id() < rows && column < kColumns && active >> column & 1;
    }
    return positions;
  }

  // A task whose share of this step's work is empty still waits and signals.
  MK_DEVICE void emit_idle() {
    emit(true, 0, [](Job& job) { job.op = Op::kIdle; });
  }
};

// Some consecutive rows of the staging area, which wraps around.
struct Piece {
  int first_row;
  MK_DEVICE char* row(int index) const {
    return shared().stage[(first_row + index) & (kStageRows - 1)];
  }
};

// Waits for each job's input counter, then copies its activations into the staging area.
struct Stager {
  const Step& step;
  Cursor<kPieces> next;
  Budget<kPieces> staged;
  int next_row = 0;
  const Job* unready = nullptr;  // whose input is still to be awaited
  timeline::FirstTime<Event::kReady> ready;

  // `copy` runs on every lane, and starts copies of `bytes` in all. The wait for the input comes
  // last, so that the addresses are at hand when it ends.
  template <class Copy>
  MK_DEVICE void stage(int rows, int bytes, Copy copy) {
    staged.spend(next.index, rows, kStageRows, shared().piece_free);
    Barrier& landed = shared().piece_full[next.index];
    if (unready) {
      await(step, unready->input, unready->task);
      ptx::fence_global_for_copy_engine();
      ready.stamp(step, unready->task);
      unready = nullptr;
    }
    copy(Piece{next_row}, landed);
    __syncwarp();
    if (lane_id() == 0) ptx::arrive_expecting(landed, bytes);
    next_row += rows;
    next.advance();
  }

  // An empty piece, which only tells the consumers that the job's input is ready.
  MK_DEVICE void stage_nothing() {
    stage(0, 0, [](Piece, Barrier&) {});
  }
};

struct Slot {
  int index;
  MK_DEVICE const char* bytes() const { return ring_slot(index); }
};

// Does the arithmetic. All consumer warps take and release every job, piece and slot.
struct Consumer {
  const Step& step;
  int warp;  // warp_id(), which the compiler knows to be the same on all lanes
  Cursor<kJobs> jobs;
  Cursor<kPieces> pieces;
  Cursor<kSlots> slots;
  int next_row = 0;
  Cursor<1> measurements;
  int last_measured = kNoCounter;
  timeline::FirstTime<Event::kComputing> computing;

  MK_DEVICE const Job& job() const { return shared().jobs[jobs.index]; }

  MK_DEVICE void await_job() const { jobs.await_filled(shared().job_planned); }

  MK_DEVICE void next_job() {
    if (warp_id() == 0) timeline::stamp(step, job().task, Event::kComputed);
    warp_arrive(shared().job_computed[jobs.index]);
    jobs.advance();
    await_job();
  }

  MK_DEVICE Piece take_piece() {
    pieces.await_filled(shared().piece_full);
    if (warp_id() == 0) computing.stamp(step, job().task);
    return {next_row};
  }

  // Follows `finish_reads`.
  MK_DEVICE void release_piece(int rows) {
    if (lane_id() == 0) ptx::arrive(shared().piece_free[pieces.index]);
    next_row += rows;
    pieces.advance();
  }

  MK_DEVICE void await_input() {
    take_piece();
    __syncwarp();
    release_piece(0);
  }

  // The storer measures each residual once, for the first job that reads it.
  MK_DEVICE void await_rms() {
    if (job().input.counter == last_measured) return;
    last_measured = job().input.counter;
    measurements.await_filled(&shared().measured);
    measurements.advance();
  }

  MK_DEVICE Slot take_slot() {
    slots.await_filled(shared().slot_full);
    const Slot slot{slots.index};
    slots.advance();
    return slot;
  }

  MK_DEVICE Slot last_slot() const { return {slots.back(1).index}; }

  // Reads of shared memory can be queued behind a slow global access. Without this, a release could
  // overtake them, and the next copy would overwrite a slot or a piece before they ran.
  MK_DEVICE void finish_reads() const {
    ptx::fence_shared_for_copy_engine();
    __syncwarp();
  }

  // Follows `finish_reads`.
  MK_DEVICE void release_slot(Slot slot) const {
    if (lane_id() == 0) ptx::arrive(shared().slot_free[slot.index]);
  }

  // The two may be the same slot.
  MK_DEVICE void release_slots(Slot first, Slot second) const {
    finish_reads();
    release_slot(first);
    if (second.index != first.index) release_slot(second);
  }
};

}  // namespace mk
