"""The built-in suites: shapes that other projects have published results for."""

import itertools

import torch

from fusewire.bench.operators import Case

# From Apache MXNet's pull request 19562.
_LAYER_NORM_SHAPES = """
    1000x5 1000x100 300x512 500x512 1000x2048 1000x3 45x512 1000x5x100 1000x8x100 300x512x512 500x512x10
    1000x5x2048 1000x2048x3 45x512x512 1000x5x30x200 100x100x10x300 300x512x45x20 50x512x40x30 100x2048x10x10
    1000x3x10x200 45x52x300x45 100x5x30x20x10 100x4x100x10x30 300x52x2x45x20 500x52x3x40x30 100x28x10x10x10
    100x3x10x18x200 45x512x30x4x45
"""

SUITES = {
    # From Motif Technologies' `activation` kernels.
    "polynorm": [
        Case("poly_norm", (batch, length, width), torch.bfloat16)
        for width, batch, length in itertools.product((2048, 4096), (1, 2, 4, 8), (1024, 2048, 4096, 8192))
    ],
    "layernorm": [
        Case("layer_norm", tuple(map(int, shape.split("x"))), torch.float32) for shape in _LAYER_NORM_SHAPES.split()
    ],
}
