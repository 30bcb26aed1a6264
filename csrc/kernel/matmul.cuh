// The one matrix product behind every projection.
//
// Two tiles of 8 weight rows are the wide operand of an mma, and a group of 8 batch columns the
// narrow one. The consumer warps split the depth and add their sums in a fixed order, so results
// repeat exactly.
#pragma once

#include "kernel/formats.cuh"
#include "kernel/inputs.cuh"

namespace mk::matmul {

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
  const int tile = lane_id() % kMaxTiles;
  job.tile_rows[tile] = row_of(tile);
}

// Describes an owner's rows of a matrix that adds to the residual.
MK_DEVICE void describe_owned(Job& job, const Task& task, Matrix weights, const bf16* input) {
  const int first_row = task.first * kTileRows;
  describe(job, {weights, input, task.tiles, false, first_row},
           [&](int tile) { return first_row + tile * kTileRows; });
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
  const int tiles = job.product.tiles;
  Chunks chunks(job);
#pragma unroll 1
  do {
    int tile = 0;
#pragma unroll 1
    do {
      const int2 rows = *reinterpret_cast<const int2*>(job.tile_rows + tile);
      Format::stream_pair(producer, chunks, rows, tile + 1 == tiles);
    } while ((tile += 2) < tiles);
  } while (chunks.advance());
}

MK_DEVICE void stream(Producer& producer, const Job& job) {
  if (is_fp8(job.product.weights))
    stream_as<Fp8>(producer, job);
  else
    stream_as<Bf16<>>(producer, job);
}

template <class Format>
MK_DEVICE void multiply(Consumer& consumer, TileSums& sums) {
  const int tiles = consumer.job().product.tiles, warp = consumer.warp;
  Chunks chunks(consumer.job());
  InputReader<Format> reader;
  Format weights(consumer, chunks.is_second(warp));
#pragma unroll 1
  do {
    const bool has_share = Format::has_share(chunks, warp);
    reader.read(consumer, chunks, has_share);
#pragma unroll
    for (int pair = 0; pair < kTilePairs; ++pair) {
      if (pair > 0 && 2 * pair >= tiles) break;
      const Turn turn{pair, 2 * pair + 1 == tiles, has_share};
      weights.multiply_pair(consumer, sums, reader.inputs, turn);
    }
  } while (chunks.advance());
}

// Branches among the products would cost more than the products. So the loop is built once for each
// number of blocks that the model's BF16 matrices can give a warp.
template <int kBlocks = kMaxChunk / kBlockStride>
MK_DEVICE void multiply_bf16(Consumer& consumer, TileSums& sums) {
  constexpr bool kOccurs = kBf16BlockCounts >> kBlocks & 1,
                 kHasFewer = kBf16BlockCounts % (1 << kBlocks);
  const int last_block = (kBlocks - 1) * kBlockStride + consumer.warp * kBlock;
  if constexpr (kOccurs)
    if (!kHasFewer || last_block < consumer.job().product.weights.chunk)
      return multiply<Bf16<kBlocks>>(consumer, sums);
  if constexpr (kHasFewer) multiply_bf16<kBlocks - 1>(consumer, sums);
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
  for (;; consumer.next_job()) {
    if (is_fp8(consumer.job().product.weights))
      multiply<Fp8>(consumer, sums);
    else
      multiply_bf16(consumer, sums);
    if (!kHasSharedExpert || !consumer.job().carries) break;
  }
  const Job& job = consumer.job();
  const unsigned columns = kColumns > 1 ? job.columns : 1;
  const bool has_rows = lane_id() < job.product.tiles * kTileRows / 2;
#pragma unroll 1
  for (int group = 0; group < kGroups; ++group, drop_first_group(sums)) {
    if (group_of(columns, group) == 0) continue;
    const int column = group * kGroupColumns + consumer.warp;
    const bool has_column = columns >> column & 1;
    const float2 total = add_across_warps(sums, has_column && has_rows);
    if (!has_column) continue;
    const float scale = job.product.normed ? shared().inverse_rms[column] : 1.f;
    float2 pair{total.x * scale, total.y * scale};
    if constexpr (kBiases) {
      const float2 bias = unpack_bf16(job.words[32 + lane_id()]);
      pair = {pair.x + bias.x, pair.y + bias.y};
    }
    epilogue(job, Sums{column, pair, has_rows});
  }
}

}  // namespace mk::matmul
