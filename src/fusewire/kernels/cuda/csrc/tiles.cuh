// The kernel's arguments, and which tile comes when. `source.py` defines the constants of a `Problem` and a `Config`.
#pragma once
#include "ptx.cuh"

// In this order `launch.py` packs them.
struct Arguments {
  // A tail continues the sum with other operands. Each half of b has its own stretch of the tail of a.
  TensorMap a, b[2], tail_a, tail_b[2], inputs[4], outputs[3];
  const float *a_amax, *b_amax[2];
  float* output_amax[3];
  const void* bias[2];
  const float* row_weights;
  float *row_sums, *column_sums;
  const int* ends;
  // An outer product has `rows` rows for each group. `depth` counts bytes, and in an outer product rows of a and b.
  int rows, n, depth, groups, band;
  // The bytes in a row of `tail_a`, and where the second half's stretch of it begins.
  int tail_depth, tail_split;
  float unit;
};

// A gated product has two halves, of which each tile holds the same columns.
constexpr int WIDTH = TILE_N / HALVES;
// The rows that one warp group multiplies, and as how many instructions of 64 rows.
constexpr int OWN_ROWS = TAKES_TURNS ? TILE_M : TILE_M / 2, SLABS = OWN_ROWS / 64;
// The two blocks of a cluster take neighbouring tiles, and each fetches half of the operand that they share.
constexpr int PAIR_M = SHARES_B ? 2 : 1, PAIR_N = SHARES_A ? 2 : 1;

template <int VALUE>
struct Constant {
  static constexpr int value = VALUE;
};

// A loop whose counter is a constant. An array that is indexed by anything else leaves the registers.
template <int COUNT, class Body>
INLINE void repeat(const Body& body) {
  if constexpr (COUNT > 0) repeat<COUNT - 1>(body), body(Constant<COUNT - 1>());
}

INLINE int cluster_rank() { return block_index() % CLUSTER; }
INLINE int ceil_divide(int a, int b) { return (a + b - 1) / b; }

// `end` is where the result's rows of the tile's group end. A product without experts is one group.
struct Tile {
  int group, row, end, column, steps;
  // The rows that an outer product sums over.
  int first_term, end_of_terms;
};

// The copy engine cuts a box short only where a dimension ends. So a matrix of rows is mapped with three dimensions
// for them: y and z step forward by a row, and w steps back. y then says how many rows are left, and z and w move the
// box to its place. One map thus serves every row count and every expert.
INLINE Place in_rows(int byte, int first, int end) { return {byte, MOST_ROWS - max(end - first, 0), end, MOST_ROWS}; }

// The operands of an outer product in fp8 are stored as one [width, 128] matrix for each step.
INLINE Place in_steps(Tile tile, int step, int row, int width) {
  int first = (tile.first_term / 128 + tile.group + step) * width;
  return in_rows(0, first + row, tile.first_term < tile.end_of_terms ? first + width : 0);
}

// Tiles run down bands of rows, so that the blocks share operands in L2.
class Schedule {
  const Arguments& given;
  int group = 0, start = 0, end, tiles_before = 0;

  INLINE int end_of(int group) const { return IS_GROUPED && !IS_OUTER ? given.ends[group] : (group + 1) * given.rows; }

 public:
  INLINE Schedule(const Arguments& given) : given(given), end(end_of(0)) {}

  // This block's tile of that turn, if there is one. The turns must not decrease.
  INLINE bool find(int turn, Tile& tile) {
    int index = block_index() / CLUSTER + turn * (block_count() / CLUSTER) - tiles_before;
    int across = ceil_divide(given.n, WIDTH * PAIR_N), down;
    while (down = ceil_divide(end - start, TILE_M * PAIR_M), index >= down * across) {
      if (!IS_GROUPED || group + 1 == given.groups) return false;
      index -= down * across, tiles_before += down * across;
      start = end, end = end_of(++group);
    }
    int top = index / (given.band * across) * given.band, height = min(down - top, given.band);
    index -= top * across;
    int m = (top + index % height) * PAIR_M + cluster_rank() % PAIR_M;
    int n = index / height * PAIR_N + cluster_rank() % PAIR_N;
    tile = {group, start + m * TILE_M, end, n * WIDTH, ceil_divide(given.depth, 128), 0, 0};
    if (HAS_TAIL) tile.steps += ceil_divide(given.tail_depth, 128);
    if (IS_OUTER) {
      tile.first_term = IS_GROUPED && group ? given.ends[group - 1] : 0;
      tile.end_of_terms = IS_GROUPED ? given.ends[group] : given.depth;
      // A sum of no terms takes one step of zeros.
      tile.steps = max(ceil_divide(tile.end_of_terms - tile.first_term, IS_QUANTIZED ? 128 : 64), 1);
    }
    return true;
  }
};
