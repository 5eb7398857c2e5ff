// One persistent GEMM for Hopper. A block has three warp groups: one fetches the operands, and two multiply.
//
// The two either share a tile, or take turns with tiles of their own. Taking turns hides the epilogue, since one
// multiplies while the other stores.
#include "epilogue.cuh"

// A stage holds 128 bytes of depth of both operands.
struct Stage {
  char a[TILE_M * 128], b[TILE_N * 128];
};

constexpr bool A_IS_K_MAJOR = !IS_OUTER || IS_QUANTIZED;
constexpr int WORKSPACES = SHARES_WORKSPACE ? 1 : 2;
constexpr int STAGES = (SHARED_BYTES - 1024 - WORKSPACES * sizeof(Workspace)) / sizeof(Stage);
static_assert(STAGES >= 3, "the epilogue leaves too little shared memory");

struct Shared {
  Stage stages[STAGES];
  Workspace workspaces[WORKSPACES];
  Barrier filled[STAGES], emptied[STAGES];
  // For each of the two warp groups that multiply.
  Barrier may_multiply[2], may_finish[2], inputs_loaded[2][INPUT_SLOTS];
};

struct Ring {
  int stage = 0, parity = 0;

  INLINE void next() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  INLINE void skip(int steps) {
    parity ^= (stage + steps) / STAGES & 1;
    stage = (stage + steps) % STAGES;
  }
};

INLINE void fetch(bool is_shared, char* box, const TensorMap& map, Place at, Barrier& barrier) {
  is_shared ? load_box_for_both(box, map, at, barrier) : load_box(box, map, at, barrier, KEEP);
}

INLINE void fetch_a(const Arguments& given, Tile tile, int step, Stage& stage, Barrier& barrier) {
  constexpr int ROWS = TILE_M / PAIR_N;
  const int first = cluster_rank() % PAIR_N * ROWS;
  const int own = tile.row - tile.group * given.rows + first;
  if (A_IS_K_MAJOR) {
    Place at = IS_OUTER ? in_steps(tile, step, own, given.rows) : in_rows(step * 128, tile.row + first, tile.end);
    fetch(SHARES_A, stage.a + first * 128, given.a, at, barrier);
  }
  UNROLL
  for (int row = 0; !A_IS_K_MAJOR && row < ROWS; row += 64) {
    Place at = in_rows((own + row) * 2, tile.first_term + step * 64, tile.end_of_terms);
    fetch(SHARES_A, stage.a + (first + row) * 128, given.a, at, barrier);
  }
}

INLINE void fetch_b(const Arguments& given, Tile tile, int step, int part, Stage& stage, Barrier& barrier) {
  constexpr int ROWS = TILE_N / B_PARTS, DEPTH = 64 / B_PARTS;
  static_assert(B_IS_K_MAJOR || WIDTH % 64 == 0);
  if (B_IS_K_MAJOR) {
    const TensorMap& map = given.b[HALVES == 2 ? part : 0];
    int row = tile.column + (HALVES == 2 ? 0 : part * ROWS);
    Place at = IS_OUTER ? in_steps(tile, step, row, given.n) : Place{step * 128, row, tile.group, 0};
    fetch(SHARES_B, stage.b + part * ROWS * 128, map, at, barrier);
  }
  UNROLL
  for (int column = 0; !B_IS_K_MAJOR && column < TILE_N; column += 64) {
    int x = (tile.column + column % WIDTH) * 2, y = step * 64 + part * DEPTH;
    Place at = IS_OUTER ? in_rows(x, tile.first_term + y, tile.end_of_terms) : Place{x, y, tile.group, 0};
    fetch(SHARES_B, stage.b + (column + part * DEPTH) * 128, given.b[column / WIDTH], at, barrier);
  }
}

// Outside its own stretch, a half reads zeros.
INLINE void fetch_tail(const Arguments& given, Tile tile, int byte, Stage& stage, Barrier& barrier) {
  static_assert(!HAS_TAIL || (HALVES == 2 && SHARES_B && B_IS_K_MAJOR && !IS_QUANTIZED));
  const int half = cluster_rank();
  fetch(false, stage.a, given.tail_a, in_rows(byte, tile.row, tile.end), barrier);
  fetch(true, stage.b + half * WIDTH * 128, given.tail_b[half], {byte - half * given.tail_split, tile.column, 0, 0},
        barrier);
}

INLINE void produce(const Arguments& given, Shared& shared) {
  Schedule schedule(given);
  Ring ring;
  Tile tile;
  for (int turn = 0; schedule.find(turn, tile); ++turn) {
    ROLLED
    for (int step = 0; step < tile.steps; ++step, ring.next()) {
      Stage& stage = shared.stages[ring.stage];
      Barrier& filled = shared.filled[ring.stage];
      wait(shared.emptied[ring.stage], ring.parity ^ 1);
      arrive_expecting(filled, sizeof(Stage));
      if (int past = step - ceil_divide(given.depth, 128); HAS_TAIL && past >= 0) {
        fetch_tail(given, tile, past * 128, stage, filled);
        continue;
      }
      fetch_a(given, tile, step, stage, filled);
      UNROLL
      for (int part = 0; part < B_PARTS / PAIR_M; ++part) {
        fetch_b(given, tile, step, SHARES_B ? cluster_rank() : part, stage, filled);
      }
    }
  }
}

// How the tensor cores find an operand in 128-byte swizzle: 8 rows lie 1,024 bytes on, and a transposed one's next 64
// columns a whole box on.
INLINE unsigned long long describe(const char* operand) {
  return 1ull << 62 | (1024ull >> 4) << 32 | (8192u >> 4) << 16 | (shared_address(operand) & 0x3FFFF) >> 4;
}

class Consumer {
  const Arguments& given;
  Shared& shared;
  const int group, lane = thread_index() % 32;
  Epilogue epilogue;
  Ring ring;
  int turn_parity = group ^ 1;
  Sum sums[SLABS][TILE_N / 2];

  INLINE void pin_sums() {
    UNROLL
    for (int i = 0; i < SLABS * TILE_N / 2; ++i) pin(sums[i / (TILE_N / 2)][i % (TILE_N / 2)]);
  }

  INLINE void release(int stage) {
    if (CLUSTER == 1 && lane == 0) arrive(shared.emptied[stage]);
    if (CLUSTER > 1 && lane < CLUSTER) arrive_in(shared.emptied[stage], lane);
  }

  INLINE void hand_over(Barrier (&turns)[2]) {
    sync_warp();
    if (lane == 0) arrive(turns[group ^ 1]);
  }

  INLINE void wait_for_turn() {
    wait(shared.may_multiply[group], turn_parity);
    turn_parity ^= 1;
  }

  INLINE void multiply_stage(bool adds) {
    Stage& stage = shared.stages[ring.stage];
    auto a = describe(stage.a + (TAKES_TURNS ? 0 : group * OWN_ROWS * 128)), b = describe(stage.b);
    wait(shared.filled[ring.stage], ring.parity);
    pin_sums();
    begin_products();
    UNROLL
    for (int depth = 0; depth < 4; ++depth) {
      UNROLL
      for (int slab = 0; slab < SLABS; ++slab) {
        int a_offset = slab * 64 * 128 + depth * (A_IS_K_MAJOR ? 32 : 16 * 128),
            b_offset = depth * (B_IS_K_MAJOR ? 32 : 16 * 128);
        multiply(sums[slab], a + a_offset / 16, b + b_offset / 16, adds || depth);
      }
    }
    commit_products();
  }

  // One stage is always in flight.
  INLINE void multiply_tile(int steps) {
    if (TAKES_TURNS) wait_for_turn();
    multiply_stage(false);
    ROLLED
    for (int step = 1; step < steps; ++step) {
      int previous = ring.stage;
      ring.next();
      multiply_stage(true);
      wait_for_products<1>();
      release(previous);
    }
    if (TAKES_TURNS) hand_over(shared.may_multiply);
    end_stage();
  }

  INLINE void end_stage() {
    wait_for_products<0>();
    pin_sums();
    release(ring.stage);
    ring.next();
  }

  // Each stage of `a` has its own amax, a power of two, so the sums change their unit without rounding. Meanwhile
  // the other warp group multiplies.
  INLINE void multiply_blocks(int steps) {
    static_assert(!HAS_AMAX_BLOCKS || (SLABS == 1 && !TAKES_TURNS));
    const float* amax = given.a_amax;
    float (&unit)[2] = epilogue.row_amax[0];
    float next[2], least[2] = {LEAST_AMAX, LEAST_AMAX};
    UNROLL
    for (int line = 0; line < 2; ++line) next[line] = epilogue.for_row(amax, 0, line), unit[line] = 0;
    ROLLED
    for (int step = 0; step < steps; ++step) {
      float ratios[2];
      amax += step + 1 < steps ? given.rows : 0;
      UNROLL
      for (int line = 0; line < 2; ++line) {
        // A block this far below an earlier one counts for nothing, and its true unit would overflow the sums.
        float wanted = fmaxf(next[line], least[line]);
        ratios[line] = unit[line] * reciprocal(wanted), unit[line] = wanted;
        least[line] = fmaxf(least[line], wanted * 0x1p-60f);
        next[line] = epilogue.for_row(amax, 0, line);
      }
      UNROLL
      for (int i = 0; i < TILE_N / 2; ++i) sums[0][i] *= ratios[i / 2 % 2];
      pin_sums();
      wait_for_turn();
      multiply_stage(step > 0);
      hand_over(shared.may_multiply);
      end_stage();
    }
  }

 public:
  INLINE Consumer(const Arguments& given, Shared& shared, int group, int warp)
      : given(given),
        shared(shared),
        group(group),
        epilogue(given, shared.workspaces[group % WORKSPACES], shared.inputs_loaded[group], group, warp) {}

  INLINE void run() {
    Schedule schedule(given);
    Tile tile;
    for (int turn = 0; schedule.find(turn, tile); ++turn) {
      if (TAKES_TURNS && turn % 2 != group) {
        ring.skip(tile.steps);
        continue;
      }
      tile.row += TAKES_TURNS ? 0 : group * OWN_ROWS;
      epilogue.prepare(tile);
      if (!SHARES_WORKSPACE) epilogue.start_loading();
      HAS_AMAX_BLOCKS ? multiply_blocks(tile.steps) : multiply_tile(tile.steps);
      if (SHARES_WORKSPACE) {
        wait(shared.may_finish[group], (turn / 2 ^ group ^ 1) & 1);
        epilogue.start_loading();
        epilogue.finish(sums);
        epilogue.drain();
        hand_over(shared.may_finish);
      } else {
        epilogue.drain();
        epilogue.finish(sums);
      }
    }
    epilogue.drain();
  }
};

KERNEL void hopper_gemm(const GRID_CONSTANT Arguments given) {
  Shared& shared = *(Shared*)shared_memory();
  const int warp = warp_index();
  if (warp == 0 && is_elected()) {
    prefetch(given.a);
    UNROLL
    for (int half = 0; half < HALVES; ++half) prefetch(given.b[half]);
    repeat<3>([&](auto output) {
      if constexpr (OUTPUTS[output.value] > 0) prefetch(given.outputs[output.value]);
    });
  }
  if (warp == 1 && is_elected()) {
    for (int stage = 0; stage < STAGES; ++stage) {
      initialize(shared.filled[stage], 1);
      initialize(shared.emptied[stage], (TAKES_TURNS ? 4 : 8) * CLUSTER);
    }
    for (int group = 0; group < 2; ++group) {
      initialize(shared.may_multiply[group], 4);
      initialize(shared.may_finish[group], 4);
      for (Barrier& barrier : shared.inputs_loaded[group]) initialize(barrier, 1);
    }
  }
  publish_barriers();
  wait_for_previous_kernel();
  if (warp < 4) {
    give_up_registers<24>();
    if (warp == 0 && is_elected()) produce(given, shared);
    sync_warp();
  } else {
    take_registers<240>();
    Consumer(given, shared, warp / 4 - 1, warp % 4).run();
  }
  // A block's shared memory must outlive its partner's last arrival there.
  if (CLUSTER > 1) sync_cluster();
}
