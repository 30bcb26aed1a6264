// A product's inputs on their way through the staging area.
//
// Each of a chunk's columns has a staged row, without gaps. A lone warp is slow, so the stager puts
// as many chunks into a piece as fit a part of the area.
#pragma once

#include "kernel/chunks.cuh"
#include "kernel/ops/norm.cuh"

namespace mk::matmul {

constexpr int kPieceRows = kStageRows / 2, kPieceChunks = std::min(kPieceRows, 8);

// Stages chunks that have all of a wide batch's columns, one in each piece.
MK_DEVICE void stage_whole_chunks(Stager& stager, const Product& product, bool needs_rms) {
  const int depth = product.weights.depth, chunk = product.weights.chunk;
  const bf16* input = product.input;
#pragma unroll 1
  for (int left = depth; left > 0; left -= chunk, input += chunk) {
    stager.stage(kColumns, kColumns * chunk * sizeof(bf16), [&](Piece piece, Barrier& landed) {
      shared().piece_chunks[stager.next.index] = 1;
      const bf16* from = input;
      if (ptx::elect_one())
#pragma unroll
        for (int column = 0; column < kColumns; ++column, from += depth)
          ptx::copy_bulk(piece.row(column), from, chunk * sizeof(bf16), landed);
      // Only the epilogue needs the RMS, so it is summed while the last piece is being copied.
      if (needs_rms && left == chunk) norm::measure(stager.step);
    });
  }
}

// Lanes 2i and 2i + 1 have the experts of the piece's chunk i.
MK_DEVICE void stage(Stager& stager, const Job& job, bool needs_rms) {
  const Chunks chunks(job);
  if (kColumns >= kPieceRows && chunks.experts == 0 && __popc(job.columns) == kColumns)
    return stage_whole_chunks(stager, job.product, needs_rms);
  const int depth = chunks.weights.depth, row_bytes = chunks.weights.chunk * sizeof(bf16);
  const unsigned each = unsigned(depth) / chunks.weights.chunk, second = lane_id() % 2;
  const unsigned experts = max(chunks.experts, 1),
                 all = (experts + chunks.pairs >> chunks.pairs) * each;
  const bf16* const input = job.product.input;
#pragma unroll 1
  for (unsigned done = 0; done < all;) {
    const unsigned index = done + lane_id() / 2, place = (index / each << chunks.pairs) + second;
    const bool exists = index < all && lane_id() < 2 * kPieceChunks;
    unsigned columns = 0;
    if (exists && second <= chunks.pairs && place < experts)
      columns = chunks.experts ? shared().used[place].columns : job.columns;
    const int rows = max(__popc(columns), from_partner(__popc(columns), 1));
    int end_row = rows;
#pragma unroll
    for (int distance = 2; distance < 2 * kPieceChunks; distance *= 2)
      if (const int before = __shfl_up_sync(kWholeWarp, end_row, distance); lane_id() >= distance)
        end_row += before;
    const bool fits = exists && (end_row <= kPieceRows || lane_id() < 2);
    const int count = __popc(__ballot_sync(kWholeWarp, fits)) / 2;
    if (!fits) columns = 0;
    const int bytes = __reduce_add_sync(kWholeWarp, __popc(columns)) * row_bytes;
    const bf16* from = input + (place * kMaxColumns * depth + index % each * chunks.weights.chunk);
    done += count;
    stager.stage(from_lane(end_row, 2 * count - 1), bytes, [&](Piece piece, Barrier& landed) {
#pragma unroll 1
      for (int row = end_row - rows; columns != 0; columns &= columns - 1, ++row)
        ptx::copy_bulk(piece.row(row) + second * kMaxChunk, from + (__ffs(columns) - 1) * depth,
                       row_bytes, landed);
      __syncwarp();
      shared().piece_chunks[stager.next.index] = count;
      if (needs_rms && done == all) norm::measure(stager.step);
    });
  }
}

MK_DEVICE unsigned group_of(unsigned columns, int group) {
  return columns >> group * kGroupColumns & 0xff;
}

// Holds a consumer warp's inputs for one chunk at a time.
template <class Format>
struct InputReader {
  typename Format::Inputs inputs;
  int chunks_left = 0;  // in the current piece

  MK_DEVICE void read(Consumer& consumer, const Chunks& chunks, bool has_share) {
    const unsigned columns = has_share ? chunks.columns(chunks.is_second(consumer.warp)) : 0;
    const Piece piece{consumer.next_row};
    const char* rows[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int column = kColumns > 1 ? group * kGroupColumns + Format::column_of_lane() : 0;
      const int row = __popc(columns & ((1u << column) - 1));
      rows[group] = columns >> column & 1 ? piece.row(row) : shared().zeros;
    }
    consumer.next_row += chunks.staged_rows();
    if (chunks_left == 0) {
      consumer.take_piece();
      chunks_left = shared().piece_chunks[consumer.pieces.index];
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
#pragma unroll
      for (int i = 0; i < sizeof(inputs[0]) / sizeof(uint4); ++i)
        inputs[group][i] = kGroups == 1 || group_of(columns, group)
                               ? Format::load_block(rows[group], consumer.warp, i)
                               : uint4{};
    if (--chunks_left > 0) return;
    consumer.finish_reads();
    consumer.release_piece(0);
  }
};

}  // namespace mk::matmul
