// Hopper's instructions, each as a function. No other file holds assembly, so the tests can put a model of the GPU
// here.
#pragma once

#define KERNEL extern "C" __global__ __launch_bounds__(384, 1) __cluster_dims__(CLUSTER, 1, 1)
#define GRID_CONSTANT __grid_constant__
#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

extern __shared__ __align__(1024) char dynamic_shared_memory[];

// What the copy engine knows of a tensor: four dimensions, of which the first counts bytes, and the box that it
// copies.
struct alignas(64) TensorMap {
  char opaque[128];
};
// Give all four: in a conditional expression, NVRTC 13.0 leaves a member that is left out undefined.
struct Place {
  int x, y, z, w;
};
// A barrier in shared memory, which counts arrivals and the bytes of copies, and then starts its next phase.
using Barrier = unsigned long long;

INLINE char* shared_memory() { return dynamic_shared_memory; }
INLINE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
INLINE int thread_index() { return threadIdx.x; }
INLINE int block_index() { return blockIdx.x; }
INLINE int block_count() { return gridDim.x; }
// The shuffle tells the compiler that all lanes agree.
INLINE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
INLINE float exchange(float value, int lanes) { return __shfl_xor_sync(~0u, value, lanes); }
INLINE void sync_warp() { __syncwarp(); }
INLINE void sync_warp_group(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

// True in one lane of the warp, and always in the same one.
INLINE bool is_elected() {
  unsigned elected;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (CLUSTER > 1) sync_cluster();
}

INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <int COUNT>
INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

INLINE void initialize(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

INLINE void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// At the same barrier in the block of this rank in the cluster.
INLINE void arrive_in(Barrier& barrier, int rank) {
  asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a];}" ::"r"(
                   shared_address(&barrier)),
               "r"(rank)
               : "memory");
}

INLINE void arrive_expecting(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// Until the last phase of this parity is complete. A new barrier counts as having completed an odd one.
INLINE void wait(Barrier& barrier, int parity) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(
                   shared_address(&barrier)),
               "r"(parity)
               : "memory");
}

INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// L2 policies. What an epilogue reads and writes would otherwise push the operands out.
constexpr unsigned long long KEEP = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000;

// Whatever lies outside the tensor is read as zeros.
INLINE void load_box(void* box, const TensorMap& map, Place at, Barrier& barrier, unsigned long long policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

INLINE void load_box_for_both(void* box, const TensorMap& map, Place at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&barrier)), "h"((unsigned short)3)
      : "memory");
}

// Whatever lies outside the tensor is not written.
INLINE void store_box(const void* box, const TensorMap& map, Place at, unsigned long long policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%1, {%2, %3, %4, %5}], [%0], %6;"
      " cp.async.bulk.commit_group;" ::"r"(shared_address(box)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(policy)
      : "memory");
}

// Until all but this thread's last `PENDING` stores have read their boxes.
template <int PENDING>
INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
INLINE void show_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving a use of a sum across the waits.
INLINE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
INLINE void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

// 64 rows by TILE_N columns by 32 bytes of depth. Its text lists every sum, so `source.py` writes it.
INLINE void multiply(Sum (&sums)[TILE_N / 2], unsigned long long a, unsigned long long b, int adds) {
  asm volatile(MULTIPLY : MULTIPLY_SUMS : "l"(a), "l"(b), "r"(adds));
}

INLINE float as_float(unsigned bits) { return __uint_as_float(bits); }
INLINE unsigned as_bits(float value) { return __float_as_uint(value); }

#define UNARY(name, instruction)                    \
  INLINE float name(float x) {                      \
    asm(instruction " %0, %1;" : "=f"(x) : "f"(x)); \
    return x;                                       \
  }
UNARY(fast_exp2, "ex2.approx.ftz.f32")
UNARY(reciprocal, "rcp.approx.ftz.f32")
UNARY(fast_tanh, "tanh.approx.f32")

INLINE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}

// Two values in the 16-bit dtype, and two in fp8.
INLINE unsigned to_16_bits(float2 pair) {
  unsigned bits;
  if (IS_BFLOAT16)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(pair.y), "f"(pair.x));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(pair.y), "f"(pair.x));
  return bits;
}

INLINE float2 from_float16(unsigned bits) {
  float2 pair;
  asm("{.reg .f16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y;}"
      : "=f"(pair.x), "=f"(pair.y)
      : "r"(bits));
  return pair;
}

INLINE float2 from_16_bits(unsigned bits) {
  return IS_BFLOAT16 ? float2{as_float(bits << 16), as_float(bits & 0xFFFF0000)} : from_float16(bits);
}

INLINE unsigned short to_fp8(float2 pair) {
  unsigned short bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(pair.y), "f"(pair.x));
  return bits;
}
