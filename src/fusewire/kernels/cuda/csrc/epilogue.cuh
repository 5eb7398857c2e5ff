// From a warp group's sums to memory. A tile goes in pieces of 64 rows, through rings of boxes in shared memory.
#pragma once
#include "formulas.cuh"
#include "tiles.cuh"

// Bytes per element, or 0 for a matrix that is absent. The inputs are two addends, then the kept gate and up.
constexpr int INPUTS[] = {INPUT_ITEMS}, OUTPUTS[] = {OUTPUT_ITEMS};
template <int INPUT>
constexpr int ITEMS_BEFORE = ITEMS_BEFORE<INPUT - 1> + INPUTS[INPUT - 1];
template <>
constexpr int ITEMS_BEFORE<0> = 0;

// A matrix in fp8 has an amax for each row of each piece.
constexpr bool HAS_FP8 = OUTPUTS[0] == 1 || OUTPUTS[2] == 1;
constexpr int PIECE = HAS_FP8 ? AMAX_BLOCK : BOX_WIDTH / 2, PIECES = WIDTH / PIECE * SLABS;
constexpr int BOX_BYTES = 64 * BOX_WIDTH, INPUT_BYTES = 64 * PIECE * ITEMS_BEFORE<4>;
constexpr bool HAS_COLUMNS = IS_QUANTIZED || BIAS_ITEM;
static_assert(WIDTH % PIECE == 0 && OUTPUT_BOXES >= 2);

// Warp groups that take turns may share one of these. Their epilogues then never run at the same time.
struct alignas(1024) Workspace {
  char outputs[OUTPUT_BOXES][BOX_BYTES];
  char inputs[INPUT_BYTES ? INPUT_SLOTS * INPUT_BYTES : 16];
  float2 scales[IS_QUANTIZED ? TILE_N / 2 : 1], biases[BIAS_ITEM ? TILE_N / 2 : 1];
  float column_sums[4][SUMS_COLUMNS ? WIDTH : 1];
};

INLINE float2 rounded(float2 pair) { return from_16_bits(to_16_bits(pair)); }

// As `kernels/operands.py` defines it for fp8.
INLINE float amax_of(float largest) {
  return as_float(min(as_bits(largest) & 0x7FFFFFFF, unsigned(EXPONENT_BITS)) + FP8_CARRY & EXPONENT_BITS);
}

// A thread has two lines of each slab, 8 rows apart, and in each a pair out of every 8 columns. Its pairs are numbered
// down the lines and then across.
class Epilogue {
  const Arguments& given;
  Workspace& space;
  Barrier* loaded;
  const int group, warp, lane = thread_index() % 32, thread = thread_index() % 128;
  // One bit for each input slot: the parity of its next phase.
  int parities = 0;
  Tile tile;
  float row_weights[SLABS][2], own_scales[2], own_biases[2];

  // One output of a piece. In fp8 it waits here for its rows' amax, rounded as if it had been stored in 16 bits.
  template <int OUTPUT>
  struct Held {
    static constexpr int ITEM = OUTPUTS[OUTPUT];
    static constexpr bool IS_WIDE = ITEM == 4;
    unsigned narrow[IS_WIDE ? 1 : PIECE / 4];
    float2 wide[IS_WIDE ? PIECE / 4 : 1];
    float largest[2] = {};

    INLINE void set(int i, const Results& x, const Results& y) {
      float2 pair = {x.outputs[OUTPUT], y.outputs[OUTPUT]};
      if constexpr (IS_WIDE)
        wide[i] = pair;
      else if constexpr (ITEM > 0)
        narrow[i] = to_16_bits(pair);
      if constexpr (ITEM == 1) largest[i % 2] = max_or_nan(largest[i % 2], max_or_nan(fabsf(pair.x), fabsf(pair.y)));
    }
  };

  INLINE bool is_leader() const { return warp == 0 && is_elected(); }

  // Where this thread's pair `i` lies in its box. The copy engine swizzles boxes, which spreads rows over the banks.
  INLINE int place(int item, int i) const {
    int row = warp * 16 + lane / 4, first = row * BOX_WIDTH + lane % 4 * 2 * item;
    return (first ^ (row * BOX_WIDTH >> 3 & (BOX_WIDTH - 16)) ^ i / 2 * 8 * item % BOX_WIDTH) + i % 2 * 8 * BOX_WIDTH;
  }

  INLINE Place box_place(int piece, int item, int byte) const {
    return in_rows((tile.column + piece / SLABS * PIECE) * item + byte, tile.row + piece % SLABS * 64, tile.end);
  }

  INLINE long long amax_place(int piece, int line) const {
    return (tile.column / PIECE + piece / SLABS) * (long long)given.rows + row(piece % SLABS, line);
  }

  INLINE bool is_inside(int piece, int line) const {
    return row(piece % SLABS, line) < tile.end && tile.column + piece / SLABS * PIECE < given.n;
  }

  INLINE void load(int piece) {
    Barrier& barrier = loaded[piece % INPUT_SLOTS];
    char* box = space.inputs + piece % INPUT_SLOTS * INPUT_BYTES;
    arrive_expecting(barrier, INPUT_BYTES);
    repeat<4>([&](auto input) {
      constexpr int ITEM = INPUTS[input.value];
      UNROLL
      for (int byte = 0; byte < PIECE * ITEM; byte += BOX_WIDTH, box += BOX_BYTES) {
        load_box(box, given.inputs[input.value], box_place(piece, ITEM, byte), barrier, POLICY);
      }
    });
  }

  template <int INPUT>
  INLINE float2 read(int piece, int i) const {
    constexpr int ITEM = INPUTS[INPUT];
    int box = (PIECE * ITEMS_BEFORE<INPUT> + i / 2 * 8 * ITEM) / BOX_WIDTH;
    const char* pair = space.inputs + piece % INPUT_SLOTS * INPUT_BYTES + box * BOX_BYTES + place(ITEM, i);
    if (ITEM == 0) return {1, 1};
    if (ITEM == 4) return *(const float2*)pair;
    return from_16_bits(*(const unsigned*)pair);
  }

  template <int HALF>
  INLINE float2 product(const Sum (&sums)[TILE_N / 2], int piece, int i) const {
    const int pair = (HALF * WIDTH + piece / SLABS * PIECE) / 4 + i, column = pair / 2 * 4 + lane % 4;
    float2 value = {float(sums[2 * pair]), float(sums[2 * pair + 1])};
    if constexpr (IS_QUANTIZED) {
      float row_scale = row_amax[piece % SLABS][i % 2] * given.unit;
      value = {value.x * row_scale * space.scales[column].x, value.y * row_scale * space.scales[column].y};
    }
    if constexpr (BIAS_ITEM > 0) value = {value.x + space.biases[column].x, value.y + space.biases[column].y};
    if constexpr (INPUTS[HALF] > 0) {
      float2 addend = read<HALF>(piece, i);
      value = {value.x + addend.x, value.y + addend.y};
    }
    return ROUNDS_PRODUCT ? rounded(value) : value;
  }

  // `boxes` counts those that this tile has stored.
  template <int OUTPUT>
  INLINE void store(int piece, const Held<OUTPUT>& held, int& boxes) {
    constexpr int ITEM = OUTPUTS[OUTPUT], PAIRS = BOX_WIDTH / 4 / (ITEM ? ITEM : 1);
    float factors[2];
    UNROLL
    for (int line = 0; line < 2 * (ITEM == 1); ++line) {
      float largest = max_or_nan(held.largest[line], exchange(held.largest[line], 1));
      largest = max_or_nan(largest, exchange(largest, 2));
      float amax = amax_of(rounded({largest, 0}).x);
      factors[line] = FP8_FULL_SCALE * reciprocal(fmaxf(amax, LEAST_AMAX));
      if (lane % 4 == 0 && is_inside(piece, line)) given.output_amax[OUTPUT][amax_place(piece, line)] = amax;
    }
    repeat<PIECE * ITEM / BOX_WIDTH>([&](auto part) {
      char* box = space.outputs[boxes % OUTPUT_BOXES];
      UNROLL
      for (int i = part.value * PAIRS; i < (part.value + 1) * PAIRS; ++i) {
        char* pair = box + place(ITEM, i);
        if (ITEM == 4) *(float2*)pair = held.wide[i];
        if (ITEM == 2) *(unsigned*)pair = held.narrow[i];
        if constexpr (ITEM == 1) {
          float2 values = from_16_bits(held.narrow[i]);
          *(unsigned short*)pair = to_fp8({values.x * factors[i % 2], values.y * factors[i % 2]});
        }
      }
      show_to_copy_engine();
      // The barrier then also says that the next box is free.
      if (++boxes >= OUTPUT_BOXES && is_leader()) wait_for_stores<OUTPUT_BOXES - 2>();
      sync_warp_group(group);
      if (is_leader()) {
        store_box(box, given.outputs[OUTPUT], box_place(piece, ITEM, part.value * BOX_WIDTH), POLICY);
      }
    });
  }

  // Each exchange halves what a lane holds, until the 8 lanes that share columns have an eighth of the totals each.
  INLINE void sum_within_warp(float (&sums)[PIECE / 4], int piece) {
    repeat<3>([&](auto round) {
      constexpr int COUNT = PIECE / 8 >> round.value, LANES = 16 >> round.value;
      UNROLL
      for (int i = 0; i < COUNT; ++i) {
        float low = sums[i], high = sums[i + COUNT];
        sums[i] = (lane & LANES ? high : low) + exchange(lane & LANES ? low : high, LANES);
      }
    });
    UNROLL
    for (int i = 0; i < PIECE / 32; ++i) {
      int index = lane / 4 * (PIECE / 32) + i;
      space.column_sums[warp][piece / SLABS * PIECE + index / 2 * 8 + lane % 4 * 2 + index % 2] = sums[i];
    }
  }

  INLINE void store_sums(const float (&row_sums)[SLABS][2]) {
    for (int column = thread; SUMS_COLUMNS && column < min(WIDTH, given.n - tile.column); column += 128) {
      const auto& sums = space.column_sums;
      float total = sums[0][column] + sums[1][column] + (sums[2][column] + sums[3][column]);
      if (tile.row < tile.end)
        given.column_sums[tile.row / OWN_ROWS * (long long)given.n + tile.column + column] = total;
    }
    UNROLL
    for (int i = 0; i < 2 * SLABS * SUMS_ROWS; ++i) {
      float total = row_sums[i / 2][i % 2] + exchange(row_sums[i / 2][i % 2], 1);
      total += exchange(total, 2);
      if (lane % 4 == 0 && is_inside(i / 2, i % 2))
        given.row_sums[tile.column / WIDTH * (long long)given.rows + row(i / 2, i % 2)] = total;
    }
  }

 public:
  // The main loop sets these where they change along the sum.
  float row_amax[SLABS][2];

  INLINE Epilogue(const Arguments& given, Workspace& space, Barrier* loaded, int group, int warp)
      : given(given), space(space), loaded(loaded), group(group), warp(warp) {}

  INLINE int row(int slab, int line) const { return tile.row + slab * 64 + warp * 16 + lane / 4 + line * 8; }
  INLINE float for_row(const float* values, int slab, int line) const {
    return row(slab, line) < tile.end ? values[row(slab, line)] : 0;
  }

  // Before the main loop, which then hides the wait for these loads.
  INLINE void prepare(Tile own) {
    tile = own;
    UNROLL
    for (int i = 0; i < 2 * SLABS; ++i) {
      if (IS_QUANTIZED && !HAS_AMAX_BLOCKS) row_amax[i / 2][i % 2] = IS_OUTER ? 1 : for_row(given.a_amax, i / 2, i % 2);
      row_weights[i / 2][i % 2] = HAS_ROW_WEIGHTS ? for_row(given.row_weights, i / 2, i % 2) : 1;
    }
    UNROLL
    for (int i = 0; i < 2 * HAS_COLUMNS; ++i) {
      int index = min(thread + 128 * i, TILE_N - 1), half = index / WIDTH;
      int column = min(tile.column + index % WIDTH, given.n - 1);
      if (IS_QUANTIZED) own_scales[i] = given.b_amax[half][tile.group * B_AMAX_GROUP + column * B_AMAX_COLUMN];
      if (BIAS_ITEM == 4) own_biases[i] = ((const float*)given.bias[half])[column];
      if (BIAS_ITEM == 2) own_biases[i] = as_float(((const unsigned short*)given.bias[half])[column]);
    }
  }

  // Until the workspace may be written again.
  INLINE void drain() {
    if (is_leader()) wait_for_stores<0>();
  }

  INLINE void start_loading() {
    if (INPUT_BYTES && is_leader()) {
      UNROLL
      for (int piece = 0; piece < (INPUT_SLOTS < PIECES ? INPUT_SLOTS : PIECES); ++piece) load(piece);
    }
  }

  INLINE void finish(const Sum (&sums)[SLABS][TILE_N / 2]) {
    UNROLL
    for (int i = 0; i < 2; ++i) {
      if (thread + 128 * i >= TILE_N) break;
      if (IS_QUANTIZED) ((float*)space.scales)[thread + 128 * i] = own_scales[i];
      if (BIAS_ITEM)
        ((float*)space.biases)[thread + 128 * i] =
            BIAS_ITEM == 2 ? from_16_bits(as_bits(own_biases[i])).x : own_biases[i];
    }
    sync_warp_group(group);

    float row_sums[SLABS][2] = {}, column_sums[PIECE / 4];
    int boxes = 0;
    repeat<PIECES>([&](auto turn) {
      constexpr int piece = turn.value, slab = piece % SLABS;
      if (INPUT_BYTES) {
        wait(loaded[piece % INPUT_SLOTS], parities >> piece % INPUT_SLOTS & 1);
        parities ^= 1 << piece % INPUT_SLOTS;
      }
      Held<0> first;
      Held<1> second;
      Held<2> third;
      UNROLL
      for (int i = 0; i < PIECE / 4; ++i) {
        float2 left = product<0>(sums[slab], piece, i),
               right = HALVES == 2 ? product<HALVES - 1>(sums[slab], piece, i) : left;
        float2 gate = read<2>(piece, i), up = read<3>(piece, i);
        Results x = FORMULA({left.x, right.x, gate.x, up.x, row_weights[slab][i % 2]});
        Results y = FORMULA({left.y, right.y, gate.y, up.y, row_weights[slab][i % 2]});
        first.set(i, x, y), second.set(i, x, y), third.set(i, x, y);
        if (SUMS_ROWS) row_sums[slab][i % 2] += x.row_sum + y.row_sum;
        if (SUMS_COLUMNS) {
          float* pair = column_sums + i / 2 * 2;
          pair[0] = slab || i % 2 ? pair[0] + x.outputs[0] : x.outputs[0];
          pair[1] = slab || i % 2 ? pair[1] + y.outputs[0] : y.outputs[0];
        }
      }
      if constexpr (SUMS_COLUMNS && slab == SLABS - 1) sum_within_warp(column_sums, piece);
      store(piece, first, boxes), store(piece, second, boxes), store(piece, third, boxes);
      if constexpr (INPUT_BYTES && piece + INPUT_SLOTS < PIECES) {
        if (is_leader()) load(piece + INPUT_SLOTS);
      }
    });
    store_sums(row_sums);
  }
};
