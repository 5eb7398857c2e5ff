"""The tolerance rule: against float64, at most twice plain PyTorch's error plus a few units in the last place."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewire.ops.spec import as_tuple

# The floor, in units in the last place. Sums are float32, so 16-bit results are only rounded once.
_FLOOR_ULPS = {torch.float64: 4, torch.float32: 4, torch.float16: 1, torch.bfloat16: 1}
_TRUTH_ELEMENTS = 2**25

Results = dict[str, Tensor]


def evaluate(function: Callable[..., Any], inputs: Mapping[str, Tensor], grads: Sequence[Tensor] | None) -> Results:
    """The outputs ("output 0", ...) and, given `grads`, the gradient of each input that needs one ("d name")."""
    outputs = as_tuple(function(**inputs))
    results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    leaves = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    if grads is not None and leaves:
        pairs = [(out, grad.to(out.dtype)) for out, grad in zip(outputs, grads, strict=True) if out.requires_grad]
        found = torch.autograd.grad([out for out, _ in pairs], list(leaves.values()), [grad for _, grad in pairs])
        results |= {f"d {name}": gradient for name, gradient in zip(leaves, found, strict=True)}
    return results


def truth(
    function: Callable[..., Any], inputs: Mapping[str, Tensor], grads: Sequence[Tensor] | None, parameters: set[str]
) -> Results:
    """`evaluate` in float64, some rows at a time so that large cases fit."""
    first = next(iter(inputs.values()))
    step = max(1, _TRUTH_ELEMENTS * len(first) // max(first.numel(), 1)) if first.ndim > 1 else len(first)
    pieces = []
    for start in range(0, max(len(first), 1), max(step, 1)):
        rows = slice(start, start + step)
        wide = {
            name: (tensor if name in parameters else tensor[rows])
            .detach()
            .double()
            .requires_grad_(tensor.requires_grad)
            for name, tensor in inputs.items()
        }
        pieces.append(evaluate(function, wide, None if grads is None else [grad[rows] for grad in grads]))
    joined = {}
    for key in list(pieces[0]):
        parts = [piece.pop(key) for piece in pieces]
        joined[key] = torch.stack(parts).sum(0) if key.removeprefix("d ") in parameters else torch.cat(parts)
    return joined


@dataclass(frozen=True)
class Size:
    """The largest and the root-mean-square element. Both are infinite if any element is not finite."""

    largest: float
    typical: float

    @staticmethod
    def of(tensor: Tensor) -> "Size":
        if not tensor.numel():
            return Size(0.0, 0.0)
        largest = torch.linalg.vector_norm(tensor, math.inf).item()
        typical = torch.linalg.vector_norm(tensor).item() / math.sqrt(tensor.numel())
        return Size(largest, typical) if math.isfinite(typical) else Size(math.inf, math.inf)


class Judge:
    """Holds results to the tolerance rule, given the truth and plain PyTorch's results in the same dtype.

    `least` gives, for results that are sums which may cancel, the size at which to take the last place.
    """

    def __init__(self, exact: Results, plain: Results, least: Mapping[str, float] | None = None) -> None:
        self._exact = exact
        self._plain = {key: Size.of(plain[key] - exact[key]) for key in exact}
        self._sizes = {key: Size.of(value) for key, value in exact.items()}
        self._least = least or {}

    def assess(self, results: Results) -> tuple[float, list[str]]:
        """The worst relative error, and a line for each result that breaks the rule."""
        worst, faults = 0.0, []
        for key, exact in self._exact.items():
            found = results[key]
            if found.shape != exact.shape:
                return math.inf, [f"{key} has shape {tuple(found.shape)}, not {tuple(exact.shape)}"]
            error, plain, size = Size.of(found - exact), self._plain[key], self._sizes[key]
            worst = max(worst, error.typical / size.typical if size.typical else error.typical)
            precision = torch.finfo(found.dtype)
            for measure in ("largest", "typical"):
                last_place = precision.eps * max(getattr(size, measure), self._least.get(key, 0.0), precision.tiny)
                # Where plain PyTorch overflows, its error excuses nothing.
                excused = 2 * getattr(plain, measure) if math.isfinite(plain.largest) else 0.0
                allowed = excused + _FLOOR_ULPS[found.dtype] * last_place
                if not getattr(error, measure) <= allowed or not math.isfinite(error.largest):
                    faults.append(f"{key}: {measure} error {getattr(error, measure):.3g}, allowed {allowed:.3g}")
                    break
        return worst, faults


def cancelling(inputs: Mapping[str, Tensor], grads: Sequence[Tensor], parameters: set[str]) -> dict[str, float]:
    """The usual size of each parameter's gradient: a sum of one term per use, each like the incoming gradient."""
    total = torch.linalg.vector_norm(grads[0], dtype=torch.float64).item()
    return {f"d {name}": total / math.sqrt(max(inputs[name].numel(), 1)) for name in parameters if name in inputs}


def judge_for(
    eager: Callable[..., Any], inputs: Mapping[str, Tensor], grads: Sequence[Tensor] | None, parameters: set[str]
) -> Judge:
    least = None if grads is None else cancelling(inputs, grads, parameters)
    return Judge(truth(eager, inputs, grads, parameters), evaluate(eager, inputs, grads), least)
