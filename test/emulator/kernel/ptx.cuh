// Takes the place of csrc/kernel/ptx.cuh: what the PTX manual says that each instruction does.
#pragma once

#include <cuda_runtime.h>

#define MK_DEVICE inline

namespace mk {

struct bf16 {
  uint16_t bits;

  bf16(float value) {
    const unsigned all = __float_as_uint(value);
    bits = isnan(value) ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  operator float() const { return __uint_as_float(bits << 16); }
};

struct alignas(8) Barrier {
  uint8_t arrivals, pending, parity;
  int bytes;
};

namespace ptx {

inline char* shared_memory() { return *block_memory; }
inline void check_shared_memory() {}
inline uint64_t nanoseconds() { return clock64(); }
inline float exp2(float x) { return exp2f(x); }
inline unsigned pack_bf16(float low, float high) { return bf16(low).bits | bf16(high).bits << 16; }

inline unsigned pack_fp16(float low, float high) {
  const auto bits = [](float x) {
    return std::bit_cast<uint16_t>(_Float16(std::clamp(x, -65504.f, 65504.f)));
  };
  return bits(low) | bits(high) << 16;
}

inline float2 unpack_fp16(unsigned pair) {
  return {std::bit_cast<_Float16>(uint16_t(pair)), std::bit_cast<_Float16>(uint16_t(pair >> 16))};
}

inline float from_fp8(uint8_t byte) {
  const int exponent = byte >> 3 & 15;
  if ((byte & 127) == 127) return NAN;
  return ldexpf((exponent ? 8 : 0) + (byte & 7), max(exponent, 1) - 10) * (byte & 128 ? -1 : 1);
}

inline uint16_t pack_fp8(float low, float high) {
  const auto nearest = [](float x) {
    if (isnan(x)) return 127;
    int byte = 0;  // a tie goes to the even one
    for (; byte < 126; ++byte) {
      const float middle = (from_fp8(byte) + from_fp8(byte + 1)) / 2;
      if (fabsf(x) < middle || (fabsf(x) == middle && byte % 2 == 0)) break;
    }
    return signbit(x) ? byte | 128 : byte;
  };
  return nearest(low) | nearest(high) << 8;
}

inline void update(Barrier& barrier, int arrivals, int bytes) {
  emulator::trapped |= barrier.pending < arrivals;
  barrier.pending -= arrivals, barrier.bytes += bytes;
  if (barrier.pending == 0 && barrier.bytes == 0)
    barrier.pending = barrier.arrivals, barrier.parity ^= 1;
}

inline void init(Barrier& barrier, uint8_t arrivals) { barrier = {arrivals, arrivals, 0, 0}; }
inline void arrive(Barrier& barrier) { update(barrier, 1, 0); }
inline void arrive_expecting(Barrier& barrier, int bytes) { update(barrier, 1, bytes); }
inline bool test(Barrier& barrier, int parity) {
  if (barrier.parity == parity) emulator::let_other_warps_run();
  return barrier.parity != parity;
}
inline bool try_wait(Barrier& barrier, int parity) { return test(barrier, parity); }
inline bool elect_one() { return __syncwarp(), threadIdx.x % 32 == 0; }

template <int kThreads>
void sync_threads() {
  emulator::meet(1, kThreads);
}

template <int>
void raise_registers() {}
template <int>
void lower_registers() {}

inline unsigned load_acquire(const unsigned* counter) {
  if (threadIdx.x % 32 == 0) emulator::let_other_warps_run();
  return *counter;
}
inline void fence_shared_for_copy_engine() {}
inline void fence_global_for_copy_engine() {}
inline void increment_release(unsigned* counter) { ++*counter; }
inline void add_relaxed(long long* sum, long long amount) { *sum += amount; }

inline void copy_bulk(void* to, const void* from, int bytes, Barrier& landed) {
  emulator::trapped |= (uintptr_t(to) | uintptr_t(from) | bytes) % 16;
  emulator::copies.push_back([=, &landed] { memcpy(to, from, bytes), update(landed, 0, -bytes); });
}

inline void copy_4_bytes(void* to, const void* from, Barrier& landed) {
  emulator::trapped |= (uintptr_t(to) | uintptr_t(from)) % 4;
  update(landed, 0, 4);
  emulator::copies.push_back([=, &landed] { memcpy(to, from, 4), update(landed, 0, -4); });
}

inline void copy_box(void* to, const CUtensorMap& map, int3 at, Barrier& landed) {
  emulator::trapped |=
      uintptr_t(to) % 1024 || at.y + map.box[0] > map.sizes[0] || at.z + map.box[1] > map.sizes[1];
  emulator::copies.push_back([=, &landed] {
    const int lines = map.box[0] * map.box[1];
    for (int line = 0; line < lines; ++line) {
      const char* from = map.base + (at.y + line % map.box[0]) * map.strides[0] +
                         (at.z + line / map.box[0]) * map.strides[1];
      for (int unit = 0; unit < 8; ++unit)
        memcpy(static_cast<uint4*>(to) + 8 * line + (unit ^ line % 8), from + 16 * unit, 16);
    }
    update(landed, 0, -128 * lines);
  });
}

inline void prefetch(const void* from, int bytes) {
  emulator::trapped |= (uintptr_t(from) | bytes) % 16;
  for (int at = 0; at < bytes; at += 16) static_cast<const volatile char*>(from)[at];
}

struct Row {
  alignas(16) uint16_t values[8];
};

inline uint4 load_matrices(const void* row, bool transposed = false) {
  emulator::trapped |= uintptr_t(row) % 16;
  const auto rows = emulator::exchange(*static_cast<const Row*>(row));
  const int group = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
  const auto pair = [&](int matrix) {
    const auto value = [&](int i) -> unsigned {
      return transposed ? rows(8 * matrix + i).values[group] : rows(8 * matrix + group).values[i];
    };
    return value(first) | value(first + 1) << 16;
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

inline uint4 load_matrices_transposed(const void* row) { return load_matrices(row, true); }

inline unsigned transpose(unsigned pair) {
  const auto of = emulator::exchange(pair);
  const int row = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
  const auto value = [&](int column) { return of(4 * column + row / 2) >> row % 2 * 16 & 0xffff; };
  return value(first) | value(first + 1) << 16;
}

inline uint2 shift_fp8_to_bf16(unsigned four) {
  const auto value = [four](int i) { return from_fp8(four >> 8 * i) * 0x1p-120f; };
  return {pack_bf16(value(0), value(1)), pack_bf16(value(2), value(3))};
}

inline uint2 widen_fp8_to_fp16(unsigned four) {
  return {pack_fp16(from_fp8(four), from_fp8(four >> 8)),
          pack_fp16(from_fp8(four >> 16), from_fp8(four >> 24))};
}

inline void mma(float4& c, uint4 a, uint2 b, float2 (*unpack)(unsigned)) {
  struct Operands {
    float2 a[4], b[2];
  };
  const auto of = emulator::exchange(
      Operands{{unpack(a.x), unpack(a.y), unpack(a.z), unpack(a.w)}, {unpack(b.x), unpack(b.y)}});
  for (int k = 0; k < 4; ++k) {
    const Operands rows = of(threadIdx.x / 4 * 4 + k);
    const auto dot = [&](int half, int odd) {
      const Operands column = of(threadIdx.x % 4 * 8 + 4 * odd + k);
      return rows.a[half].x * column.b[0].x + rows.a[half].y * column.b[0].y +
             rows.a[2 + half].x * column.b[1].x + rows.a[2 + half].y * column.b[1].y;
    };
    c = {c.x + dot(0, 0), c.y + dot(0, 1), c.z + dot(1, 0), c.w + dot(1, 1)};
  }
}

inline void mma(float4& c, uint4 a, uint2 b) {
  mma(c, a, b, [](unsigned pair) {
    return float2{__uint_as_float(pair << 16), __uint_as_float(pair & ~0xffffu)};
  });
}

inline void mma_fp16(float4& c, uint4 a, uint2 b) { mma(c, a, b, unpack_fp16); }

}  // namespace ptx
}  // namespace mk
