// The one matrix product behind every projection.
//
// Two tiles of 8 weight rows are the wide operand of an mma, and a group of 8 batch columns the
// narrow one. The consumer warps split the depth and add their sums in a fixed order, so results
// repeat exactly.
#pragma once

#include "kernel/formats.cuh"
#include "kernel/ops/norm.cuh"

namespace mk::matmul {

// In an epilogue, a warp has up to 64 rows of one column. A narrow batch leaves half of the warps
// without a column, so its jobs can be taller, and those warps take the further rows.
constexpr int kWarpRows = 64;
constexpr bool kTall = kMaxTiles * kTileRows > kWarpRows;
constexpr int kColumnWarps = kTall ? 4 : kConsumerWarps;
static_assert(kColumnWarps >= std::min(kColumns, kGroupColumns) && kOwnedRows <= kWarpRows);

MK_DEVICE int column_of(int group, int warp) {
  return kTall ? warp % kColumnWarps : group * kGroupColumns + warp;
}
MK_DEVICE int first_row_of(int warp) { return kTall ? warp / kColumnWarps * kWarpRows : 0; }

// What a lane gets in an epilogue: two adjacent rows of the job.
struct Sums {
  int column, row;
  float2 pair;
  bool present;  // false past the job's last row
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
    stream_as<Bf16>(producer, job);
}

// It keeps the last slot.
template <class Format>
MK_DEVICE void multiply(Consumer& consumer, TileSums& sums) {
  const int tiles = consumer.job().product.tiles;
  Chunks chunks(consumer.job());
  InputReader reader;
#pragma unroll 1
  do {
    const bool has_share = Format::has_share(chunks, consumer.warp);
    reader.read(consumer, chunks, !has_share && !Format::kSkipsEmptyShares);
#pragma unroll
    for (int pair = 0; pair < kTilePairs; ++pair) {
      if (pair > 0 && 2 * pair >= tiles) break;
      const Turn turn{2 * pair + 1 == tiles, chunks.is_last() && 2 * pair + 2 >= tiles, has_share};
      Format::multiply_pair(consumer, chunks, sums[pair], reader.inputs, turn);
    }
  } while (chunks.advance());
}

// The sums of one group of columns, from each warp to each. They borrow a slot, which leaves more
// room for the ring.
struct SumTable {
  using Table = float[kConsumerWarps][kConsumerWarps][kWarpRows];
  static_assert(sizeof(Table) <= kSlotBytes);

  Slot slot;

  // The swizzle spreads the pairs of columns over the banks.
  MK_DEVICE float& at(int from, int to, int row) const {
    return (*reinterpret_cast<Table*>(ring_slot(slot.index)))[from][to][row ^ to / 2 * 8];
  }
};

// Adds the warps' sums for the first group of columns, and hands each warp its part.
MK_DEVICE float2 add_across_warps(int warp, const TileSums& sums, SumTable table, bool wanted) {
  sync_consumers();  // the slot's weights, or the previous sums, have been read
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const int column = lane_id() % 4 * 2 + odd;
    if (column >= kColumns) continue;
#pragma unroll
    for (int pair = 0; pair < kTilePairs; ++pair) {
      const int first_row = 2 * pair * kTileRows, row = first_row % kWarpRows + lane_id() / 4;
      const int to = column + first_row / kWarpRows * kColumnWarps;
      table.at(warp, to, row) = odd ? sums[pair][0].y : sums[pair][0].x;
      table.at(warp, to, row + kTileRows) = odd ? sums[pair][0].w : sums[pair][0].z;
    }
  }
  sync_consumers();
  float2 total{};
  if (wanted) {
#pragma unroll
    for (int from = 0; from < kConsumerWarps; ++from) {
      const float2 part = reinterpret_cast<const float2&>(table.at(from, warp, 2 * lane_id()));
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
  const Job& job = consumer.job();
  if (is_fp8(job.product.weights))
    multiply<Fp8>(consumer, sums);
  else
    multiply<Bf16>(consumer, sums);
  const SumTable table{consumer.last_slot()};
  if (job.product.normed) consumer.await_rms();
  const unsigned columns = kColumns > 1 ? job.columns : 1;
  const int rows = job.product.tiles * kTileRows, first_row = first_row_of(consumer.warp);
  const int row = first_row + 2 * lane_id();
#pragma unroll 1
  for (int group = 0; group < kGroups; ++group, drop_first_group(sums)) {
    if (group_of(columns, group) == 0) continue;
    const int column = column_of(group, consumer.warp);
    const bool has_column = columns >> column & 1 && (!kTall || first_row < rows);
    const float2 total = add_across_warps(consumer.warp, sums, table, has_column && row < rows);
    if (columns >> group * kGroupColumns >> kGroupColumns == 0)
      consumer.release_slots(table.slot, table.slot);
    if (!has_column) continue;
    const float scale = job.product.normed ? shared().inverse_rms[column] : 1.f;
    float2 pair{total.x * scale, total.y * scale};
    if constexpr (kBiases) {
      const float2 bias = unpack_bf16(row < rows ? job.words[32 + row / 2] : 0);
      pair = {pair.x + bias.x, pair.y + bias.y};
    }
    epilogue(job, Sums{column, row, pair, row < rows});
  }
}

}  // namespace mk::matmul
