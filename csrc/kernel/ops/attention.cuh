// Attention over paged KV, split so that every SM reads the same number of pages.
//
// The visible pages of all sequences, laid end to end, are cut into equal splits. A task is one
// split of one KV head, and leaves a partial for each column that it touches. A sequence with a
// draft has several columns, which take turns at each page while it is in the ring.
//
// Pages load before this step's QKV is done, so new keys and values are read from the staging area.
// Appending them races with the page's load, a data race in PTX's terms, on rows that nobody reads.
#pragma once

#include "kernel/ops/qkv.cuh"
#include "kernel/ops/rope.cuh"

namespace mk::attention {

using qkv::kGroup;
constexpr int kHeadBytes = kHeadSize * sizeof(bf16);
constexpr int kStagedRows = 2;  // for each position
constexpr int kQueryBlocks = kHeadSize / 32;
constexpr int kOutputTiles = kHeadSize / 8 / kConsumerWarps;  // of 8 dimensions, for each warp
static_assert(kHeadSize % 64 == 0 && kPageTokens == 8 * kConsumerWarps && kGroup <= 8);
static_assert(kStagedRows * kMaxPositions <= kStageRows);

// With drafts, the addresses below are too many to stay in registers beside the widest product.
MK_DEVICE unsigned thread_id() {
  return kMaxPositions > 1 && kGroups > 2 ? ptx::reread_thread_index() : threadIdx.x;
}
MK_DEVICE int lane_id() { return thread_id() % 32; }
MK_DEVICE int warp_id() { return thread_id() / 32; }

// Lane r describes row r.
struct Division {
  int positions = 0;
  int first_visible, first_page;
  int begin, end;  // in the pages of all rows
  int pages_per_split;

  MK_DEVICE Division(const Planner& planner) {
    const int rows = planner.step.rows;
#pragma unroll
    for (int draft_index = 0; draft_index < kMaxPositions; ++draft_index) {
      const int column = lane_id() + draft_index * rows;
      positions += lane_id() < rows && column < kColumns && planner.active >> column & 1;
    }
    const int position = positions ? shared().position[lane_id()] : 0;
    first_visible = planner.layer.window ? position - planner.layer.window + 1 : -kMaxPositions;
    first_page = max(0, first_visible) / kPageTokens;
    const int pages = positions ? (position + positions - 1) / kPageTokens - first_page + 1 : 0;
    end = pages;
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(kWholeWarp, end, distance);
      if (lane_id() >= distance) end += before;
    }
    begin = end - pages;
    pages_per_split = (from_lane(end, 31) + planner.task.parts - 1) / planner.task.parts;
  }
};

// Along the pages neither the split nor the row ever falls, so each pair has a sum of its own.
MK_DEVICE int partial_index(int split, int row) { return split + row; }
constexpr int kPartialsPerPosition = kMaxSplits + kMaxColumns;

// As a constant, a single position takes the loops over positions out of the build.
MK_DEVICE int positions_of(const PageRun& run) { return kMaxPositions > 1 ? run.positions : 1; }

// Lane i's word is the job's page i.
MK_DEVICE void plan(Planner& planner) {
  const Step& step = planner.step;
  const Layer& layer = planner.layer;
  const int kv_head = planner.task.first / planner.task.parts,
            split = planner.task.first % planner.task.parts;
  const Division division(planner);
  const int shift = division.first_page - division.begin;
  const int own_begin = max(division.begin, split * division.pages_per_split) + shift;
  const int own_end = min(division.end, (split + 1) * division.pages_per_split) + shift;
  unsigned columns = __ballot_sync(kWholeWarp, own_begin < own_end);
  if (columns == 0) planner.emit_idle();
  while (columns != 0) {
    const int column = __ffs(columns) - 1;
    columns &= columns - 1;
    const int end = from_lane(own_end, column), positions = from_lane(division.positions, column),
              first_visible = from_lane(division.first_visible, column);
    const int* table = step.page_tables + (layer.group * kMaxColumns + column) * step.table_length;
    for (int page = from_lane(own_begin, column); page < end; page += 32) {
      const int pages = min(32, end - page);
      const bool carries = page + pages < end;
      planner.emit(!carries && columns == 0, lane_id() < pages ? table[page + lane_id()] : 0,
                   [&](Job& job) {
                     job.carries = carries;
                     job.pages = {.column = column,
                                  .kv_head = kv_head,
                                  .pages = pages,
                                  .positions = positions,
                                  .first_position = page * kPageTokens,
                                  .first_visible = first_visible,
                                  .partial = partial_index(split, column),
                                  .rotary = bool(layer.rotary),
                                  .qk_norm = layer.qk_norm};
                     job.kv = {layer.group, layer.key_row, layer.value_row};
                   });
    }
  }
}

// Where the keys or values of one of the job's pages start in their pool.
MK_DEVICE int pool_row(const Job& job, int page, bool values) {
  return (values ? job.kv.value_row : job.kv.key_row) +
         (job.words[page] * kKvHeads + job.pages.kv_head) * kPageTokens;
}

MK_DEVICE void stream(Producer& producer, const Job& job) {
  for (int i = 0; i < 2 * job.pages.pages; ++i)
    producer.fill_slot(producer.maps.pools[job.kv.pool], {0, pool_row(job, i / 2, i % 2), 0},
                       kPageTokens * kHeadBytes);
}

// A position's queries, key and value, placed so that 8 heads fall into different banks.
MK_DEVICE char* staged_head(Piece piece, int draft_index, int head) {
  return piece.row(kStagedRows * draft_index + head % 2) + head / 2 * (kHeadBytes + 32);
}

MK_DEVICE void stage(Stager& stager, const Job& job) {
  const int positions = positions_of(job.pages), bytes = positions * (kGroup + 2) * kHeadBytes;
  const bf16* from =
      stager.step.qkv + job.pages.column * qkv::kRows + job.pages.kv_head * qkv::kRowsPerKvHead;
  stager.stage(positions * kStagedRows, bytes, [&](Piece piece, Barrier& landed) {
    if (!ptx::elect_one()) return;
#pragma unroll 1
    for (int draft_index = 0; draft_index < positions;
         ++draft_index, from += stager.step.rows * qkv::kRows)
#pragma unroll
      for (int head = 0; head < kGroup + 2; ++head)
        ptx::copy_bulk(staged_head(piece, draft_index, head), from + head * kHeadSize, kHeadBytes,
                       landed);
  });
}

// Waits for the staged heads, and leaves them normed and turned.
MK_DEVICE Piece take_heads(Consumer& consumer, const PageRun& run) {
  rope::Rotation rotation(run, 0);
  const Piece piece = consumer.take_piece();
#pragma unroll 1
  for (int draft_index = 0; draft_index < positions_of(run); ++draft_index) {
    if (draft_index > 0) rotation = rope::Rotation(run, draft_index);
#pragma unroll 1
    for (int head = warp_id(); head <= kGroup; head += kConsumerWarps)
      rotation.apply(reinterpret_cast<bf16*>(staged_head(piece, draft_index, head)),
                     head == kGroup);
  }
  sync_consumers();
  return piece;
}

// What one position sees of a page. Tokens are counted from the page's start.
struct Visible {
  Piece piece;
  int first, first_staged;  // as from the sequence's first position
  int draft_index;

  MK_DEVICE bool has(int token) const {
    return token >= first + draft_index && token <= first_staged + draft_index;
  }

  // Hidden tokens read a staged one: their own rows may hold a NaN, which 0 would not cancel.
  MK_DEVICE const char* find(Slot page, int head, int token, int unit) const {
    if (token >= first + draft_index && token < first_staged)
      return page.bytes() + offset_in_box<kPageTokens>(token, unit);
    return staged_head(piece, min(max(token - first_staged, 0), draft_index), head) + unit * 16;
  }
};

// Two warps copy the staged keys and values that belong in the job's pages.
MK_DEVICE void append(const Step& step, const Job& job, Visible visible) {
  const int values = kConsumerWarps - 1 - warp_id();
  if (values > 1 || lane_id() >= kHeadBytes / sizeof(uint4)) return;
  bf16* pool = step.pools[job.kv.pool].base;
#pragma unroll 1
  for (int draft_index = 0; draft_index < positions_of(job.pages); ++draft_index) {
    const int token = visible.first_staged + draft_index;
    if (token < 0 || token >= job.pages.pages * kPageTokens) continue;
    const int64_t row = pool_row(job, token / kPageTokens, values) + token % kPageTokens;
    const char* staged = staged_head(visible.piece, draft_index, kGroup + values);
    __stcg(reinterpret_cast<uint4*>(pool + row * kHeadSize) + lane_id(),
           reinterpret_cast<const uint4*>(staged)[lane_id()]);
  }
}

// The running softmax of head lane / 4, and the warp's dimensions of its output.
struct Softmax {
  float peak = -1e30f;  // finite, since a position may see nothing of a page
  float mass = 0;
  float2 output[kOutputTiles] = {};
};

using Queries = uint4[kQueryBlocks];

MK_DEVICE void load_queries(Queries& queries, Piece piece, int draft_index) {
#pragma unroll
  for (int i = 0; i < kQueryBlocks; ++i)
    queries[i] = ptx::load_matrices(staged_head(piece, draft_index, lane_id() % 8 % kGroup) +
                                    (4 * i + lane_id() / 8) * 16);
}

// Each warp scores 8 of the page's tokens for all heads, and leaves them in shared memory.
MK_DEVICE void score_page(const Consumer& consumer, Slot slot, const Queries& queries,
                          Visible visible) {
  uint4 keys[kQueryBlocks];
#pragma unroll
  for (int i = 0; i < kQueryBlocks; ++i)
    keys[i] = ptx::load_matrices(
        visible.find(slot, kGroup, 8 * warp_id() + lane_id() % 8, 4 * i + lane_id() / 8));
  float4 even{}, odd{};
#pragma unroll
  for (int i = 0; i < kQueryBlocks; ++i) {
    ptx::mma(even, {queries[i].x, 0, queries[i].y, 0}, {keys[i].x, keys[i].y});
    ptx::mma(odd, {queries[i].z, 0, queries[i].w, 0}, {keys[i].z, keys[i].w});
  }
  const int token = 8 * warp_id() + 2 * (lane_id() % 4);
  shared().scores[consumer.score_buffer][lane_id() / 4][token / 2] = {
      visible.has(token) ? (even.x + odd.x) * kScoreScale : -INFINITY,
      visible.has(token + 1) ? (even.y + odd.y) * kScoreScale : -INFINITY};
}

// Each warp weighs all of the page's values for its own dimensions.
MK_DEVICE void weigh_page(const Consumer& consumer, Slot slot, Softmax& softmax, Visible visible) {
  float2 scores[8];
  float peak = softmax.peak;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    scores[i] = shared().scores[consumer.score_buffer][lane_id() / 4][4 * i + lane_id() % 4];
    peak = fmaxf(peak, fmaxf(scores[i].x, scores[i].y));
  }
  peak = fmaxf(peak, from_partner(peak, 1));
  peak = fmaxf(peak, from_partner(peak, 2));
  const float fade = ptx::exp2(softmax.peak - peak);
  softmax.peak = peak;
  softmax.mass *= fade;
  unsigned weights[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float low = ptx::exp2(scores[i].x - peak), high = ptx::exp2(scores[i].y - peak);
    softmax.mass += low + high;
    weights[i] = ptx::pack_bf16(low, high);
  }

  uint4 values[2][kOutputTiles];  // of 32 tokens each
#pragma unroll
  for (int half = 0; half < 2; ++half)
#pragma unroll
    for (int tile = 0; tile < kOutputTiles; ++tile)
      values[half][tile] = ptx::load_matrices_transposed(
          visible.find(slot, kGroup + 1, 32 * half + lane_id(), kOutputTiles * warp_id() + tile));
#pragma unroll
  for (int tile = 0; tile < kOutputTiles; ++tile) {
    float4 sums{softmax.output[tile].x * fade, softmax.output[tile].y * fade};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 both = values[i / 2][tile];
      ptx::mma(sums, {weights[2 * i], 0, weights[2 * i + 1], 0},
               i % 2 ? uint2{both.z, both.w} : uint2{both.x, both.y});
    }
    softmax.output[tile] = {sums.x, sums.y};
  }
}

// Registers cannot be indexed, so the positions take turns at the front.
MK_DEVICE void send_first_to_back(Softmax (&softmaxes)[kMaxPositions], int positions) {
  const Softmax first = softmaxes[0];
#pragma unroll
  for (int i = 0; i + 1 < kMaxPositions; ++i)
    softmaxes[i] = i + 1 < positions ? softmaxes[i + 1] : first;
  softmaxes[kMaxPositions - 1] = first;
}

MK_DEVICE void accumulate(Consumer& consumer, Softmax (&softmaxes)[kMaxPositions]) {
  const PageRun run = consumer.job().pages;
  const int positions = positions_of(run);
  Visible visible{take_heads(consumer, run), run.first_visible - run.first_position,
                  shared().position[run.column] - run.first_position};
  append(consumer.step, consumer.job(), visible);
  Queries queries;
  if (kMaxPositions == 1) load_queries(queries, visible.piece, 0);  // or registers would run out
  for (int page = 0; page < run.pages; ++page) {
    Slot keys = consumer.take_slot(), values = keys;
#pragma unroll 1
    for (int draft_index = 0; draft_index < positions; ++draft_index) {
      visible.draft_index = draft_index;
      if (kMaxPositions > 1) load_queries(queries, visible.piece, draft_index);
      score_page(consumer, keys, queries, visible);
      sync_consumers();
      if (draft_index == 0) values = consumer.take_slot();
      weigh_page(consumer, values, softmaxes[0], visible);
      if (positions > 1) send_first_to_back(softmaxes, positions);
      consumer.score_buffer ^= 1;  // with two buffers, one barrier is enough
    }
    consumer.release_slots(keys, values);
    visible.first -= kPageTokens, visible.first_staged -= kPageTokens;
  }
  consumer.release_piece(positions * kStagedRows);
}

MK_DEVICE void store_partial(const Step& step, int partial, int kv_head, const Softmax& softmax) {
  float mass = softmax.mass + from_partner(softmax.mass, 1);
  mass += from_partner(mass, 2);
  if (lane_id() / 4 >= kGroup) return;
  const int head = partial * kQueryHeads + kv_head * kGroup + lane_id() / 4;
  float2* own =
      reinterpret_cast<float2*>(step.partials + head * kHeadSize + 8 * kOutputTiles * warp_id());
  const float share = mass == 0 ? 0 : __fdividef(1.f, mass);
  for (int tile = 0; tile < kOutputTiles; ++tile)
    __stcg(own + 4 * tile + lane_id() % 4,
           {softmax.output[tile].x * share, softmax.output[tile].y * share});
  if (warp_id() == 0 && lane_id() % 4 == 0) __stcg(step.lse + head, softmax.peak + __log2f(mass));
}

MK_DEVICE void compute(Consumer& consumer) {
  Softmax softmaxes[kMaxPositions];
  for (;; consumer.next_job()) {
    accumulate(consumer, softmaxes);
    if (!consumer.job().carries) break;
  }
  const PageRun& run = consumer.job().pages;
#pragma unroll 1
  for (int draft_index = 0; draft_index < positions_of(run); ++draft_index) {
    store_partial(consumer.step, run.partial + draft_index * kPartialsPerPosition, run.kv_head,
                  softmaxes[0]);
    send_first_to_back(softmaxes, kMaxPositions);
  }
}

}  // namespace mk::attention
