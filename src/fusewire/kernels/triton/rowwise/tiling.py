"""How a row kernel divides its work: the constant that every row kernel is compiled with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    """A program works on `rows` rows at a time, as `chunks` blocks of `block` columns held in registers.

    Several blocks fit widths that are no power of two, and keep a narrow row's sums inside few threads.
    A row longer than `block * chunks` is cut into segments, and takes two launches: one collects each
    segment's sums, the other applies their totals.
    """

    width: int
    rows: int
    block: int
    chunks: int
    warps: int
    # Programs per processor, for kernels that loop over tiles. With 0, each tile gets a program.
    residents: int = 0
    # Depth of the loop's software pipeline.
    stages: int = 1
    # Prefetch a later tile into L2 (Hopper and later): the loop's next tile, or the one `lead` tiles ahead.
    prefetch: bool = False
    lead: int = 0
    # Read rows and parameters from the cache after the sums, where the registers cannot keep them.
    reload: bool = False
    # Each sample has parameters and programs of its own, and the row count is one sample's.
    by_sample: bool = False

    @property
    def segments(self) -> int:
        return -(-self.width // (self.block * self.chunks))
