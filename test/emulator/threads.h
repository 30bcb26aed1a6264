// Runs a CUDA grid on one host thread, with a fibre for each of its threads.
//
// A warp's lanes take turns until one has to wait. Warps run in a seeded random order, and copies
// land after a random delay. Memory is sequentially consistent, so a missing fence goes unnoticed.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <random>
#include <vector>

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace mk {
inline char (*block_memory)[];
}

namespace emulator {

constexpr int kLanes = 32, kStackBytes = 32 << 10;

struct Block {
  dim3 index;
  std::vector<char> shared;
  struct {
    int arrived, lap;
  } barriers[2];
};

struct Warp {
  Block* block;
  int index, lane, live;
  struct {
    jmp_buf place;
    bool started, ended;
    int exchanges;
  } lanes[kLanes];
  alignas(16) char offered[2][kLanes][48];
};

inline std::mt19937 random;
inline std::function<void()> kernel;
inline std::vector<std::function<void()>> copies;
inline char* stacks;
inline Warp *warps, *warp;
inline jmp_buf scheduler;
inline int64_t rounds;
inline bool trapped;

inline void run_lane();

// Goes on with the current lane of the current warp.
[[noreturn]] inline void enter() {
  auto& lane = warp->lanes[warp->lane];
  threadIdx = warp->index * kLanes + warp->lane;
  if (lane.started) _longjmp(lane.place, 1);
  lane.started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = stacks + ((warp - warps) * kLanes + warp->lane) * size_t(kStackBytes);
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, run_lane, 0);
  setcontext(&start);
  __builtin_unreachable();
}

[[noreturn]] inline void enter_next_lane() {
  do warp->lane = (warp->lane + 1) % kLanes;
  while (warp->lanes[warp->lane].ended);
  enter();
}

inline void run_lane() {
  kernel();
  warp->lanes[warp->lane].ended = true;
  if (--warp->live == 0) _longjmp(scheduler, 1);
  enter_next_lane();
}

[[gnu::noinline]] inline void let_other_warps_run() {
  if (!_setjmp(warp->lanes[warp->lane].place)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] inline void let_other_lanes_run() {
  if (!_setjmp(warp->lanes[warp->lane].place)) enter_next_lane();
}

// Every lane offers a value, and gets a function from a lane to its value.
template <class T>
auto exchange(const T& value) {
  static_assert(sizeof(T) <= sizeof warp->offered[0][0]);
  const int exchanges = ++warp->lanes[warp->lane].exchanges;
  auto& offered = warp->offered[exchanges % 2];
  std::memcpy(offered[warp->lane], &value, sizeof value);
  let_other_lanes_run();
  if (warp->lane == 0)  // Lanes that have parted ways would hang or misread on a GPU.
    for (auto& lane : warp->lanes) trapped |= !lane.ended && lane.exchanges != exchanges;
  return [&offered](int lane) { return *reinterpret_cast<const T*>(offered[lane & 31]); };
}

inline void meet(int barrier, int threads) {
  exchange(0);
  if (warp->lane != 0) return;
  auto& [arrived, lap] = warp->block->barriers[barrier];
  const int own_lap = lap;
  if ((arrived += kLanes) == threads) arrived = 0, ++lap;
  while (lap == own_lap) let_other_warps_run();
}

[[gnu::noinline]] inline void run(Warp& chosen) {
  warp = &chosen;
  blockIdx = warp->block->index;
  const auto address = reinterpret_cast<uintptr_t>(warp->block->shared.data());
  mk::block_memory = reinterpret_cast<char (*)[]>((address + 1023) / 1024 * 1024);
  if (!_setjmp(scheduler)) enter();
}

inline void land_some_copies() {
  std::erase_if(copies, [](auto& copy) { return random() % 2 && (copy(), true); });
}

// All blocks are resident at once. Shared memory starts as NaNs.
inline void launch(dim3 grid, dim3 block, size_t bytes, std::function<void()> body,
                   dim3 first = {0, 0}) {
  gridDim = grid, blockDim = block, kernel = body;
  const int each = block.x / kLanes;
  std::vector<Block> blocks(grid.x * grid.y);
  std::vector<Warp> all(blocks.size() * each);
  std::vector<Warp*> live;
  for (size_t i = 0; i < blocks.size(); ++i)
    blocks[i] = {dim3(first.x + i % grid.x, first.y + i / grid.x),
                 std::vector<char>(bytes + 1024, -1)};
  for (size_t i = 0; i < all.size(); ++i)
    live.push_back(&(all[i] = {&blocks[i / each], int(i % each), 0, kLanes}));
  const auto memory = std::make_unique_for_overwrite<char[]>(all.size() * kLanes * kStackBytes);
  stacks = memory.get(), warps = all.data();
  for (copies.clear(); !live.empty() && !trapped; ++rounds) {
    std::ranges::shuffle(live, random);
    for (Warp* one : live)
      if (random() % 4 && !trapped) run(*one);
    std::erase_if(live, [](Warp* one) { return one->live == 0; });
    land_some_copies();
  }
}

}  // namespace emulator
