// How the copy engine fills a ring slot: with one box of a tensor map.
//
// A box arrives as lines of 128 bytes, ordered [line of the row][row], with each line's 16-byte
// units swizzled by the row so that ldmatrix meets no bank conflict.
#pragma once

#include "kernel/shared.cuh"

namespace mk {

constexpr int kLineBytes = kLineValues * sizeof(bf16);
constexpr int kKvHeadBytes = kHeadSize * (kFp8Kv ? 1 : 2);
constexpr int kTokensPerLine = kKvHeadBytes < kLineBytes ? kLineBytes / kKvHeadBytes : 1;
// A box of keys or values is a whole page, or half of one if that is all that fits a slot.
constexpr int kBoxTokens = std::min(kPageTokens, kSlotBytes / kKvHeadBytes);

struct TensorMaps {
  // [line of a head][row of the pool][value]. A box is of one head. Heads shorter than a line
  // share one with the next token's.
  CUtensorMap pools[kCacheGroups];
  // [any line among the weights][8 rows from there on][value]: one map for all matrices of a row
  // length. CUDA documents only nested strides. These overlap, which the copy engine accepts.
  CUtensorMap weights[kWeightMaps];
};

template <int kRows>
MK_DEVICE int offset_in_box(int row, int unit) {
  return (unit / 8 * kRows + row) * kLineBytes + ((unit ^ row) & 7) * 16;
}

}  // namespace mk
