// The one matrix product behind every projection.
//
// Two tiles of 8 weight rows are the wide operand of an mma, and a group of 8 batch columns the
// narrow one. The consumer warps split the depth and add their sums in a fixed order, so results
// repeat exactly.
#pragma once

#include "kernel/formats.cuh"
#include "kernel/ops/norm.cuh"

namespace mk::matmul {

constexpr int kTilePairs = kMaxTiles / 2;

// What an epilogue gets: one warp has one column, and lane i has rows 2i and 2i + 1 of the job.
struct Sums {
  int column;
  float2 pair;
  bool present;  // false on lanes past the job's last row
};

// `row_of` gives the row of `weights` at which each of the job's tiles starts.
template <class RowOf>
MK_DEVICE void describe(Job& job, Product product, RowOf row_of) {
  job.product = product;
#pragma unroll
  for (int tile = 0; tile < kMaxTiles; ++tile) job.tile_rows[tile] = row_of(tile);
}

// Describes an owner's rows of a matrix that adds to the residual.
MK_DEVICE void describe_owned(Job& job, const Task& task, Matrix weights, const bf16* input,
                              int expert = 0) {
  const int first_row = task.first * kTileRows;
  describe(job, {weights, input, task.tiles, false, first_row},
           [&](int tile) { return expert * kHidden + first_row + tile * kTileRows; });
}

// Plans the task's tiles against the normed residual. Given a row of the output, `source` returns
// the row of `weights` that makes it.
template <class Source>
MK_DEVICE void plan_projection(Planner& planner, Matrix weights, Source source) {
  const int end = planner.task.first + planner.task.tiles;
  for (int first = planner.task.first; first < end; first += kMaxTiles) {
    const int tiles = min(kMaxTiles, end - first), first_row = first * kTileRows;
    planner.emit(first + tiles == end, 0, [&](Job& job) {
      describe(job, {weights, planner.step.normed, tiles, true, first_row},
               [&](int tile) { return source(first_row + tile * kTileRows); });
    });
  }
}

template <class Format>
MK_DEVICE void stream_as(Producer& producer, const Job& job) {
  const Matrix weights = job.product.weights;
  const int tiles = job.product.tiles;
  for (int start = 0; start < weights.depth; start += weights.chunk)
    for (int tile = 0; tile < tiles; tile += 2)
      Format::stream_pair(producer, weights, job.tile_rows + tile,
                          start * Format::kValueBytes / kLineBytes, tile + 1 == tiles);
}

MK_DEVICE void stream(Producer& producer, const Job& job) {
  if (is_fp8(job.product.weights))
    stream_as<Fp8>(producer, job);
  else
    stream_as<Bf16>(producer, job);
}

// A piece has a row for each of the job's columns, and no gaps.
MK_DEVICE int row_in_piece(unsigned columns, int column) {
  return __popc(columns & ((1u << column) - 1));
}

MK_DEVICE void stage(Stager& stager, const Job& job, bool needs_rms) {
  const unsigned columns = job.columns;
  const int depth = job.product.weights.depth, chunk = job.product.weights.chunk;
  const int rows = __popc(columns), row_bytes = chunk * sizeof(bf16);
  const int own_row = row_in_piece(columns, lane_id());
  const bf16* from = job.product.input + lane_id() * depth;
  for (int start = 0; start < depth; start += chunk) {
    stager.stage(rows, rows * row_bytes, [&](Piece piece, Barrier& landed) {
      if (columns >> lane_id() & 1)
        ptx::copy_bulk(piece.row(own_row), from + start, row_bytes, landed);
      // Only the epilogue needs the RMS, so it is summed while the last piece is being copied.
      if (needs_rms && start + chunk == depth) norm::measure(stager.step);
    });
  }
}

MK_DEVICE unsigned group_of(unsigned columns, int group) {
  return columns >> group * kGroupColumns & 0xff;
}

using Inputs = uint4[kGroups][kBlocksPerWarp];
using TileSums = float4[kTilePairs][kGroups];

template <class Format>
MK_DEVICE void load_inputs(Consumer& consumer, Inputs& inputs, unsigned columns) {
  const Piece piece = consumer.take_piece();
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (kGroups > 1 && group_of(columns, group) == 0) continue;
    const int column = group * kGroupColumns + Format::column_of_lane();
    const char* row =
        columns >> column & 1 ? piece.row(row_in_piece(columns, column)) : shared().zeros;
#pragma unroll
    for (int i = 0; i < kBlocksPerWarp; ++i)
      inputs[group][i] = Format::load_block(reinterpret_cast<const bf16*>(row) +
                                            warp_id() * kBlock + i * kBlockStride);
  }
}

MK_DEVICE void scale_rows(float4 (&sums)[kGroups], float upper, float lower) {
#pragma unroll
  for (float4& sum : sums) sum = {sum.x * upper, sum.y * upper, sum.z * lower, sum.w * lower};
}

// A lone tile, the last of an odd number, fills both halves of the mma.
template <class Format>
MK_DEVICE void multiply_pair(Consumer& consumer, float4 (&sums)[kGroups], const Inputs& inputs,
                             int blocks, bool lone) {
  const Format tiles(consumer, lone);
  // The sums may hold other experts' terms, and there are no registers for a second set. So they
  // are divided by these rows' scales before the products, and multiplied by them afterwards.
  float2 scales;
  if constexpr (Format::kScaled) {
    scales = tiles.scales();
    scale_rows(sums, __fdividef(1.f, scales.x), __fdividef(1.f, scales.y));
  }
  tiles.for_each_operand(blocks, [&](int block, int half, uint4 weights) {
  // Groups without a column multiply zeros. That is quicker than branching around them.
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint4 both = inputs[group][block];
      ptx::mma(sums[group], weights, half ? uint2{both.z, both.w} : uint2{both.x, both.y});
    }
  });
  if constexpr (Format::kScaled) scale_rows(sums, scales.x, scales.y);
  tiles.release(consumer);
}

template <class Format>
MK_DEVICE void accumulate(Consumer& consumer, TileSums& sums, unsigned columns) {
  const Product& product = consumer.job().product;
  const int depth = product.weights.depth, chunk = product.weights.chunk, tiles = product.tiles;
  const int blocks = (chunk / kBlock + kConsumerWarps - 1 - warp_id()) / kConsumerWarps;
  for (int start = 0; start < depth; start += chunk) {
    Inputs inputs = {};
    load_inputs<Format>(consumer, inputs, columns);
#pragma unroll
    for (int pair = 0; pair < kTilePairs; ++pair) {
      if (pair > 0 && 2 * pair >= tiles) break;
      multiply_pair<Format>(consumer, sums[pair], inputs, blocks, 2 * pair + 1 == tiles);
      if (pair == 0) consumer.release_piece(__popc(columns));
    }
  }
}

// Adds the warps' sums for the first group of columns, and hands warp w the group's column w.
MK_DEVICE float2 add_across_warps(const TileSums& sums, bool wanted) {
  sync_consumers();  // the previous sums have been read
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const int column = lane_id() % 4 * 2 + odd;
    if (column >= kColumns) continue;
    float* own = shared().warp_sums[warp_id()][column] + lane_id() / 4;
#pragma unroll
    for (int pair = 0; pair < kTilePairs; ++pair) {
      own[2 * pair * kTileRows] = odd ? sums[pair][0].y : sums[pair][0].x;
      own[(2 * pair + 1) * kTileRows] = odd ? sums[pair][0].w : sums[pair][0].z;
    }
  }
  sync_consumers();
  float2 total{};
  if (wanted) {
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps; ++warp) {
      const float2 part =
          reinterpret_cast<const float2*>(shared().warp_sums[warp][warp_id()])[lane_id()];
      total.x += part.x, total.y += part.y;
    }
  }
  return total;
}

// Registers cannot be indexed, so the epilogue's loop moves each group to the front in turn.
MK_DEVICE void drop_first_group(TileSums& sums) {
#pragma unroll
  for (auto& pair : sums)
#pragma unroll
    for (int group = 1; group < kGroups; ++group) pair[group - 1] = pair[group];
}

template <class Epilogue>
MK_DEVICE void compute(Consumer& consumer, Epilogue epilogue) {
  static_assert(kGroupColumns == kConsumerWarps);
  TileSums sums = {};
  unsigned columns = 0;
  for (;; consumer.next_job()) {
    const unsigned own = consumer.job().columns;
    const bool carries = consumer.job().carries;
    if (is_fp8(consumer.job().product.weights))
      accumulate<Fp8>(consumer, sums, own);
    else
      accumulate<Bf16>(consumer, sums, own);
    columns |= own;
    if (!carries) break;
  }
  const Job& job = consumer.job();
  const bool has_rows = lane_id() < job.product.tiles * kTileRows / 2;
#pragma unroll 1
  for (int group = 0; group < kGroups; ++group, drop_first_group(sums)) {
    if (group_of(columns, group) == 0) continue;
    const int column = group * kGroupColumns + warp_id();
    const bool has_column = columns >> column & 1;
    const float2 total = add_across_warps(sums, has_column && has_rows);
    if (!has_column) continue;
    const float scale = job.product.normed ? shared().inverse_rms[column] : 1.f;
    epilogue(job, Sums{column, {total.x * scale, total.y * scale}, has_rows});
  }
}

}  // namespace mk::matmul
