"""The products that Hopper's GEMM fuses. A matrix is [outputs, inputs], or a stack of those where there are `ends`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels.cuda.launch import Epilogue, Tail, run_gemm
from fusewire.kernels.operands import AMAX_BLOCK, FP8, Matrix, QuantizedTensor
from fusewire.runtime.tensors import aligned, in_dtype, is_aligned


def _values(matrix: Matrix) -> Tensor:
    return matrix.values if isinstance(matrix, QuantizedTensor) else matrix


def _aligned(matrix: Any) -> Any:
    return matrix if matrix is None or type(matrix) is QuantizedTensor else aligned(matrix)


def _halves(matrices: Sequence[Any]) -> Sequence[Matrix]:
    """In one layout, which may be the transposed one."""
    if all(type(matrix) is not QuantizedTensor and is_aligned(matrix.mT) for matrix in matrices):
        return matrices
    return [_aligned(matrix) for matrix in matrices]


def _biases(biases: Sequence[Tensor | None], dtype: torch.dtype) -> list[Tensor]:
    given = [bias for bias in biases if bias is not None]
    common = dtype if all(bias.dtype is dtype for bias in given) else torch.float32
    filled = (torch.zeros_like(given[0]) if bias is None else bias for bias in biases if given)
    return [in_dtype(bias, common).contiguous() for bias in filled]


def result_for(x: Matrix, width: int, dtype: torch.dtype) -> Any:
    """An unfilled output. In fp8 it has an amax for each block of a row."""
    like = _values(x)
    values = like.new_empty((like.shape[0], width), dtype=dtype)
    if dtype is not FP8:
        return values
    return QuantizedTensor(values, like.new_empty((-(-width // AMAX_BLOCK), like.shape[0]), dtype=torch.float32))


def product(
    x: Matrix,
    matrix: Matrix,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    ends: Tensor | None = None,
) -> Tensor:
    """`x @ matrix.T + bias + addend`. It may overwrite the addend."""
    out = result_for(x, _values(matrix).shape[-2], dtype) if addend is None else _aligned(addend)
    epilogue = Epilogue((out,), biases=_biases((bias,), dtype), addends=() if addend is None else (out,))
    run_gemm(_aligned(x), _halves((matrix,)), dtype, epilogue, ends)
    return out


def residual_product(x: Matrix, matrix: Matrix, dtype: torch.dtype, bias: Tensor | None, residual: Tensor) -> Tensor:
    """`x @ matrix.T + bias + residual`, in the dtype of the residual, which stays as it is."""
    out = result_for(x, residual.shape[1], residual.dtype)
    epilogue = Epilogue((out,), biases=_biases((bias,), dtype), addends=(_aligned(residual),))
    run_gemm(_aligned(x), _halves((matrix,)), dtype, epilogue)
    return out


def outer(a: Tensor, b: Tensor, out: Tensor, adds: bool = False, ends: Tensor | None = None) -> Tensor:
    """Fill the contiguous `out` with `a.T @ b`, or add that to it. With `ends` it has a matrix for each expert."""
    rows = out.view(-1, b.shape[1])
    run_gemm(_aligned(a), (_aligned(b),), a.dtype, Epilogue((rows,), addends=(rows,) * adds), ends, is_outer=True)
    return out


def outer_of_tiles(a: Tensor, b: QuantizedTensor, out: Tensor, ends: Tensor) -> Tensor:
    """`outer` in fp8, whose tensor cores cannot transpose. `b` has an amax for each expert, which stands for both.

    An operand is [tiles · width, 128]: each 128 rows of an expert, transposed and padded with zeros. Expert `e`'s tiles
    are numbered from `start // 128 + e` on.
    """
    run_gemm(a, (b,), out.dtype, Epilogue((out.view(-1, out.shape[2]),)), ends, is_outer=True)
    return out


def activation(
    kind: str,
    x: Matrix,
    matrices: Sequence[Matrix],
    dtype: torch.dtype,
    outputs: Sequence[Matrix | None],
    biases: Sequence[Tensor | None] = (),
    addends: Sequence[Any] = (),
    row_weights: Tensor | None = None,
    ends: Tensor | None = None,
    low_ranks: Sequence[tuple[Tensor, Tensor]] = (),
) -> None:
    """With two matrices, `outputs` take gate, up and `act(gate) · up · row_weights`.

    With one, they take the activation's input, its slope and its value. Two contiguous 16-bit matrices may each have a
    pair of `low_ranks`, with a rank that 8 divides, whose product `a @ b.T` joins that matrix's own.
    """
    epilogue = Epilogue(outputs, "activation", kind, _biases(biases, dtype), addends, (), row_weights)
    tail = Tail(torch.cat([a for a, _ in low_ranks], 1), [_aligned(b) for _, b in low_ranks]) if low_ranks else None
    run_gemm(_aligned(x), _halves(matrices), dtype, epilogue, ends, False, tail)


def gradient(
    kind: str,
    dy: Matrix,
    matrix: Matrix,
    dtype: torch.dtype,
    kept: Sequence[Tensor],
    outputs: Sequence[Matrix | None],
    addend: Any = None,
    sums_columns: bool = False,
    row_weights: Tensor | None = None,
    ends: Tensor | None = None,
) -> Any:
    """Backward through `activation`, whose result has the gradient `dy @ matrix.T + addend`.

    `outputs` take the gradients of the `kept` gate and up, and that result again. For the kind "dact" the slope is
    what was kept. It returns, in float32, any gradient of the row weights or the first output's column sums.
    """
    epilogue = Epilogue(outputs, "gradient", kind, (), (addend,), list(map(_aligned, kept)), row_weights, sums_columns)
    partial = run_gemm(_aligned(dy), _halves((matrix,)), dtype, epilogue, ends)
    return None if partial is None else partial.sum(0)
