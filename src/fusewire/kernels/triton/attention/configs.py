"""How the attention kernels divide their work, by the GPU and the width of a head."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from fusewire.kernels.attention import TILE
from fusewire.runtime.backends import INTERPRETING
from fusewire.runtime.devices import Gpu


class Tiling(NamedTuple):
    # The rows that a program owns, and those that it meets in one step. Both divide a tile.
    rows: int
    step: int
    warps: int
    stages: int
    # 2 if the keys' and the values' gradients do not fit in one program's registers.
    roles: int = 1
    most_registers: int | None = None
    # Whether the copy engine loads the rows.
    is_described: bool = True
    # With fewer key heads than this, the longest sequence's programs would run on while the GPU is idle. Each key
    # head's query heads are then divided into teams, whose gradients are added up afterwards.
    least_teams: int = 1

    def teams_per_key_head(self, heads: int, key_heads: int) -> int:
        group = heads // key_heads
        return next((n for n in range(1, group) if group % n == 0 and n * key_heads >= self.least_teams), group)


class Tilings(NamedTuple):
    forward: Tiling
    queries: Tiling
    keys: Tiling


_by_pointer = functools.partial(Tiling, is_described=False)
# From a sweep on an H200. With 168 registers three programs share a processor; the rare second try would take more.
_HOPPER = {
    64: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(64, 64, 4, 3, most_registers=168)),
    128: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2)),
    256: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(64, 64, 4, 2, roles=2, least_teams=4)),
    # The copy engine's second try would spill registers here.
    512: Tilings(
        _by_pointer(64, 32, 8, 2), _by_pointer(64, 32, 8, 1), _by_pointer(64, 32, 8, 1, roles=2, least_teams=4)
    ),
}
# Not timed. These fit in sm_86's 99 KiB of shared memory, and spill no registers there.
_ELSEWHERE = {
    64: Tilings(_by_pointer(64, 64, 4, 2), _by_pointer(64, 32, 4, 2), _by_pointer(64, 32, 4, 2)),
    128: Tilings(_by_pointer(64, 32, 4, 2), _by_pointer(64, 32, 4, 2), _by_pointer(64, 32, 8, 2)),
    256: Tilings(_by_pointer(64, 32, 8, 2), _by_pointer(32, 32, 4, 2), _by_pointer(32, 32, 8, 2)),
    512: Tilings(_by_pointer(32, 16, 4, 2), _by_pointer(16, 16, 4, 2), _by_pointer(16, 16, 4, 2, roles=2)),
}


def is_tuned_for(gpu: Gpu) -> bool:
    return gpu.capability == 90 or (INTERPRETING and gpu.capability == 0)


def tilings_for(gpu: Gpu, width: int) -> Tilings | None:
    if is_tuned_for(gpu):
        return _HOPPER.get(width)
    return _ELSEWHERE.get(width) if gpu.capability >= 80 else None


@dataclass(frozen=True)
class Config:
    heads: int
    # The query heads that share a head of keys.
    group: int
    width: int
    has_window: bool
    has_cap: bool
    rows: int
    step: int
    warps: int
    roles: int
    teams: int
    is_described: bool
    # Only loads by pointer need these.
    q_stride: int = 0
    k_stride: int = 0
    v_stride: int = 0
    dy_stride: int = 0
    tile: int = TILE

    @property
    def team_size(self) -> int:
        return self.group // self.teams

    @property
    def shares_rows(self) -> bool:
        """Whether several warps multiply the same 16 rows."""
        return self.warps * 16 > self.rows

    @property
    def describes_statistics(self) -> bool:
        """The copy engine writes to multiples of 128 bytes, so each stage must hold that many."""
        return self.is_described and self.step >= 32
