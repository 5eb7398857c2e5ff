"""Starting the GEMM: its plan, tensor maps and grid."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.kernels.cuda import configs, source
from fusewire.kernels.cuda.configs import MOST_ROWS, Config, Problem
from fusewire.kernels.operands import FULL_SCALE, Matrix, QuantizedTensor
from fusewire.runtime import devices, driver, nvrtc, warmup

# What follows the maps in `Arguments`, padded to that struct's alignment.
_ARGUMENTS = struct.Struct("12P7if")
_NO_MAP = bytes(driver.TENSOR_MAP_BYTES)
_NO_TAIL = [_NO_MAP] * 3


class Tail(NamedTuple):
    """More terms for two halves: the first columns of `a` times one matrix, and the rest times the other."""

    a: Tensor
    halves: Sequence[Tensor]


class Epilogue(NamedTuple):
    """What becomes of a product. `formulas.cuh` says what each formula's three outputs are, and None skips one.

    An output may be one of the inputs. An 8-bit one is in fp8 with an amax for each block of a row.
    """

    outputs: Sequence[Matrix | None]
    formula: str = "plain"
    activation: str = "identity"
    # One for each half, or none.
    biases: Sequence[Tensor] = ()
    addends: Sequence[Tensor] = ()
    # The gate and any up of a gradient.
    kept: Sequence[Tensor] = ()
    # With them, a gradient returns partial sums of their gradient.
    row_weights: Tensor | None = None
    # Whether to return partial sums down the columns of the first output.
    sums_columns: bool = False


class Kernel:
    """It starts compiling when it is made."""

    def __init__(self, text: str) -> None:
        self._code = warmup.start(functools.partial(nvrtc.build, text, source.headers()))
        self._loaded: dict[int, Any] = {}

    def __call__(self, device: int, blocks: int, arguments: bytes) -> None:
        if device not in self._loaded:
            warmup.wait_for(self._code)
            self._loaded[device] = driver.load(self._code.result(), source.KERNEL, device, source.SHARED_BYTES)  # type: ignore[arg-type]
        driver.launch(self._loaded[device], device, blocks, source.THREADS, source.SHARED_BYTES, arguments)


_kernel = functools.cache(Kernel)


@functools.cache
def _plan(problem: Problem, n: int, k: int) -> tuple[Kernel, Config]:
    config = configs.plan(problem, n, k)
    return _kernel(source.source(problem, config)), config


def _split(matrices: Sequence[Matrix | None], count: int) -> tuple[Any, ...]:
    """The values and the amax of `count` matrices, with None for what is absent."""
    pairs = [m if type(m) is QuantizedTensor else (m, None) for m in matrices]
    return tuple(zip(*pairs, *[(None, None)] * (count - len(pairs)), strict=True))


def _rows_map(matrix: Tensor, width: int, height: int) -> bytes:
    """`in_rows` in `tiles.cuh` explains it."""
    item = matrix.element_size()
    stride, sizes = matrix.stride(0) * item, (matrix.shape[1] * item, MOST_ROWS, MOST_ROWS + 1, MOST_ROWS + 1)
    # A stride cannot be negative. This one, times `MOST_ROWS`, wraps around to a negative offset.
    return driver.tensor_map(matrix.data_ptr(), sizes, (stride, stride, 2**64 // MOST_ROWS - stride), width, height)


def _b_map(b: Tensor, height: int) -> bytes:
    b = b if b.stride(-1) == 1 else b.mT
    item, (*groups, rows, columns), strides = b.element_size(), b.shape, b.stride()
    sizes = columns * item, rows, groups[0] if groups else 1, 1
    return driver.tensor_map(b.data_ptr(), sizes, (strides[-2] * item, strides[0] * item, 16), 128, height)


def run_gemm(
    a: Matrix,
    halves: Sequence[Matrix],
    dtype: torch.dtype,
    epilogue: Epilogue,
    ends: Tensor | None = None,
    is_outer: bool = False,
    tail: Tail | None = None,
) -> Tensor | None:
    """`a @ half.T` for one or two halves of the same shape and layout. Returns any partial sums, to add down dim 0.

    Every row starts on 16 bytes. With `ends`, a half is a stack of matrices, and each has its rows of `a`.
    An outer product is `a.T @ half`, and `ends` then cut its sum into one for each group.
    """
    (x, *bs), (a_amax, *b_amax) = _split((a, *halves), 3)
    inputs = *(*epilogue.addends, None, None)[:2], *(*epilogue.kept, None, None)[:2]
    outputs, output_amax = _split(epilogue.outputs, 3)
    (rows, k), n, biases, device = x.shape, bs[0].shape[-2], epilogue.biases, x.get_device()
    groups, b_is_k_major = 1 if ends is None else len(ends), bs[0].stride(-1) == 1
    if is_outer:
        rows, n, k, b_is_k_major = len(outputs[0]) // groups, outputs[0].shape[1], len(x), x.element_size() == 1
    problem = Problem(
        x.dtype,
        dtype,
        len(halves),
        b_is_k_major,
        ends is not None,
        is_outer,
        epilogue.formula,
        epilogue.activation,
        biases[0].element_size() if biases else 0,
        tuple([0 if matrix is None else matrix.element_size() for matrix in inputs]),
        tuple([0 if matrix is None else matrix.element_size() for matrix in outputs]),
        a_amax is not None and a_amax.ndim == 2,
        (0, 0) if b_amax[0] is None else _amax_strides(b_amax[0], ends is not None),
        epilogue.row_weights is not None,
        epilogue.sums_columns,
        tail is not None,
    )
    kernel, config = _plan(problem, n, 0 if is_outer else k)
    across, row_sums, column_sums = -(-n // (config.n // problem.halves)), None, None
    if problem.sums_columns:
        own_rows = config.m if config.takes_turns else config.m // 2
        column_sums = x.new_empty((-(-rows // own_rows), n), dtype=torch.float32)
    if problem.has_row_weights and problem.formula == "gradient":
        row_sums = x.new_empty((across, rows), dtype=torch.float32)
    if not warmup.rehearsal.is_on:
        b_height = (config.n if problem.b_is_k_major else 64) // config.b_parts(problem)
        a_height = 64 if is_outer and not b_is_k_major else config.m // (2 if config.shares == "a" else 1)
        maps = [_rows_map(x, 128, a_height)]
        maps += [_NO_MAP if b is None else _rows_map(b, 128, b_height) if is_outer else _b_map(b, b_height) for b in bs]
        maps += [_rows_map(tail.a, 128, a_height), *[_b_map(b, b_height) for b in tail.halves]] if tail else _NO_TAIL
        maps += [_NO_MAP if m is None else _rows_map(m, config.box_width, 64) for m in (*inputs, *outputs)]
        vectors = a_amax, *b_amax, *output_amax, *(*biases, None, None)[:2], epilogue.row_weights
        addresses = [0 if vector is None else vector.data_ptr() for vector in (*vectors, row_sums, column_sums, ends)]
        depth, unit = k if is_outer else k * x.element_size(), FULL_SCALE.get(x.dtype, 1.0) ** -2
        most_clusters = ((groups if is_outer else 1) * rows // config.m + groups) * across
        blocks = min(most_clusters, devices.gpu(device).processors // config.cluster) * config.cluster
        tail_bytes = (2 * tail.a.shape[1], 2 * tail.halves[0].shape[1]) if tail else (0, 0)
        numbers = _ARGUMENTS.pack(*addresses, rows, n, depth, groups, config.band, *tail_bytes, unit)
        kernel(device, blocks, b"".join((*maps, numbers)))
    return row_sums if column_sums is None else column_sums


def _amax_strides(amax: Tensor, is_grouped: bool) -> tuple[int, int]:
    if is_grouped:
        return amax.stride(0), int(amax.ndim == 2)
    return 0, int(amax.numel() > 1)
