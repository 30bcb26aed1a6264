// Walks along the depth of a product, in the chunks that fit a ring slot.
//
// A sum over experts goes through them in turn. Where an expert's FP8 rows fill at most half a
// slot, a chunk has a second expert, in the other half of the slot and of the staged rows.
#pragma once

#include "kernel/roles.cuh"

namespace mk::matmul {

struct Chunks {
  static constexpr int kHalfLines = kMaxChunk / kLineBytes / 2;

  const Matrix weights;
  const int experts;
  const bool pairs;
  int place = 0, first_value = 0;
  UsedExpert first, second{};

  MK_DEVICE explicit Chunks(const Job& job)
      : weights(job.product.weights),
        experts(kExperts > 1 ? job.product.experts : 0),
        pairs(kHasNarrowExperts && experts > 0 && is_fp8(weights)),
        first{0, job.columns} {
    load_experts();
  }

  MK_DEVICE bool is_last() const {
    return first_value + weights.chunk == weights.depth && place + 1 + pairs >= experts;
  }

  // Returns false after the last.
  MK_DEVICE bool advance() {
    if (is_last()) return false;
    if ((first_value += weights.chunk) < weights.depth) return true;
    first_value = 0, place += 1 + pairs;
    load_experts();
    return true;
  }

  MK_DEVICE void load_experts() {
    if (experts > 0) first = shared().used[place];
    if (pairs) second = has_second() ? shared().used[place + 1] : UsedExpert{};
  }

  MK_DEVICE bool has_second() const { return pairs && place + 1 < experts; }

  MK_DEVICE unsigned columns(bool of_second) const {
    return kColumns == 1 ? 1 : of_second ? second.columns : first.columns;
  }

  // Each expert's columns take the rows of a piece from the top, without gaps.
  MK_DEVICE int staged_rows() const { return max(__popc(columns(false)), __popc(columns(true))); }

  // Where in the weights an expert's row `row` is.
  MK_DEVICE unsigned row(bool of_second, int row) const {
    return (of_second ? second.expert : first.expert) * kHidden + row;
  }

  template <int kValueBytes>
  MK_DEVICE int3 box(bool of_second, int first_row) const {
    constexpr unsigned kValues = kLineBytes / kValueBytes;
    const unsigned line =
        row(of_second, first_row) * (weights.depth / kValues) + first_value / kValues;
    return {0, 0, int(weights.first_line + line)};
  }

  // These three are about the lines of a slot in FP8.
  MK_DEVICE bool is_second(int line) const { return pairs && line >= kHalfLines; }
  MK_DEVICE int line_of_expert(int line) const { return line - is_second(line) * kHalfLines; }
  MK_DEVICE bool has_line(int line) const {
    return line_of_expert(line) * kLineBytes < weights.chunk && is_second(line) <= has_second();
  }
};

}  // namespace mk::matmul
