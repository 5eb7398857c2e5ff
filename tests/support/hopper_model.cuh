// A model of a Hopper GPU on the CPU, in the place of `ptx.cuh`. Each thread is a fiber, and warps run in a random
// order.
//
// Asynchronous work is done as late as the program's waits allow, and a load first fills its box with NaN. So a missing
// wait gives a wrong result, and a missing arrival is reported as a deadlock.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <vector>

#define KERNEL
#define GRID_CONSTANT
#define INLINE inline
#define UNROLL
#define ROLLED
using std::max, std::min;

struct float2 {
  float x, y;
};

struct alignas(64) TensorMap {
  char* address;
  unsigned long sizes[4], strides[3], width, height, unused[6];
};

struct Place {
  int x, y, z, w;
};

struct Barrier {
  int bytes;
  unsigned char arrivals, pending, phase;
};

namespace model {
constexpr int THREADS = 384, STACK_BYTES = 1 << 16;
using Work = std::function<void()>;

struct Meeting {
  int arrived = 0, round = 0;
};

struct Block {
  alignas(1024) char memory[SHARED_BYTES];
  int index;
  Meeting warps[THREADS / 32], groups[2];
  float exchanged[THREADS];
};

struct Thread {
  ucontext_t context;
  Block* block;
  int index;
  bool has_ended;
  std::function<bool()> may_go_on;
  std::deque<Work> stores;
  std::deque<std::vector<Work>> products;
  std::vector<Work> open_products;
  char stack[STACK_BYTES];
};

inline Block blocks[CLUSTER];
inline Thread* self;
inline Meeting cluster;
inline ucontext_t scheduler;
inline std::vector<Work> loads;
inline int grid;

inline void pause_until(std::function<bool()> condition) {
  self->may_go_on = condition;
  swapcontext(&self->context, &scheduler);
}

inline void meet(Meeting& meeting, int count) {
  int round = meeting.round;
  if (++meeting.arrived == count) meeting.arrived = 0, ++meeting.round;
  pause_until([&meeting, round] { return meeting.round != round; });
}

inline void update(Barrier& barrier, int arrivals, int bytes) {
  barrier.pending -= arrivals, barrier.bytes += bytes;
  if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.arrivals, barrier.phase ^= 1;
}

inline int swizzled(int address, int width) { return address ^ (address >> 3 & (width - 16)); }
inline int offset(const void* pointer) { return (const char*)pointer - self->block->memory; }

inline void copy(Block& block, int box, const TensorMap& map, Place at, bool loads) {
  for (int row = 0; row < map.height; ++row) {
    for (int byte = 0; byte < map.width; ++byte) {
      unsigned long x = at.x + byte, y = at.y + row, z = at.z, w = at.w;
      bool inside = x < map.sizes[0] && y < map.sizes[1] && z < map.sizes[2] && w < map.sizes[3];
      char* far = map.address + (x + y * map.strides[0] + z * map.strides[1] + w * map.strides[2]);
      char& near = block.memory[swizzled(box + row * map.width + byte, map.width)];
      if (loads) near = inside ? *far : 0;
      if (!loads && inside) *far = near;
    }
  }
}

inline void load(Block& block, int box, const TensorMap& map, Place at, int barrier) {
  memset(block.memory + box, 0x7F, map.width * map.height);
  loads.push_back([=, &block, &map] {
    copy(block, box, map, at, true);
    update(*(Barrier*)(block.memory + barrier), 0, -map.width * map.height);
  });
}

// Returns false after a deadlock, or if a thread has left a store behind.
inline bool run(int block_count, void (*kernel)()) {
  static std::unique_ptr<Thread[]> threads(new Thread[CLUSTER * THREADS]);
  std::mt19937 random(block_count);
  grid = block_count;
  for (int first = 0; first < grid; first += CLUSTER) {
    for (int i = 0; i < CLUSTER * THREADS; ++i) {
      Thread& thread = threads[i];
      thread.block = blocks + i / THREADS, thread.block->index = first + i / THREADS, thread.index = i % THREADS;
      thread.has_ended = false, thread.may_go_on = [] { return true; };
      getcontext(&thread.context);
      thread.context.uc_stack = {thread.stack, 0, STACK_BYTES}, thread.context.uc_link = &scheduler;
      makecontext(&thread.context, kernel, 0);
    }
    for (int idle = 0; idle < 2000; ++idle) {
      if (!loads.empty() && random() % 16 == 0) {
        std::swap(loads[random() % loads.size()], loads.back());
        loads.back()(), loads.pop_back(), idle = 0;
      }
      Thread* warp = &threads[random() % (CLUSTER * THREADS / 32) * 32];
      for (self = warp; self < warp + 32; ++self) {
        if (!self->has_ended && self->may_go_on()) swapcontext(&scheduler, &self->context), idle = 0;
      }
    }
    auto is_done = [](Thread& thread) { return thread.has_ended && thread.stores.empty(); };
    if (!std::all_of(&threads[0], &threads[0] + CLUSTER * THREADS, is_done)) return false;
  }
  return true;
}
}  // namespace model

inline char* shared_memory() { return model::self->block->memory; }
inline unsigned shared_address(const void* pointer) { return model::offset(pointer); }
inline int thread_index() { return model::self->index; }
inline int block_index() { return model::self->block->index; }
inline int block_count() { return model::grid; }
inline int warp_index() { return thread_index() / 32; }
inline bool is_elected() { return thread_index() % 32 == 0; }
inline void sync_warp() { model::meet(model::self->block->warps[warp_index()], 32); }
inline void sync_warp_group(int group) { model::meet(model::self->block->groups[group], 128); }
inline void sync_cluster() { model::meet(model::cluster, CLUSTER * model::THREADS); }
inline void publish_barriers() { sync_cluster(); }

inline float exchange(float value, int lanes) {
  float* slots = model::self->block->exchanged;
  slots[thread_index()] = value;
  sync_warp();
  value = slots[thread_index() ^ lanes];
  sync_warp();
  return value;
}

inline void wait_for_previous_kernel() {}
template <int COUNT>
void give_up_registers() {}
template <int COUNT>
void take_registers() {}
inline void prefetch(const TensorMap&) {}
inline void show_to_copy_engine() {}
inline void begin_products() {}
inline void pin(Sum&) {}

inline void initialize(Barrier& barrier, int arrivals) {
  barrier = {0, (unsigned char)arrivals, (unsigned char)arrivals, 0};
}
inline void arrive(Barrier& barrier) { model::update(barrier, 1, 0); }
inline void arrive_in(Barrier& barrier, int rank) {
  arrive(*(Barrier*)(model::blocks[rank].memory + model::offset(&barrier)));
}
inline void arrive_expecting(Barrier& barrier, int bytes) { model::update(barrier, 1, bytes); }
inline void wait(Barrier& barrier, int parity) {
  model::pause_until([&barrier, parity] { return barrier.phase != parity; });
}

constexpr int KEEP = 0, EVICT_FIRST = 1;

inline void load_box(void* box, const TensorMap& map, Place at, Barrier& barrier, int) {
  model::load(*model::self->block, model::offset(box), map, at, model::offset(&barrier));
}

inline void load_box_for_both(void* box, const TensorMap& map, Place at, Barrier& barrier) {
  for (auto& block : model::blocks) model::load(block, model::offset(box), map, at, model::offset(&barrier));
}

inline void store_box(const void* box, const TensorMap& map, Place at, int) {
  model::self->stores.push_back([=, &map] { model::copy(*model::self->block, model::offset(box), map, at, false); });
}

template <int PENDING>
void wait_for_stores() {
  for (auto& stores = model::self->stores; stores.size() > PENDING; stores.pop_front()) stores.front()();
}

inline void commit_products() { model::self->products.emplace_back().swap(model::self->open_products); }

template <int PENDING>
void wait_for_products() {
  for (auto& groups = model::self->products; groups.size() > PENDING; groups.pop_front()) {
    for (auto& product : groups.front()) product();
  }
  sync_warp();
}

inline float as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned as_bits(float value) { return __builtin_bit_cast(unsigned, value); }
inline float fast_exp2(float x) { return exp2f(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float fast_tanh(float x) { return tanhf(x); }
inline float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }

// A float of that many bits of exponent and of mantissa. fp8 has no infinity, and saturates.
template <int EXPONENT, int MANTISSA>
struct Format {
  static constexpr int BIAS = (1 << (EXPONENT - 1)) - 1, SIGN = 1 << (EXPONENT + MANTISSA);
  static constexpr int TOP = EXPONENT == 4 ? SIGN - 2 : SIGN - (1 << MANTISSA);

  static float decode(unsigned bits) {
    static const std::vector<float> values = [] {
      std::vector<float> table(2 * SIGN);
      for (int code = 0; code < SIGN; ++code) {
        int exponent = code >> MANTISSA, mantissa = code % (1 << MANTISSA) + (exponent > 0 ? 1 << MANTISSA : 0);
        float value = ldexpf(mantissa, max(exponent, 1) - BIAS - MANTISSA);
        table[code] = code > TOP ? NAN : code == TOP && EXPONENT > 4 ? INFINITY : value;
        table[code + SIGN] = -table[code];
      }
      return table;
    }();
    return values[bits % (2 * SIGN)];
  }

  static unsigned encode(float value) {
    if (value != value) return SIGN - 1;
    int exponent = std::clamp(ilogbf(value), 1 - BIAS, BIAS + 2);
    double code = rint(ldexp(fabs(value), MANTISSA - exponent)) + ((exponent + BIAS - 1) << MANTISSA);
    return unsigned(min<double>(code, TOP)) + (std::signbit(value) ? SIGN : 0);
  }
};

using Wide = std::conditional_t<IS_BFLOAT16, Format<8, 7>, Format<5, 10>>;
using Fp8 = Format<4, 3>;
inline unsigned to_16_bits(float2 pair) { return Wide::encode(pair.x) | Wide::encode(pair.y) << 16; }
inline float2 from_16_bits(unsigned bits) { return {Wide::decode(bits), Wide::decode(bits >> 16)}; }
inline unsigned short to_fp8(float2 pair) { return Fp8::encode(pair.x) | Fp8::encode(pair.y) << 8; }

inline void multiply(Sum (&sums)[TILE_N / 2], unsigned long long a, unsigned long long b, int adds) {
  model::self->open_products.push_back([=, &sums] {
    constexpr int ITEM = IS_QUANTIZED ? 1 : 2, DEPTH = 32 / ITEM;
    auto element = [](unsigned long long descriptor, bool is_k_major, int line, int k) -> Sum {
      int start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4,
          stride = (descriptor >> 32 & 0x3FFF) << 4;
      int place = is_k_major ? line / 8 * stride + line % 8 * 128 + k * ITEM
                             : line / 64 * leading + line % 64 * 2 + k / 8 * stride + k % 8 * 128;
      const char* value = shared_memory() + model::swizzled(start + place, 128);
      if (!IS_QUANTIZED) return Wide::decode(*(const unsigned short*)value);
      return std::is_same_v<Sum, int> ? *(const signed char*)value : Fp8::decode(*value);
    };
    const int lane = thread_index() % 32, row = warp_index() % 4 * 16 + lane / 4;
    Sum rows[2][DEPTH];
    for (int i = 0; i < 2 * DEPTH; ++i)
      rows[i % 2][i / 2] = element(a, !IS_OUTER || IS_QUANTIZED, row + i % 2 * 8, i / 2);
    for (int i = 0; i < TILE_N / 4; ++i) {
      Sum &upper = sums[i / 2 * 4 + i % 2], &lower = sums[i / 2 * 4 + i % 2 + 2];
      if (!adds) upper = lower = 0;
      for (int k = 0; k < DEPTH; ++k) {
        Sum factor = element(b, B_IS_K_MAJOR, i / 2 * 8 + lane % 4 * 2 + i % 2, k);
        upper += rows[0][k] * factor, lower += rows[1][k] * factor;
      }
    }
  });
}
