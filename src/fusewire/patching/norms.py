"""The rule for norms: any module without children whose forward proves to be one of our formulas."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusewire import nn as fused
from fusewire.ops.feeding import Feeding
from fusewire.patching import layers, probe
from fusewire.patching.fusion import Fusion, LeaveAlone, one_tensor_obstacle
from fusewire.patching.norm_formulas import Formula
from fusewire.patching.survey import Survey
from fusewire.runtime import autocast

_COMMON_EPS = (1e-5, 1e-6, 1e-8, 1e-12)
# From where any epsilon dominates to where a clamp would show.
_MAGNITUDES = (1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 30.0, 1e3)
_MOST_OTHER_DIMENSIONS = 4
_PROBE_WIDTH = 24
_OUR_FORWARDS = (fused.LayerNorm.forward, fused.RMSNorm.forward, fused.PolyNorm.forward)
_TORCH_FORWARDS = {
    nn.LayerNorm.forward: Formula("layer_norm", "weight", "bias", "eps"),
    nn.RMSNorm.forward: Formula("rms_norm", "weight", None, "eps"),
}

# What a probe found: the formula, and the input ranks at which it held.
Finding = tuple[Formula, tuple[int, ...]]


class NormFusion(Fusion):
    settings: probe.Settings = ()

    def __init__(self, formula: Formula, shape: tuple[int, ...] | None, ranks: tuple[int, ...] | None) -> None:
        self.label = formula.label
        self.formula = formula
        self.shape = shape
        self.ranks = ranks
        self._dtypes: dict[tuple[object, ...], torch.dtype] = {}

    def obstacle(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        weight, bias, _ = self.formula.arguments(module)
        reason = one_tensor_obstacle(args, kwargs, self.ranks) or layers.tensor_obstacle(args[0], weight, bias)
        if (reason := reason or probe.change(module, self.settings)) is not None:
            return reason
        x = args[0]
        if self.shape is not None:
            start = self._start(x)
            if x.shape[start : start + len(self.shape)] != self.shape:
                return "its input does not have the normalised shape that it had when it was patched"
        return None

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        return self.apply(module, args[0])[0]

    def apply(
        self,
        module: nn.Module,
        x: Tensor,
        residual: Tensor | None = None,
        dropout_p: float = 0.0,
        narrow: torch.dtype | None = None,
        feeding: Feeding | None = None,
    ) -> tuple[Tensor, Any]:
        """The result and the residual sum. Products that alone read the result may want it in a `narrow` dtype."""
        widest = x if residual is None or x.dtype is torch.float32 else residual
        dtype = narrow or self.dtype(module, widest)
        y, total = self.formula.run(module, x, self._shape(x), dtype, residual, dropout_p, feeding)
        if feeding is not None:
            feeding.hand_over(y)
        return y, total

    def _shape(self, x: Tensor) -> tuple[int, ...]:
        return self.shape or (x.shape[-1],)

    def _start(self, x: Tensor) -> int:
        return self.formula.axis or x.ndim - len(self.shape or (1,))

    def dtype(self, module: nn.Module, x: Tensor) -> torch.dtype:
        """Norms differ in where they cast, so the module's own forward is asked, once per mix of dtypes."""
        weight = self.formula.arguments(module)[0]
        key = (x.dtype, None if weight is None else weight.dtype, autocast.active_dtype(x), x.is_cuda)
        compiling = torch.compiler.is_compiling()
        if not compiling and key in self._dtypes:
            return self._dtypes[key]
        start, shape = self._start(x), self._shape(x)
        with torch.no_grad():
            row = x.new_ones((1,) * start + shape + (1,) * (x.ndim - start - len(shape)))
            dtype = type(module).forward(module, row).dtype
        if not compiling:
            self._dtypes[key] = dtype
        return dtype


def match(module: nn.Module, survey: Survey) -> Fusion | None:
    forward = type(module).forward
    if forward in _TORCH_FORWARDS:
        return NormFusion(_TORCH_FORWARDS[forward], tuple(module.normalized_shape), None)  # type: ignore[arg-type]
    if forward in _OUR_FORWARDS:
        raise LeaveAlone("it is already a fusewire module")
    if module._modules or not ("norm" in type(module).__name__.lower() or _eps_names(module)):
        return None
    parameters = dict(module.named_parameters())
    if len(parameters) > 2 or any(buffer is not None for buffer in module._buffers.values()):
        raise LeaveAlone("it holds tensors besides a weight and a bias")

    key, findings = probe.identity(module), survey.findings
    if key not in findings:
        with probe.isolated():
            findings[key] = _find_formula(probe.stand_in(module))
    if findings[key] is None:
        raise LeaveAlone("its forward matched neither LayerNorm, RMSNorm nor PolyNorm on a test input")
    formula, ranks = findings[key]
    found = NormFusion(formula, _shape(module, formula), ranks)
    found.settings = tuple(setting for setting in probe.settings(module) if setting[0] != formula.eps)
    return found


def _eps_names(module: nn.Module) -> list[str]:
    return [name for name, value in vars(module).items() if "eps" in name.lower() and type(value) is float]


def _shape(module: nn.Module, formula: Formula) -> tuple[int, ...] | None:
    """The normalised shape, or None for the last dimension at any width."""
    if formula.kind == "poly_norm":
        return None
    if formula.weight is not None:
        return tuple(getattr(module, formula.weight).shape)
    declared = getattr(module, "normalized_shape", None)
    return tuple(declared) if isinstance(declared, (tuple, list)) else None


def _candidates(module: nn.Module) -> Iterator[Formula]:
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    epsilons: list[str | float] = [*_eps_names(module), *_COMMON_EPS]
    for eps, names in itertools.product(epsilons, itertools.permutations(shapes)):
        weight, bias = (*names, None, None)[:2]
        if weight and shapes[weight] == (3,) and (not bias or shapes[bias] in ((), (1,))):
            yield Formula("poly_norm", weight, bias, eps)
        if weight and (not shapes[weight] or (bias and shapes[bias] != shapes[weight])):
            continue
        for axis, offset in itertools.product((None, 1) if weight else (None,), (0.0, 1.0) if weight else (0.0,)):
            yield Formula("layer_norm", weight, bias, eps, offset, axis)
            if not bias:
                yield Formula("rms_norm", weight, None, eps, offset, axis)


def _find_formula(twin: nn.Module) -> Finding | None:
    for formula in _candidates(twin):
        shape = _shape(twin, formula) or (_PROBE_WIDTH,)
        ours = functools.partial(formula.reference, twin, shape=shape)
        # A forward may branch on its input's rank, so each rank is confirmed on its own.
        inputs = (_probe_input(shape, others, formula.axis) for others in range(1, _MOST_OTHER_DIMENSIONS + 1))
        ranks = tuple(x.ndim for x in inputs if probe.agrees(twin, ours, x))
        if len(ranks) > 1 or (ranks and ranks[0] > len(shape) + 1):  # One other dimension cannot show the axis.
            return formula, ranks
    return None


def _probe_input(shape: tuple[int, ...], others: int, axis: int | None) -> Tensor:
    middle = (2,) * (others - 1)
    return probe.scaled_rows(_MAGNITUDES, *(middle + shape if axis is None else shape + middle))
