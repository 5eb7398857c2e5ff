"""The tolerance rule: against float64, at most twice plain PyTorch's error plus a few units in the last place."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewire.bench.spec import Spec, as_tuple

# The floor, in units in the last place. Sums are float32, so 16-bit results are only rounded once.
_FLOOR_ULPS = {torch.float64: 4, torch.float32: 4, torch.float16: 1, torch.bfloat16: 1}
_TRUTH_ELEMENTS = 2**25
_EMULATION_SHARE = 0.4
_SETTLED_ELEMENTS = 256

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
    count = len(first) if first.ndim > 1 else 0
    # A product's result may be far wider than its input.
    features = max((max(inputs[name].shape, default=1) for name in parameters if name in inputs), default=1)
    growth = max(features // (8 * max(first.shape[-1], 1)), 1)
    step = max(1, _TRUTH_ELEMENTS * count // max(first.numel() * growth, 1))
    pieces = []
    for rows in [slice(start, start + step) for start in range(0, count, step)] or [slice(None)]:
        wide = {
            name: (tensor if name in parameters else tensor[rows])
            .detach()
            .double()
            .requires_grad_(tensor.requires_grad)
            for name, tensor in inputs.items()
        }
        pieces.append(evaluate(function, wide, None if grads is None else [g[rows] if g.ndim else g for g in grads]))
    joined = {}
    for key in list(pieces[0]):
        parts = [piece.pop(key) for piece in pieces]
        is_sum = key.removeprefix("d ") in parameters or parts[0].ndim == 0
        joined[key] = sum(parts[1:], parts[0]) if is_sum else torch.cat(parts)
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


def _judged(exact: Results, forward_only: bool) -> list[tuple[str, Tensor]]:
    return [(key, value) for key, value in exact.items() if not forward_only or key.startswith("output")]


class Judge:
    """Holds results to the tolerance rule, given the truth and plain PyTorch's results in the same dtype.

    `least` gives, for results that are sums which may cancel, the size at which to take the last place.
    """

    def __init__(self, exact: Results, plain: Results, least: Mapping[str, float] | None = None) -> None:
        self._exact = exact
        self._plain = {key: Size.of(plain[key] - exact[key]) for key in exact}
        self._sizes = {key: Size.of(value) for key, value in exact.items()}
        self._least = least or {}

    def assess(self, results: Results, forward_only: bool = False) -> tuple[float, list[str]]:
        """The worst relative error, and a line for each result that breaks the rule."""
        worst, faults = 0.0, []
        for key, exact in _judged(self._exact, forward_only):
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


def relative_error(found: Tensor, expected: Tensor) -> float:
    error, size = Size.of(found.double() - expected).typical, Size.of(expected.double()).typical
    return error / size if size else error


class QuantizedJudge:
    """Holds 8-bit results to their emulation, and within a relative `bound` of the truth.

    A value on the edge of two 8-bit steps may round either way, so the emulation is met to a share of the
    bound. The bound itself is statistical, and says nothing of a result of a few elements, or of
    inputs whose elements are not `independent`. The results named as `stacks` hold one for each expert.
    """

    def __init__(
        self, exact: Results, emulated: Results, bound: float, independent: bool, stacks: Sequence[str] = ()
    ) -> None:
        self._stacks = stacks
        self._exact, self._emulated, self._bound, self._independent = exact, emulated, bound, independent

    def assess(self, results: Results, forward_only: bool = False) -> tuple[float, list[str]]:
        worst, faults = 0.0, []
        for key, exact in _judged(self._exact, forward_only):
            found, emulated = results[key], self._emulated[key]
            if found.shape != exact.shape:
                return math.inf, [f"{key} has shape {tuple(found.shape)}, not {tuple(exact.shape)}"]
            error, apart = relative_error(found, exact), relative_error(found, emulated)
            worst, elements = max(worst, error), (exact[0] if key in self._stacks else exact).numel()
            if not apart <= self._bound * _EMULATION_SHARE:
                faults.append(f"{key}: {apart:.2%} from its emulation, allowed {self._bound * _EMULATION_SHARE:.2%}")
            elif self._independent and elements >= _SETTLED_ELEMENTS and not error <= self._bound:
                faults.append(f"{key}: error {error:.2%}, allowed {self._bound:.2%}")
        return worst, faults


def plain_judge(spec: Spec, inputs: Mapping[str, Tensor], grads: Sequence[Tensor], exact: Results) -> Judge:
    return Judge(exact, evaluate(spec.eager, inputs, grads), cancelling(inputs, grads, spec.parameters))


def judge_for(
    spec: Spec, inputs: Mapping[str, Tensor], grads: Sequence[Tensor], exact: Results | None = None
) -> Judge | QuantizedJudge:
    """The rule that this operator is held to."""
    exact = exact or truth(spec.eager, inputs, grads, spec.parameters)
    if spec.emulation is None:
        return plain_judge(spec, inputs, grads, exact)
    independent = not any(0 in tensor.stride() for tensor in (*inputs.values(), *grads))
    stacks = [f"d {name}" for name, tensor in inputs.items() if name in spec.parameters and tensor.ndim == 3]
    return QuantizedJudge(exact, evaluate(spec.emulation, inputs, grads), spec.error_bound, independent, stacks)
