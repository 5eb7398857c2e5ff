"""Layers of experts, by their structure: stacked weights `gate_up_proj` and `down_proj`, and a gate between them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewire.kernels.experts import Gate
from fusewire.kernels.torch.experts import gated
from fusewire.patching import state
from fusewire.patching.match import libraries, probe, sharding, smooth
from fusewire.patching.match.calls import Arguments
from fusewire.patching.match.graph import ELEMENTWISE, PIECES, Known, Unreadable, Uses, Value, walk
from fusewire.patching.match.modules import ModuleReader
from fusewire.patching.match.patterns import KINDS, MAGNITUDES
from fusewire.plan.experts_step import Experts

_CLAMPS = {"clamp", "clip"}
# What the gate's formula would miss if one of these flags of transformers were set otherwise.
_FLAGS = (
    ("has_gate", True, "has experts without a gate"),
    ("has_post_expert_norm", False, "has a norm after each expert"),
)
_PROBE_WIDTHS = (64, 40)
_MISMATCH = "matched no gated MLP on a test input"


class Finding(NamedTuple):
    """For every layer that it `fits`: its gate, or why there is none."""

    fits: Callable[[nn.Module], bool]
    gate: Gate | str
    # Whether it is given every token for every expert, as zeros where the router did not choose it.
    is_dense: bool


def may_be_one(module: nn.Module) -> bool:
    return libraries.experts_interface_of(module) is not None or {"gate_up_proj", "down_proj"} <= {*module._parameters}


@functools.lru_cache(maxsize=256)
def _findings(forward: object) -> list[Finding]:
    return []


def find(module: nn.Module) -> Finding:
    known = _findings(type(module).forward)
    found = next((finding for finding in known if finding.fits(module)), None)
    if found is None:
        reader, interface = ModuleReader(module), libraries.experts_interface_of(module)
        forward = reader.outermost()
        try:
            gate: Gate | str = _read_dense(reader, forward) if interface is None else _read_routed(reader, interface)
        except Unreadable as reason:
            gate = f"this layer of experts {reason}"
        found = Finding(reader.compiled_guards(), gate, interface is None)
        known[:] = found, *known[:15]
    return found


class Form(NamedTuple):
    """A layer that is told each token's experts, as a step takes it."""

    experts: Experts
    weights: tuple[str, ...]


def form_of(module: nn.Module) -> Form | None:
    """None if a parent must call the layer."""
    if not state.has_fused_forward(module) or sharding.has_users_hooks(module) or sharding.gathers_for_itself(module):
        return None
    _, gate, is_dense = find(module)
    if isinstance(gate, str) or is_dense or module._compiled_call_impl is not None:
        return None
    biases = ("gate_up_proj_bias", "down_proj_bias") if module.has_bias else ()
    return Form(Experts(gate, bool(module.is_transposed)), ("gate_up_proj", "down_proj", *biases))


def _read_routed(reader: ModuleReader, interface: Any) -> Gate:
    module = reader.root.value
    name = reader.pin(Known("", module.config._experts_implementation, "m0.config._experts_implementation"))
    function = reader.pin(Known("", interface.get(name), f"{reader.constant(interface)}.get({name!r})"))
    if not libraries.groups_experts(function):
        raise Unreadable(f"has been told to use the implementation {name!r}")
    for flag, wanted, otherwise in _FLAGS:
        value = getattr(module, flag, wanted)
        if reader.pin(Known("", value, f"getattr(m0, {flag!r}, {wanted})")) != wanted:
            raise Unreadable(otherwise)
    method = reader.attribute(reader.root, "_apply_gate")
    if method is None:
        raise Unreadable("has a gate that is not a plain method")
    reader.understand(method, Arguments([Value(reader.variable())], {}))

    def agrees(gate: Gate, magnitudes: tuple[float, ...], width: int) -> bool:
        return probe.agrees(method.value, functools.partial(gated, gate), probe.scaled_rows(magnitudes, width))

    return _proved(reader, set(), agrees)


def _read_dense(reader: ModuleReader, forward: Any) -> Gate:
    module = reader.root.value
    reader.guard(f"{reader.constant(sharding.hides_shapes)}(m0) == {sharding.hides_shapes(module)}", "")
    shape = sharding.shape_of(module.gate_up_proj) or ()
    if len(shape) != 3 or len(module._parameters) != 2:
        raise Unreadable("has other weights than two stacks of matrices")
    reader.guard(f"{reader.constant(sharding.may_have_shape)}(m0.gate_up_proj, {shape})", "")
    reader.inline(Known(reader.constant(forward), forward), Arguments([reader.root, Value(reader.variable())], {}))
    count, width, _ = shape

    def agrees(gate: Gate, magnitudes: tuple[float, ...], both: int) -> bool:
        twin = probe.stand_in(module, gate_up_proj=(count, width, both // 8 * 2), down_proj=(count, both // 8, width))
        first, second = twin._parameters["gate_up_proj"], twin._parameters["down_proj"]

        def each(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
            return lambda x: torch.stack([function(rows) for rows in x])

        ours = each(lambda rows: (gated(gate, rows.view(count, -1, width) @ first) @ second).flatten(0, 1))
        x = probe.scaled_rows(magnitudes, 2 * count, width) * width**-0.5
        return probe.agrees(each(functools.partial(forward, twin)), ours, x, parameters=[first, second])

    gate = _proved(reader, {"bmm", "view", "reshape"}, agrees)
    if gate.offset:  # A row of zeros would then have a gradient.
        raise Unreadable(_MISMATCH)
    return gate


def _proved(reader: ModuleReader, more: set[str], agrees: Callable[[Gate, tuple[float, ...], int], bool]) -> Gate:
    """A probe finds a clamp's kinks only where it knows them: at one limit, on the two parts of the input itself."""
    smooth.prove(reader, ELEMENTWISE | PIECES | _CLAMPS | more)
    uses, bounds = Uses(reader.nodes), set()
    for node in walk(reader.nodes):
        if node.op in _CLAMPS:
            x, *limits = node.args
            if any(origin.op not in (*PIECES, "unpack") for origin in uses.origins(x.code)):
                raise Unreadable("clamps something other than its gate's inputs")
            bounds |= {getattr(limit, "value", math.nan) for limit in limits} - {None}
    sizes = {abs(bound) if isinstance(bound, (int, float)) else math.nan for bound in bounds}
    limit = float(sizes.pop()) if sizes else math.inf
    if sizes or not limit > 0:
        raise Unreadable("clamps at more than one limit")
    magnitudes = MAGNITUDES[:-1] + ((limit / 3, limit, 3 * limit) if limit < math.inf else MAGNITUDES[-1:])
    with probe.isolated():
        for gate in _candidates(limit):
            if all(agrees(gate, magnitudes, width) for width in _PROBE_WIDTHS):
                return gate
    raise Unreadable(_MISMATCH)


def _candidates(limit: float) -> Iterator[Gate]:
    for interleaved, offset, kind in itertools.product((False, True), (0.0, 1.0), KINDS):
        yield Gate(kind, interleaved, limit, offset)
