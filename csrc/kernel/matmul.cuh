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
  const CUtensorMap& map = producer.maps.weights[weights.map];
  const int tiles = job.product.tiles;
  const unsigned row_lines = unsigned(weights.depth) * Format::kValueBytes / kLineBytes,
                 chunk_lines = unsigned(weights.chunk) * Format::kValueBytes / kLineBytes;
  int line = weights.first_line;
#pragma unroll 1
  do {
    int tile = 0;
#pragma unroll 1
    do {
      const int2 rows = *reinterpret_cast<const int2*>(job.tile_rows + tile);
      const int2 lines{int(line + rows.x * row_lines), int(line + rows.y * row_lines)};
      const int tile_bytes = kTileRows * chunk_lines * kLineBytes;
      const bool lone = tile + 1 == tiles;
      if constexpr (Format::kScales == Scales::kOfBlocks)
        Format::stream_pair(producer, map, lines, tile_bytes, lone,
                            Format::scale_copier(weights, rows, line - weights.first_line, lone));
      else
        Format::stream_pair(producer, map, lines, tile_bytes, lone);
    } while ((tile += 2) < tiles);
  } while ((line += chunk_lines) != weights.first_line + row_lines);
}

MK_DEVICE void stream(Producer& producer, const Job& job) {
  if (is_fp8(job.product.weights))
    stream_as<Quantised>(producer, job);
  else
    stream_as<Bf16>(producer, job);
}

// A piece has a row for each of the job's columns, and no gaps.
MK_DEVICE int row_in_piece(unsigned columns, int column) {
  return __popc(columns & ((1u << column) - 1));
}

MK_DEVICE unsigned columns_of(const Job& job) { return kColumns > 1 ? job.columns : 1; }

MK_DEVICE void stage(Stager& stager, const Job& job, bool needs_rms) {
  const unsigned columns = columns_of(job);
  const int depth = job.product.weights.depth, chunk = job.product.weights.chunk;
  const int rows = __popc(columns), row_bytes = chunk * sizeof(bf16);
  const bf16* from = job.product.input;
#pragma unroll 1
  for (int left = depth; left > 0; left -= chunk, from += chunk) {
    stager.stage(rows, rows * row_bytes, [&](Piece piece, Barrier& landed) {
      const auto copy = [&](int row, int column) {
        ptx::copy_bulk(piece.row(row), from + column * depth, row_bytes, landed);
      };
      if (rows == kColumns) {
        if (ptx::elect_one())
#pragma unroll
          for (int column = 0; column < kColumns; ++column) copy(column, column);
      } else if (columns >> lane_id() & 1) {
        copy(row_in_piece(columns, lane_id()), lane_id());
      }
      // Only the epilogue needs the RMS, so it is summed while the last piece is being copied.
      if (needs_rms && left == chunk) norm::measure(stager.step);
    });
  }
}

MK_DEVICE unsigned group_of(unsigned columns, int group) {
  return columns >> group * kGroupColumns & 0xff;
}

using TileSums = float4[kTilePairs][kGroups];

template <class Format, int kBlocks>
MK_DEVICE void load_inputs(Consumer& consumer, uint4 (&inputs)[kGroups][kBlocks],
                           unsigned columns) {
  const Piece piece = consumer.take_piece();
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (kGroups > 1 && group_of(columns, group) == 0) continue;
    const int column = kColumns > 1 ? group * kGroupColumns + Format::column_of_lane() : 0;
    const char* row =
        columns >> column & 1 ? piece.row(row_in_piece(columns, column)) : shared().zeros;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      inputs[group][i] = Format::load_block(reinterpret_cast<const bf16*>(row) +
                                            consumer.warp * kBlock + i * kBlockStride);
  }
}

// `factor` turns the scale of a row into what its sums are multiplied by.
template <class Factor>
MK_DEVICE void scale_rows(TileSums& sums, const Job& job, int pairs, Factor factor) {
#pragma unroll
  for (int pair = 0; pair < kTilePairs; ++pair) {
    if (pair >= pairs) break;
    const float upper = factor(job.row_scales[2 * pair][lane_id() / 4]),
                lower = factor(job.row_scales[2 * pair + 1][lane_id() / 4]);
#pragma unroll
    for (float4& sum : sums[pair])
      sum = {sum.x * upper, sum.y * upper, sum.z * lower, sum.w * lower};
  }
}

// The warp has `kBlocks` blocks of each chunk.
template <class Format, int kBlocks>
MK_DEVICE void multiply(Consumer& consumer, TileSums& sums) {
  const Job& job = consumer.job();
  const unsigned kept_columns = columns_of(job);
  const int kept_chunk = job.product.weights.chunk, tiles = job.product.tiles;
  // 32 columns leave no register for two of those, so that build reads them anew for each chunk.
  const auto columns = [&] { return kColumns < 32 ? kept_columns : columns_of(job); };
  const auto chunk = [&] { return kColumns < 32 ? kept_chunk : job.product.weights.chunk; };
  int left = job.product.weights.depth;
#pragma unroll 1
  do {
    uint4 inputs[kGroups][kBlocks ? kBlocks : 1] = {};
    load_inputs<Format>(consumer, inputs, columns());
#pragma unroll
    for (int pair = 0; pair < kTilePairs; ++pair) {
      if (pair > 0 && 2 * pair >= tiles) break;
      const Format weights(consumer, 2 * pair + 1 == tiles);
      const auto release = [&] {
        weights.release(consumer);
        if (pair == 0) consumer.release_piece(__popc(columns()));
      };
      // Groups without a column multiply zeros. That is quicker than branching around them.
      const auto use = [&](int block, int half, uint4 operand) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const uint4 both = inputs[group][block];
          ptx::mma(sums[pair][group], operand,
                   half ? uint2{both.z, both.w} : uint2{both.x, both.y});
        }
      };
      if constexpr (kBlocks == 0)
        release();
      else
        weights.template for_each_operand<kBlocks>(consumer.warp, release, use);
    }
  } while ((left -= chunk()) > 0);
}

// Branches among the products would cost more than the products. So the loop is built once for each
// number of blocks that the model's matrices can give a warp.
template <class Format, int kBlocks = kMaxChunk / kBlockStride>
MK_DEVICE void multiply_blocks(Consumer& consumer, TileSums& sums, int blocks) {
  constexpr unsigned kCounts = Format::kValueBytes == 1 ? kFp8BlockCounts : kBf16BlockCounts;
  constexpr bool kOccurs = kCounts >> kBlocks & 1, kHasFewer = kCounts % (1 << kBlocks);
  if constexpr (kOccurs)
    if (!kHasFewer || blocks == kBlocks) return multiply<Format, kBlocks>(consumer, sums);
  if constexpr (kHasFewer) multiply_blocks<Format, kBlocks - 1>(consumer, sums, blocks);
}

// With `carried`, the sums hold other experts' terms, and there are no registers for a second set.
// So they are divided by these rows' scales before the products, and multiplied by them afterwards.
template <class Format>
MK_DEVICE void accumulate(Consumer& consumer, TileSums& sums, bool carried) {
  constexpr int kOwnedPairs = (kOwnedRows / kTileRows + 1) / 2;
  const Job& job = consumer.job();
  const bool carries = job.carries;
  const int blocks =
      (unsigned(job.product.weights.chunk) / kBlock + kConsumerWarps - 1 - consumer.warp) /
      kConsumerWarps;
  if constexpr (Format::kScales == Scales::kOfRows)
    if (carried)
      scale_rows(sums, job, kOwnedPairs,
                 [](float scale) { return ptx::reciprocal(scale) * (1 / Format::kGain); });
  multiply_blocks<Format>(consumer, sums, blocks);
  if constexpr (Format::kScales == Scales::kOfRows)
    scale_rows(sums, job, carries ? kOwnedPairs : kTilePairs,
               [](float scale) { return scale * Format::kGain; });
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
  for (bool carried = false;; carried = true, consumer.next_job()) {
    const bool carries = kExperts > 1 && consumer.job().carries;
    columns |= columns_of(consumer.job());
    if (is_fp8(consumer.job().product.weights))
      accumulate<Quantised>(consumer, sums, carried);
    else
      accumulate<Bf16>(consumer, sums, carried);
    if (!carries) break;
  }
  const Job& job = consumer.job();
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
