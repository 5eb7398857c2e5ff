"""Norms: any module without children whose forward is proved to be one of our formulas."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewire import nn as fused
from fusewire.kernels import torch as reference
from fusewire.patching.match import probe, sharding, smooth
from fusewire.patching.match.calls import Arguments, CallReader
from fusewire.patching.match.graph import ELEMENTWISE, REDUCTIONS, VIEWS, Known, Present, Unreadable, Uses, Value, walk
from fusewire.patching.match.layers import tensor_of
from fusewire.patching.match.libraries import has_genuine_forward
from fusewire.plan.norm_step import Formula

# From where any epsilon dominates to where none shows.
_MAGNITUDES = (1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 30.0, 1e3)
_MOST_OTHER_DIMENSIONS = 4
_GATES: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "sigmoid": torch.sigmoid}
_FLOAT32_EPS = torch.finfo(torch.float32).eps
_OUR_FORWARDS = (fused.LayerNorm.forward, fused.RMSNorm.forward, fused.PolyNorm.forward)
_TORCH_NORMS = ((nn.LayerNorm, "layer_norm"), (nn.RMSNorm, "rms_norm"))
_TORCH_FORWARDS = {kind.forward: name for kind, name in _TORCH_NORMS if has_genuine_forward(kind)}


class Finding(NamedTuple):
    """For every module that it `fits`: the formula, or why there is none."""

    fits: Callable[[nn.Module], bool]
    formula: Formula | str


def may_be_one(module: nn.Module) -> bool:
    has_eps = any("eps" in name.lower() and type(value) is float for name, value in vars(module).items())
    return not module._modules and (has_eps or "norm" in type(module).__name__.lower())


def keeps_strides(module: nn.Module) -> bool:
    """Whether its result may be laid out as its input is. Ours is contiguous, as is that of torch's LayerNorm."""
    return _TORCH_FORWARDS.get(type(module).forward) != "layer_norm"


def has_gate(module: nn.Module) -> bool:
    """Whether its forward needs a second argument, and calls it a gate."""
    forward = type(module).forward
    return isinstance(forward, FunctionType) and not forward.__defaults__ and _arguments(forward)[2:] == ("gate",)


def _arguments(function: FunctionType) -> tuple[str, ...]:
    return function.__code__.co_varnames[: function.__code__.co_argcount]


@functools.lru_cache(maxsize=256)
def _findings(name: str, forward: object) -> list[Finding]:
    return []


def find(module: nn.Module) -> Finding:
    known = _findings(module.__class__.__qualname__, type(module).forward)
    # A formula that was proved before its weights were sharded goes first.
    found = min((f for f in known if f.fits(module)), key=lambda f: isinstance(f.formula, str), default=None)
    if found is None:
        reader = CallReader()
        try:
            formula: Formula | str = _read(reader, Known("m0", module, "m0"))
        except Unreadable as reason:
            formula = f"{type(module).__name__}: its forward {reason}"
        found = Finding(reader.compiled_guards(), formula)
        known[:] = found, *known[:15]
    return found


def _read(reader: CallReader, root: Known) -> Formula:
    module, forward = root.value, type(root.value).forward
    if forward in _OUR_FORWARDS:
        raise Unreadable("is already fusewire's")
    if forward in _TORCH_FORWARDS:
        eps, shape = (
            reader.pin(Known("", getattr(module, name), f"m0.{name}")) for name in ("eps", "normalized_shape")
        )
        bias = "bias" if _TORCH_FORWARDS[forward] == "layer_norm" else None
        return Formula(
            _TORCH_FORWARDS[forward], "weight", bias, _FLOAT32_EPS if eps is None else float(eps), shape=tuple(shape)
        )
    if sharding.hides_shapes(module):
        reader.guard(f"{reader.constant(sharding.hides_shapes)}(m0)", "")
        raise Unreadable("is read on its first call, once FSDP has gathered its weights")
    for name, parameter in module._parameters.items():
        weight = f"{reader.constant(tensor_of)}(m0, {name!r})"
        if parameter is None:
            reader.guard(f"{weight} is None", "")
        else:
            reader.guard(f"{reader.constant(sharding.may_have_shape)}({weight}, {sharding.shape_of(parameter)})", "")
    inputs = [Value(reader.variable()), *[Present(reader.variable())] * has_gate(module)]
    reader.inline(Known(reader.constant(forward), forward), Arguments([root, *inputs], {}))
    smooth.prove(reader, ELEMENTWISE | REDUCTIONS | VIEWS | {"getitem"})
    uses = Uses(reader.nodes)
    for node in walk(reader.nodes):
        origins = list(uses.origins(node.args[0].code, stop=("shape", "size"))) if node.op == "getitem" else None
        if origins is not None and (
            not origins or any(x.code in o.reads() and o.op not in ("shape", "size") for o in origins for x in inputs)
        ):
            raise Unreadable("takes a part of its input")
    numbers = [known.value for node in walk(reader.nodes) for value in node.args for known in smooth.knowns_in(value)]
    epsilons = [number for number in numbers if type(number) is float and 0 <= number < 1]
    with probe.isolated():
        twin = probe.stand_in(module)
        candidates = _candidates(twin, list(dict.fromkeys([*epsilons, 1e-5, _FLOAT32_EPS])))
        for plain, gate in itertools.product(candidates, _GATES if len(inputs) == 2 else (None,)):
            formula = dataclasses.replace(plain, gate=gate)
            # A forward may branch on its input's rank, so each rank is confirmed on its own.
            shapes = [formula.shape] if formula.shape else [(24,), (40,)]
            ranks = [
                len(shapes[0]) + others
                for others in range(1, _MOST_OTHER_DIMENSIONS + 1)
                if all(_agrees(twin, formula, shape, others) for shape in shapes)
            ]
            if len(ranks) > 1 or (ranks and ranks[0] > len(shapes[0]) + 1):  # One other dimension cannot show the axis.
                return dataclasses.replace(formula, ranks=tuple(ranks))
    raise Unreadable("matched neither LayerNorm, RMSNorm nor PolyNorm on a test input")


def _candidates(module: nn.Module, epsilons: list[float]) -> Iterator[Formula]:
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    declared = getattr(module, "normalized_shape", None)
    for eps, names in itertools.product(epsilons, itertools.permutations(shapes) if len(shapes) <= 2 else ()):
        weight, bias = (*names, None, None)[:2]
        if weight and shapes[weight] == (3,) and (not bias or shapes[bias] in ((), (1,))):
            yield Formula("poly_norm", weight, bias, eps)
        if weight and (not shapes[weight] or (bias and shapes[bias] != shapes[weight])):
            continue
        shape = shapes[weight] if weight else tuple(declared) if isinstance(declared, (tuple, list)) else None
        for axis, offset in itertools.product((None, 1) if weight else (None,), (0.0, 1.0) if weight else (0.0,)):
            yield Formula("layer_norm", weight, bias, eps, offset, axis, shape)
            if not bias:
                yield Formula("rms_norm", weight, None, eps, offset, axis, shape)


def _agrees(twin: Any, formula: Formula, shape: tuple[int, ...], others: int) -> bool:
    weight, bias = (twin._parameters.get(name) for name in (formula.weight, formula.bias))
    middle = (3, 2, 2)[: others - 1]

    def ours(x: Tensor) -> Any:
        if formula.kind == "poly_norm":
            return reference.poly_norm_fwd(x, weight, bias, None, formula.eps, x.dtype)
        inner, center = 1 if formula.axis is None else math.prod(middle), formula.kind == "layer_norm"
        options = math.prod(shape), inner, center, formula.eps, formula.weight_offset, 0.0, x.dtype, None
        return reference.norm_fwd(x, None, weight, bias, None, *options)[0]

    x = probe.scaled_rows(_MAGNITUDES, *(middle + shape if formula.axis is None else shape + middle))
    agrees = functools.partial(
        probe.agrees, functools.partial(type(twin).forward, twin), parameters=[*twin.parameters()]
    )
    if formula.gate is None:
        return agrees(ours, x)
    gate, opening = probe.scaled_rows(_MAGNITUDES, *x.shape[1:]), _GATES[formula.gate]
    return formula.kind != "poly_norm" and not formula.axis and agrees(lambda x, gate: ours(x) * opening(gate), x, gate)
