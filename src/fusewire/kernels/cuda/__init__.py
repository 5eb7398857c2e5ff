"""Hopper's GEMM in CUDA C++. It is no back end of its own: the Triton back end uses it where it is faster."""

from fusewire.kernels.cuda.availability import problem, serves
from fusewire.kernels.cuda.products import activation, gradient, product, result_for
