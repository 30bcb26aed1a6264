// The layout of an SM's shared memory.
#pragma once

#include <algorithm>
#include <bit>

#include "kernel/job.cuh"

namespace mk {

constexpr int kConsumerWarps = 8;
enum Role { kPlanner = kConsumerWarps, kProducer, kStager, kStorer, kWarps };

constexpr int kSlotBytes = kTileRows * kMaxChunk * sizeof(bf16);
// The staging area has no padding, since copies that land off 128-byte lines are much slower.
constexpr int kRowBytes = kMaxChunk * sizeof(bf16);

constexpr int kGroupColumns = 8;
constexpr int kGroups = (kColumns + kGroupColumns - 1) / kGroupColumns;
constexpr int kExpertsInLanes = (kExperts + 31) / 32 * 32;
constexpr int kMostSlots = 14;
constexpr int kJobs = 16;
constexpr int kPieces = 16;
// A dense model's pieces have a row for every column, and it pays to have room for two of them.
constexpr int kProductRows = kColumns > (kExperts > 1 ? 16 : 8) ? 32 : kColumns > 4 ? 16 : 8;
constexpr int kRowsOfHeads = kHeadSize > 128 ? 4 : 2;  // what attention stages for one position
constexpr int kStageRows =
    std::max<int>(kProductRows, std::bit_ceil(unsigned(kRowsOfHeads* kMaxPositions)));

// Everything but the ring, which takes what is left.
struct Workspace {
  alignas(128) char stage[kStageRows][kRowBytes];
  uint4 router[kOwnedRows / kTileRows][kRouterRows];
  float4 peaks_and_masses[kConsumerWarps][4];  // of each pair of query heads
  float2 residual[kColumns][kOwnedRows / 2];
  alignas(16) float2 normed[kExperts > 1 ? kColumns : 1][kOwnedRows / 2];  // the router's input
  float inverse_rms[kColumns];
  int position[kColumns];
  float rope_frequencies[kTurnedPairs];

  Layer layer;  // the planner's

  // The current layer's routing.
  unsigned choices[kColumns][kTopK];
  float expert_weights[kGroups][kConsumerWarps];  // of the current job's columns
  unsigned takers[kExpertsInLanes];               // a bit for each column that chose the expert
  alignas(8) UsedExpert used[kMaxUsedExperts];

  Job jobs[kJobs];
  Barrier job_planned[kJobs], job_computed[kJobs], job_free[kJobs];
  int piece_chunks[kPieces];  // of a product's inputs
  Barrier routed, measured;
  Barrier piece_full[kPieces], piece_free[kPieces];
  Barrier slot_full[kMostSlots], slot_free[kMostSlots];

  Fault* faults;
  int timeout_ticks;

  alignas(8) float scales[kHasFp8 ? kMostSlots : 1][32];  // of the FP8 weights in each slot
};

constexpr int kSlots = (kSharedBytes - sizeof(Workspace)) / kSlotBytes;
static_assert(kSlots >= 4 && kSlots <= kMostSlots);

MK_DEVICE char* ring_slot(int index) { return ptx::shared_memory() + index * kSlotBytes; }
MK_DEVICE Workspace& shared() { return *reinterpret_cast<Workspace*>(ring_slot(kSlots)); }

}  // namespace mk
