// A product's inputs on their way through the staging area.
//
// Each of a chunk's columns has a staged row, without gaps. A lone warp is slow, so the stager puts
// as many chunks into a piece as fit a part of the area.
#pragma once

#include "kernel/chunks.cuh"

namespace mk::matmul {

constexpr int kPieceRows = kStageRows / 2, kPieceChunks = std::min(kPieceRows, 8);

// The quick case: one matrix, and every column of the build.
MK_DEVICE void stage_whole_chunks(Stager& stager, const Product& product) {
  constexpr int kChunks = (kPieceRows + kColumns - 1) / kColumns;
  const int depth = product.weights.depth, chunk = product.weights.chunk;
  const int row_bytes = chunk * sizeof(bf16);
  const bf16* input = product.input;
#pragma unroll 1
  for (int left = unsigned(depth) / chunk; left > 0; left -= kChunks, input += kChunks * chunk) {
    const int count = min(left, kChunks), rows = count * kColumns;
    stager.stage(rows, rows * row_bytes, [&](Piece piece, Barrier& landed) {
      shared().piece_chunks[stager.next.index] = count;
      if (ptx::elect_one())
#pragma unroll
        for (int row = 0; row < kChunks * kColumns; ++row)
          if (row / kColumns < count)
            ptx::copy_bulk(piece.row(row), input + row / kColumns * chunk + row % kColumns * depth,
                           row_bytes, landed);
    });
  }
}

// Lanes 2i and 2i + 1 have the experts of the piece's chunk i.
MK_DEVICE void stage(Stager& stager, const Job& job) {
  const Chunks chunks(job);
  if (chunks.experts == 0 && __popc(job.columns) == kColumns)
    return stage_whole_chunks(stager, job.product);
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
    });
  }
}

MK_DEVICE unsigned group_of(unsigned columns, int group) {
  return columns >> group * kGroupColumns & 0xff;
}

// A consumer warp takes 128 values of a chunk, and a lane four blocks of those, of one row or
// column.
constexpr int kWarpValues = kMaxChunk / kConsumerWarps, kBlockValues = 8, kBlocks = 4;
using Inputs = uint4[kGroups][kBlocks];

// Where a lane's block lies in the chunk. The order avoids bank conflicts in the ring. It is not
// the mma's usual order along the depth, but both operands agree on it.
MK_DEVICE int own_block(int warp, int block) {
  const int part = lane_id() % 4;
  return warp * (kWarpValues / kBlockValues) + part * kBlocks + (block ^ (part & 2));
}

// Holds a consumer warp's inputs for one chunk at a time.
struct InputReader {
  Inputs inputs;
  int chunks_left = 0;  // in the current piece

  MK_DEVICE void read(Consumer& consumer, const Chunks& chunks, bool as_zeros) {
    const unsigned columns = as_zeros ? 0 : chunks.columns(chunks.is_second(consumer.warp));
    const Piece piece{consumer.next_row};
    consumer.next_row += chunks.staged_rows();
    if (chunks_left == 0) {
      consumer.take_piece();
      chunks_left = shared().piece_chunks[consumer.pieces.index];
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int column = kColumns > 1 ? group * kGroupColumns + lane_id() / 4 : 0;
      const char* row = piece.row(__popc(columns & ((1u << column) - 1)));
      // Odd columns load their blocks in swapped pairs, which avoids the even ones' banks.
      const bool odd = kColumns >= kGroupColumns && lane_id() & 4;
      uint4 raw[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i)
        raw[i] = columns >> column & 1
                     ? reinterpret_cast<const uint4*>(row)[own_block(consumer.warp, i) ^ odd]
                     : uint4{};
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) inputs[group][i] = odd ? raw[i ^ 1] : raw[i];
    }
    if (--chunks_left > 0) return;
    consumer.finish_reads();
    consumer.release_piece(0);
  }
};

}  // namespace mk::matmul
