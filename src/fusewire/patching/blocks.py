"""The rule for a module whose `forward` strings together steps that fuse: adds, norms, layers, rotations, gates."""

import functools
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fusewire.ops.sharing import call_sharing
from fusewire.patching import adapters, dataflow, fusion, layers, linears, probe, rotations
from fusewire.patching.flow import Flow
from fusewire.patching.fusion import Fusion, LeaveAlone
from fusewire.patching.mlps import MlpFusion
from fusewire.patching.norms import NormFusion
from fusewire.patching.rewrite import ADD_NORM, FEEDS_READER, FLOW, ROPE, Rewrite
from fusewire.patching.source import redecorated, source_of, undecorated
from fusewire.patching.survey import Survey


class _Rewritten(NamedTuple):
    function: FunctionType
    fused: tuple[str, ...]
    readers: frozenset[tuple[str, dataflow.Slot]]
    siblings: tuple[tuple[str, ...], ...]


@functools.cache
def _rewritten(forward: FunctionType, roles: tuple[tuple[str, str], ...]) -> _Rewritten | None:
    source = source_of(forward)
    if source is None or not dataflow.is_transparent(source.tree):
        return None
    rewrite = Rewrite(source.tree, dict(roles))
    fused = tuple(dict.fromkeys(rewrite.fused))
    return _Rewritten(source.build(), fused, frozenset(rewrite.readers), tuple(rewrite.siblings))


class BlockFusion(Fusion):
    def __init__(self, module: nn.Module, roles: dict[str, str], silus: set[str], survey: Survey) -> None:
        self.owner = type(module)
        self.roles = roles
        self.silus = {name: probe.settings(module.get_submodule(name)) for name in silus}
        self.classes = {name: type(child) for name, child in module._modules.items()}
        self.feeds_8_bits = survey.precision is not None
        # For each call that alone reads a norm's result: its class, its forward, and the layers that it goes to.
        self.readers: dict[tuple[str, dataflow.Slot], tuple[type, str, tuple[str, ...]]] = {}
        self._load(self.owner.forward)

    def _load(self, forward: Any) -> None:
        self._forward = forward
        self.rotations = _rotations(self._forward)
        roles = self.roles | dict.fromkeys(self.rotations, "rotation")
        self.rewritten = _rewritten(self._forward, tuple(sorted(roles.items())))
        self._function = None
        if self.rewritten is not None:
            function = self.rewritten.function

            def with_flow(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                kwargs[FLOW] = Flow(self, module)
                return function(module, *args, **kwargs)

            with_flow.__name__, with_flow.__qualname__ = self._forward.__name__, self._forward.__qualname__
            self._function = redecorated(self._forward, with_flow)

    @property
    def adds(self) -> bool:
        return self.rewritten is not None and ADD_NORM in self.rewritten.fused

    def __getstate__(self) -> dict[str, Any]:
        """Functions are made anew when a copy is loaded, from the source that is installed there."""
        return {k: v for k, v in vars(self).items() if k not in ("_forward", "rotations", "rewritten", "_function")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load(self.owner.forward)

    def obstacle(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        forward = type(module).forward
        # Sharding makes a subclass, for which transformers wraps the same forward once more.
        has_changed = forward is not self._forward and not torch.compiler.is_compiling()
        if has_changed and undecorated(forward) is undecorated(self._forward):
            self._load(forward)
        if self._function is None or forward is not self._forward:
            return "its class's forward has changed"
        return "a global module hook must see its children" if layers.global_hooks() else None

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return call_sharing(self._function, module, args, kwargs)


def match(module: nn.Module, survey: Survey) -> Fusion | None:
    children = {n: child for n, child in module._modules.items() if child is not None and child not in survey.skipped}
    if not children or type(module).forward in (nn.Module.forward, nn.Sequential.forward) or module in survey.experts:
        return None
    if survey.in_blocks is not None and module not in survey.in_blocks:
        return None
    silus = {name for name, child in children.items() if _is_silu(child, survey)}
    roles = {name: role for name, child in children.items() if (role := _role(child, survey, name in silus))}
    if not {"norm", "linear"} & set(roles.values()):
        return None
    block = BlockFusion(module, roles, silus, survey)
    if block.rewritten is None:
        raise LeaveAlone("the source of its forward is missing or stale, or hides where its values go")

    for name, slot in block.rewritten.readers:
        if name in children and (known := _reading(children[name], slot, survey)) is not None:
            block.readers[name, slot] = type(children[name]), fusion.forward_name(children[name]), known
    for names in block.rewritten.siblings:
        linears.quantize_together([adapters.base_of(children[name]) for name in names], survey)
    adapted = ["LoRA"] * any(adapters.is_lora(child) for child in children.values())
    # Feeding a reader is named only where nothing else is fused.
    found = [label for label in block.rewritten.fused if label != FEEDS_READER] + adapted
    if not found and not block.readers:
        return None
    block.label = ", ".join(found) or FEEDS_READER
    for name in _named_rotations(type(module).forward) if ROPE not in found else ():
        block.left = f"{name} does not match rope on a test input, or takes other arguments"
    return block


def _named_rotations(forward: Any) -> dict[str, Any]:
    forward = undecorated(forward)
    names = forward.__code__.co_names if isinstance(forward, FunctionType) else ()
    return {
        name: forward.__globals__[name] for name in names if rotations.may_be_one(name, forward.__globals__.get(name))
    }


def _rotations(forward: Any) -> dict[str, rotations.Rotation]:
    found = {name: rotations.confirm(function) for name, function in _named_rotations(forward).items()}
    return {name: rotation for name, rotation in found.items() if rotation is not None}


def _is_layer(module: nn.Module) -> bool:
    return layers.is_linear(adapters.base_of(module))


def _role(child: nn.Module, survey: Survey, is_silu: bool) -> str | None:
    outcome = survey.outcomes.get(child)
    if isinstance(outcome, NormFusion):
        return "gate" if outcome.formula.kind == "poly_norm" else "norm" if outcome.formula.axis is None else None
    return "gate" if is_silu else "linear" if _is_layer(child) else "dropout" if type(child) is nn.Dropout else None


def _is_silu(child: nn.Module, survey: Survey) -> bool:
    if child._modules or layers.has_tensors(child) or isinstance(child, (nn.Dropout, torch.jit.ScriptModule)):
        return False
    key = "silu", *probe.identity(child)
    if key not in survey.findings:
        with probe.isolated():
            samples = (probe.scaled_rows(probe.ACTIVATION_MAGNITUDES, *[3] * others) for others in (1, 2, 3))
            plausible = probe.takes_one_argument(child)
            survey.findings[key] = plausible and all(probe.agrees(probe.bare(child), F.silu, x) for x in samples)
    return survey.findings[key]


def _reading(reader: nn.Module, slot: dataflow.Slot, survey: Survey) -> tuple[str, ...] | None:
    """The reader's layers that take its argument, if nothing else does. Empty if it is a layer itself."""
    outcome = survey.outcomes.get(reader)
    if _is_layer(reader):
        return () if slot == 0 else None
    if isinstance(outcome, MlpFusion) and outcome.method == "forward":
        return outcome.wiring.inputs if slot == 0 else None
    names = tuple(name for name, child in reader._modules.items() if child is not None and _is_layer(child))
    return _layers_reading(type(reader).forward, slot, names) or None


@functools.cache
def _layers_reading(forward: Any, slot: dataflow.Slot, names: tuple[str, ...]) -> tuple[str, ...]:
    source = source_of(forward)
    return () if source is None else dataflow.layers_reading(source.tree, slot, names)
