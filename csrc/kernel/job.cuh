// A job is a part of a task with every run-time choice made. The planner writes jobs into shared
// memory, and each other role walks the same jobs in the same order.
#pragma once

#include "kernel/lanes.cuh"
#include "layout.h"

namespace mk {

constexpr int kNoLayer = -1, kDense = -1;
constexpr int kSharedExpert = kExperts;  // its number, its activations' place and its gate's row

// Multiplies up to kMaxTiles tiles of 8 weight rows by the job's columns.
struct Product {
  Matrix weights;
  const bf16* input;  // [column][depth]
  int tiles;
  bool normed;  // the input is not yet divided by its RMS, so the sums must be
  int first_output;
  int output_stride;  // between columns, for an output whose width differs by layer
  int experts;        // unless 0, it sums that many used experts, each with inputs of its own
};

// Attends from one sequence's queries to up to 32 pages of one KV head.
struct PageRun {
  int column, kv_head, pages;
  int positions;       // the sequence's live columns, of which `column` is the first
  int first_position;  // of the first page
  int first_visible;   // the first position in the window of `column`; may be negative
  int partial;
  bool rotary;
  const bf16* qk_norm;
};

// One value head of a sequence's recurrent state.
struct StateHead {
  float *slot, *edge_slot;  // the second, unless null, gets a copy at each page edge
  char* journal;
  const bf16 *convolution, *norm;
  int column, positions;  // as in a PageRun
  int index;
  float step_bias, log_rate;
};

// Every second row of some weights, from the last, which is the one that is needed latest.
struct AlternateRows {
  int end_line, row_lines, count;
};

// The same few lines of every expert's weights.
struct ExpertLines {
  int first, stride, count;
};

struct UsedExpert {
  int expert;
  unsigned columns;
};

struct Range {
  int first, count;
};

// Where one layer's keys and values lie in their pool, in rows of one head's width.
struct KvPlace {
  int pool, key_row, value_row;
  float key_scale, value_scale;  // an FP8 cache stores them divided by these
};

struct Job {
  Op op;
  int task;
  Wait input;
  int signal;        // kNoCounter on all but a task's last job
  unsigned columns;  // a bit for each batch column that takes part
  bool carries;      // the next job continues this attention, so nothing is stored yet
  int router_layer;  // whose router a published residual feeds, or kNoLayer
  int expert;        // whose routing weight applies, or kDense
  int layer;
  union {
    struct {
      Product product;
      alignas(8) int tile_rows[kMaxTiles];
    };
    struct {
      PageRun pages;
      KvPlace kv;
    };
    StateHead head;
    Range slices;        // of the attention partials, to merge
    AlternateRows rows;  // to prefetch
    ExpertLines lines;   // to prefetch, of the experts that are chosen
  };
  // One for each lane; the operation gives them their meaning. With biases, a product has one more
  // for each pair of its rows.
  unsigned words[32 + kBiases * kMaxTiles * kTileRows / 2];
};

MK_DEVICE bool is_product(Op op) { return op >= Op::kQkv; }
// These three are no cases of the switches, so that other models' builds have no trace of them.
MK_DEVICE bool is_join(Op op) { return kDrafter && op == Op::kJoin; }
MK_DEVICE bool is_delta_net(Op op) { return kHasDeltaNet && op == Op::kDeltaNet; }
MK_DEVICE bool is_shared_expert(Op op) { return kHasSharedExpert && op >= Op::kSharedGateUp; }
MK_DEVICE bool is_shared(int expert) { return kHasSharedExpert && expert == kSharedExpert; }
MK_DEVICE bool is_fp8(const Matrix& weights) { return kHasFp8 && weights.scales != nullptr; }

}  // namespace mk
