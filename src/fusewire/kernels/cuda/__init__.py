"""Hopper's GEMM in CUDA C++. It is no back end of its own: the Triton back end uses it where it is faster."""

from fusewire.kernels.cuda.availability import fills_waves, problem, serves
from fusewire.kernels.cuda.configs import MOST_ROWS
from fusewire.kernels.cuda.products import (
    activation,
    gradient,
    outer,
    outer_of_tiles,
    product,
    residual_product,
    result_for,
)
