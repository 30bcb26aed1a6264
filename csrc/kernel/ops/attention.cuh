// Attention over one split of the paged KV, for all positions of a sequence at once.
//
// Pages load before this step's QKV is done, so new keys and values are read from the staging area.
// Appending them races with the page's load, a data race in PTX's terms, on rows that nobody reads.
#pragma once

#include "kernel/ops/attention_merge.cuh"
#include "kernel/ops/rope.cuh"

namespace mk::attention {

constexpr int kStagedHeadBytes = kHeadSize * sizeof(bf16);
static_assert(((kGroup + 1) / kRowsOfHeads + 1) * kStagedHeadBytes + 16 * (kGroup + 1) <=
              kRowBytes);

// Where the keys or values of one of the job's pages start in their pool.
MK_DEVICE int pool_row(const Job& job, int page, bool values) {
  return (values ? job.kv.value_row : job.kv.key_row) +
         (job.words[page] * kKvHeads + job.pages.kv_head) * kPageTokens;
}

MK_DEVICE void stream(Producer& producer, const Job& job) {
  for (int page = 0; page < job.pages.pages; ++page)
    for (int token = 0; token < kPageTokens; token += kBoxTokens)
      kv::Page::stream(producer, job.kv.pool, pool_row(job, page, false) + token,
                       pool_row(job, page, true) + token);
}

// A position's queries, key and value, placed so that 8 heads fall into different banks.
MK_DEVICE char* staged_head(Piece piece, int draft_index, int head) {
  return piece.row(kRowsOfHeads * draft_index + head % kRowsOfHeads) +
         head / kRowsOfHeads * kStagedHeadBytes + 16 * head;
}

MK_DEVICE void stage(Stager& stager, const Job& job) {
  const int positions = kMaxPositions > 1 ? job.pages.positions : 1;
  const bf16* from =
      stager.step.qkv + job.pages.column * kQkvRows + job.pages.kv_head * qkv::kRowsPerKvHead;
  const int bytes = positions * (kGroup + 2) * kStagedHeadBytes;
  stager.stage(positions * kRowsOfHeads, bytes, [&](Piece piece, Barrier& landed) {
    if (!ptx::elect_one()) return;
#pragma unroll 1
    for (int draft_index = 0; draft_index < positions;
         ++draft_index, from += stager.step.rows * kQkvRows)
#pragma unroll
      for (int head = 0; head < kGroup + 2; ++head)
        ptx::copy_bulk(staged_head(piece, draft_index, head), from + head * kHeadSize,
                       kStagedHeadBytes, landed);
  });
}

// Waits for the staged heads, applies QK norm and RoPE, and rounds keys and values as the cache
// does.
MK_DEVICE Piece take_heads(Consumer& consumer, Share share) {
  const Job& job = consumer.job();
  const rope::Rotation rotation(job.pages, share.draft_index);
  const Piece piece = consumer.take_piece();
#pragma unroll 1
  for (int head = share.index; head <= kGroup + kFp8Kv && !share.is_idle(); head += share.warps) {
    char* staged = staged_head(piece, share.draft_index, head);
    if (head <= kGroup) rotation.apply(reinterpret_cast<bf16*>(staged), head == kGroup);
    if (head >= kGroup)
      Format::round_in_place(staged, head == kGroup ? job.kv.key_scale : job.kv.value_scale);
  }
  sync_consumers();
  return piece;
}

// What one position sees. Tokens are counted from the start of the job's first page.
struct Visible {
  Piece piece;
  int first, first_staged, last;

  MK_DEVICE bool has(int token) const { return token >= first && token <= last; }

  // Hidden tokens read a staged one: their own rows may hold a NaN, which 0 would not cancel.
  MK_DEVICE kv::Row find(kv::Page page, bool values, int token) const {
    const kv::Row cached = kv::Row::in_box(page.plane(values), unsigned(token) % kBoxTokens);
    const int draft_index = kMaxPositions > 1 ? max(min(token, last) - first_staged, 0) : 0;
    const kv::Row staged = kv::Row::plain(staged_head(piece, draft_index, kGroup + values));
    return token >= first && token < first_staged ? cached : staged;
  }
};

// Copies a position's key and value into the cache, if they belong in one of the job's pages.
// `index` counts through the units of both.
MK_DEVICE void append(const Step& step, const Job& job, Visible visible, int draft_index,
                      int index) {
  const int token = visible.last, values = index / kv::kHeadUnits, unit = index % kv::kHeadUnits;
  if (token < 0 || token >= job.pages.pages * kPageTokens || values > 1) return;
  const int64_t row = pool_row(job, token / kPageTokens, values) + token % kPageTokens;
  const char* staged = staged_head(visible.piece, draft_index, kGroup + values);
  __stcg(reinterpret_cast<uint4*>(step.pools[job.kv.pool].base + row * kKvHeadBytes) + unit,
         reinterpret_cast<const uint4*>(staged)[unit]);
}

// Attends to the job's pages. The caller must release the piece, and the last page, which it gets.
MK_DEVICE kv::Page accumulate(Consumer& consumer, Softmax& softmax, Share share) {
  const Job& job = consumer.job();
  const int first_staged = shared().position[job.pages.column] - job.pages.first_position;
  const auto from_first_key = [](int first) { return kFirstKey ? max(first, kFirstKey) : first; };
  const Visible visible{
      take_heads(consumer, share),
      from_first_key(job.pages.first_visible + share.draft_index) - job.pages.first_position,
      first_staged, first_staged + share.draft_index};
  if (share.index == share.warps - 1 && !share.is_idle())
    for (int first = 0; first < 2 * kv::kHeadUnits; first += 32)
      append(consumer.step, job, visible, share.draft_index, first + lane_id());
  kv::Queries queries;
  Format::load_queries(queries, [&](int head) {
    return staged_head(visible.piece, share.is_idle() ? 0 : share.draft_index, head % kGroup);
  });
  const float scale = kFp8Kv ? kScoreScale * job.kv.key_scale : kScoreScale;
  const int tokens = job.pages.pages * kPageTokens;
  int block = share.is_idle() ? tokens : share.index * kBlockTokens;
  for (int page_end = kBoxTokens;; page_end += kBoxTokens) {
    const kv::Page page(consumer);
#pragma unroll 1
    for (; block < page_end; block += share.warps * kBlockTokens) {
      softmax.add_block(
          queries, scale,
          [&](bool values, int token) { return visible.find(page, values, block + token); },
          [&](int token) { return visible.has(block + token); });
    }
    if (page_end == tokens) return page;
    page.release(consumer);
  }
}

MK_DEVICE void compute(Consumer& consumer) {
  const Share share(consumer.job().pages, consumer.warp);
  for (Softmax softmax;; consumer.next_job()) {
    const kv::Page last = accumulate(consumer, softmax, share);
    const bool carries = consumer.job().carries;
    if (!carries) merge(consumer, softmax, share, last);
    last.release(consumer);
    consumer.release_piece(share.positions * kRowsOfHeads);
    if (!carries) return;
  }
}

}  // namespace mk::attention
