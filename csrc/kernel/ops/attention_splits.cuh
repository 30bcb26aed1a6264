// Divides attention so that every SM reads the same number of pages.
//
// The visible pages of all sequences, laid end to end, are cut into equal splits. A task is one
// split of one KV head, and leaves a partial for each column that it touches.
#pragma once

#include "kernel/roles.cuh"

namespace mk::attention {

// Lane r describes row r.
struct Division {
  int positions;
  int first_visible, first_page;
  int begin, end;  // in the pages of all rows
  int pages_per_split;

  MK_DEVICE Division(const Planner& planner) : positions(planner.positions_of_row()) {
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

// Lane i's word is the job's page i.
MK_DEVICE void plan(Planner& planner) {
  const Step& step = planner.step;
  const Layer& layer = planner.layer;
  const int kv_head = planner.task.first / planner.task.parts,
            split = planner.task.first % planner.task.parts;
  const float2 scales =
      kFp8Kv && layer.kv_scales ? float2{layer.kv_scales[0], layer.kv_scales[1]} : float2{1, 1};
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
                     job.kv = {layer.group, layer.key_row, layer.value_row, scales.x, scales.y};
                   });
    }
  }
}

}  // namespace mk::attention
