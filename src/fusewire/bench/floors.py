"""The floor of a case: the least work that any implementation must do, done by plain torch kernels."""

import math

import torch

from fusewire import kernels
from fusewire.bench.case import Case
from fusewire.bench.spec import build
from fusewire.bench.specs.moe import index_for
from fusewire.bench.timing import Stages
from fusewire.kernels.experts import route
from fusewire.runtime import backends


def elements_moved(case: Case, outputs: int) -> tuple[int, int]:
    """The elements that a row operator must read and write, forward and backward."""
    sizes = [math.prod(given.shape) for given in case.inputs.values() if not given.parameter]
    if case.operator.startswith("gated_delta_rule"):  # Its result is as large as the values.
        result = math.prod(case.inputs["v"].shape)
        return sum(sizes) + result, 2 * sum(sizes) + result
    # A residual norm reads back only the sum, and writes one gradient for both addends.
    return sum(sizes) + outputs * sizes[0], (2 if outputs == 1 else 1) * sum(sizes) + outputs * sizes[0]


def work(case: Case) -> tuple[str, float]:
    """The unit and the amount of the forward pass's work: its operations, or the bytes that it must move."""
    if case.metric is not None:
        return case.metric
    if case.experts:
        return "FLOP", sum(2 * case.choices * math.prod(given.shape[1:]) for given in case.experts)
    if case.spec.products:
        return "FLOP", sum(2 * case.rows * math.prod(given.shape) for given in case.weights)
    return "B", elements_moved(case, 2 if "residual" in case.inputs else 1)[0] * case.dtype.itemsize


def floor(case: Case, outputs: int, device: torch.device) -> Stages:
    products = _grouped_products if case.experts else _bare_products
    stages = products(case, device) if case.spec.products else _elementwise(case, outputs, device)
    return stages[: 1 + case.backward]


def _elementwise(case: Case, outputs: int, device: torch.device) -> Stages:
    """`neg(x)`, then `x + g`, over as many bytes as the operator moves."""
    forward, backward = elements_moved(case, outputs)
    counts = forward // 2, backward // 3
    # An operator's result is still alive when its gradient is written. That matters on the CPU, whose caches stay warm.
    tensors = 4 if device.type == "cpu" else 3
    buffers = torch.empty((tensors, -(-max(counts) // 64) * 64), dtype=case.dtype, device=device).normal_()
    x, y, (a, g, d) = buffers[0, : counts[0]], buffers[-1, : counts[0]], buffers[:3, : counts[1]]
    return (lambda _: torch.neg(x, out=y)), (lambda _: torch.add(a, g, out=d))


def _bare_products(case: Case, device: torch.device) -> Stages:
    """`mm` alone, in the case's dtype: once per weight forward, and twice backward."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=case.dtype, device=device)

    weights = [random(*given.shape) if given.transposed else random(*given.shape).T for given in case.weights]
    rows = {width: random(case.rows, width) for weight in weights for width in weight.shape}

    def forward(_: object) -> None:
        for weight in weights:
            torch.mm(rows[weight.shape[0]], weight)

    def backward(_: object) -> None:
        for weight in weights:
            torch.mm(rows[weight.shape[1]], weight.T)
            torch.mm(rows[weight.shape[1]].T, rows[weight.shape[0]])

    return forward, backward


def _grouped_products(case: Case, device: torch.device) -> Stages:
    """The six products of a layer of experts, on rows that are sorted already: torch's grouped one where it has it."""
    x, weight, *stacks = (tensor.detach() for tensor in build(case.inputs, case.dtype, device).values())
    index = index_for(x, len(stacks[0]), weight.shape[-1], case.operator.endswith("skewed"))
    ends, backend = route(index.flatten(0, -2), weight, len(stacks[0]))[0].ends, kernels.load(backends.choose(x))
    rows = {width: x.new_empty((case.choices, width)).normal_() for stack in stacks for width in stack.shape[1:]}
    product, outer = backend.grouped_product, backend.grouped_outer
    if x.is_cuda and x.dtype is torch.bfloat16 and not any(width % 8 for width in rows):
        product, outer = torch._grouped_mm, lambda a, b, ends: torch._grouped_mm(a.t(), b, ends)  # type: ignore[assignment]

    def forward(_: object) -> None:
        for stack in stacks:
            product(rows[stack.shape[2]], stack.mT, ends)

    def backward(_: object) -> None:
        for stack in stacks:
            product(rows[stack.shape[1]], stack, ends)
            outer(rows[stack.shape[1]], rows[stack.shape[2]], ends)

    return forward, backward
