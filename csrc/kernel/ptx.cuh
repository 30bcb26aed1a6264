// Names for the PTX instructions that the kernel uses. No policy lives here.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>

#include <cstdint>

#define MK_DEVICE __device__ __forceinline__

namespace mk {

using bf16 = __nv_bfloat16;
using Barrier = uint64_t;

namespace ptx {

MK_DEVICE unsigned address(const void* shared) { return __cvta_generic_to_shared(shared); }

// A block's shared memory starts behind the 1 KiB that the system keeps. As a constant, that
// address need not be worked out from the block's rank in its cluster again and again.
MK_DEVICE char* shared_memory() { return static_cast<char*>(__cvta_shared_to_generic(1024)); }

MK_DEVICE void check_shared_memory() {
  extern __shared__ char start[];
  if (address(start) != address(shared_memory())) __trap();
}

MK_DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

MK_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MK_DEVICE unsigned pack_bf16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// These two saturate, and keep a NaN.
MK_DEVICE unsigned pack_fp16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

MK_DEVICE uint16_t pack_fp8(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

MK_DEVICE float2 unpack_fp16(unsigned pair) {
  float2 both;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(both.x), "=f"(both.y)
      : "r"(pair));
  return both;
}

// Barriers in shared memory.

MK_DEVICE void init(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(&barrier)), "r"(arrivals));
}

MK_DEVICE void fence_shared_for_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

MK_DEVICE void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(&barrier)) : "memory");
}

MK_DEVICE void arrive_expecting(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(&barrier)),
               "r"(bytes)
               : "memory");
}

MK_DEVICE bool try_wait(Barrier& barrier, int parity) {
  unsigned passed;
  asm volatile(
      "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
      : "=r"(passed)
      : "r"(address(&barrier)), "r"(parity)
      : "memory");
  return passed;
}

MK_DEVICE bool test(Barrier& barrier, int parity) {
  unsigned passed;
  asm volatile(
      "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
      : "=r"(passed)
      : "r"(address(&barrier)), "r"(parity)
      : "memory");
  return passed;
}

// True on one lane of the warp. Unlike a test of the lane id, it keeps operands in uniform
// registers.
MK_DEVICE bool elect_one() {
  unsigned elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int kThreads>
MK_DEVICE void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// These two are called by all of four adjacent warps, and set each thread's number of registers.
template <int kRegisters>
MK_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MK_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Counters in global memory.

MK_DEVICE unsigned load_acquire(const unsigned* counter) {
  unsigned count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

MK_DEVICE void fence_global_for_copy_engine() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

MK_DEVICE void increment_release(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

MK_DEVICE void add_relaxed(long long* sum, long long amount) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(sum), "l"(amount));
}

// Copies from global to shared memory.

MK_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

MK_DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(address(to)),
      "l"(from), "r"(bytes), "r"(address(&landed))
      : "memory");
}

// For one lane. It holds the barrier's phase open until the bytes have landed.
MK_DEVICE void copy_4_bytes(void* to, const void* from, Barrier& landed) {
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 4; cp.async.mbarrier.arrive.shared::cta.b64 [%2];" ::
          "r"(address(to)),
      "l"(from), "r"(address(&landed))
      : "memory");
}

// Boxes are read once, so they are the first to leave L2.
MK_DEVICE void copy_box(void* to, const CUtensorMap& map, int3 at, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(address(&landed)), "l"(evict_first())
      : "memory");
}

MK_DEVICE void prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// Tensor cores.

// Four 8 x 8 matrices. Lane i names row i % 8 of matrix i / 8.
MK_DEVICE uint4 load_matrices(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address(row))
               : "memory");
  return m;
}

MK_DEVICE uint4 load_matrices_transposed(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address(row))
               : "memory");
  return m;
}

// Four E4M3 values as two pairs of BF16, exactly, but divided by 2^120: the bits are only
// moved, and the exponent's bias is 127 in place of 7. Hopper has no instruction that converts
// them.
MK_DEVICE uint2 shift_fp8_to_bf16(unsigned four) {
  const auto widen = [four](unsigned selector) {
    unsigned pair;  // each byte, extended by its sign
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(four), "r"(selector));
    return pair << 4 & 0x87f087f0;
  };
  return {widen(0x9180), widen(0xb3a2)};
}

MK_DEVICE uint2 widen_fp8_to_fp16(unsigned four) {
  uint2 pairs;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;"
      " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(four));
  return pairs;
}

// Of an 8 x 8 matrix, in which lane i holds columns 2 (i % 4) and the next of row i / 4.
MK_DEVICE unsigned transpose(unsigned pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// c[16 x 8] += a[16 x 16] b[16 x 8]. Lane i holds columns 2 (i % 4) and the next of c: row i / 4
// in x and y, and row 8 + i / 4 in z and w. Rows 0-7 of a are in x and z, and the rest in y and w.
MK_DEVICE void mma(float4& c, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

MK_DEVICE void mma_fp16(float4& c, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

}  // namespace ptx
}  // namespace mk
