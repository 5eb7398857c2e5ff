"""Deciding what each module of a model gets, and deciding again when the model's structure changes."""

import functools
import itertools
import operator
import threading
from collections import Counter
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule

from fusewire.patching import experts, first_steps, generation, loss, quantizing, rewrite, state, unpadding
from fusewire.patching.loss import distillation, known_labels, rewards
from fusewire.patching.match import layers, libraries, norms, sharding
from fusewire.patching.match.experts import may_be_one as may_be_experts
from fusewire.patching.planned import BlockFusion, PlanFusion, is_worth_running
from fusewire.patching.stack import StackFusion
from fusewire.patching.state import Fusion, Options, State
from fusewire.runtime import scopes, walks

_BLOCK = "is a repeated block"
_children_of = operator.attrgetter("_modules")


def _blocks_in(container: nn.Module) -> list[nn.Module]:
    """Repeated blocks are the composite members of a list, or the repeated ones of a sequence."""
    is_list = isinstance(container, nn.ModuleList)
    members = container._modules.values() if is_list or isinstance(container, nn.Sequential) else ()
    # A list with a linear layer of its own is a sequence too, as in diffusers' MLPs.
    is_list = is_list and not any(isinstance(layers.base_of(member), nn.Linear) for member in members)
    blocks = [sharding.unwrapped(member) for member in members if member is not None]
    blocks = [block for block in blocks if block._modules and not layers.is_lora(block)]
    counts = Counter(map(type, blocks))
    return [block for block in blocks if is_list or counts[type(block)] > 1]


def _placed(
    module: nn.Module, own: State, seen: set[nn.Module], blocks: Collection[nn.Module] = ()
) -> Iterator[tuple[nn.Module, State]]:
    """Each module with a fresh state, children first."""
    seen.add(module)
    own.skipped = own.skipped or next((pattern for pattern in own.options.skip if fnmatchcase(own.name, pattern)), None)
    own.apart = "is skipped" if own.skipped else own.apart
    if sharding.unwrapped(module) is module:  # FSDP1's wrapper stands between a list and its block.
        blocks = _blocks_in(module)
    for name, child in module._modules.items():
        if child is not None and child not in seen:
            apart = _BLOCK if child in blocks else None
            below = State(
                f"{own.name}.{name}".lstrip("."), own.options, bool(apart) or own.in_block, own.skipped, apart
            )
            yield from _placed(child, below, seen, blocks)
    yield module, own


def survey(model: nn.Module, options: Options) -> None:
    """Patch a whole model."""
    _decide(model, State("", options, False if any(map(_blocks_in, model.modules())) else None))


def _decide(root: nn.Module, own: State) -> None:
    states = dict(_placed(root, own, set()))
    for name, module in root.named_modules(prefix=own.name, remove_duplicate=False) if own.options.skip else ():
        pattern = next((pattern for pattern in own.options.skip if fnmatchcase(name, pattern)), None)
        for inner in module.modules() if pattern else ():  # A shared module may be skipped by its second name.
            states[inner].skipped, states[inner].apart = pattern, "is skipped"
    before = {module: state.of(module) for module in states}
    try:
        # Plans read their children's states, so those go on first.
        for module, new in states.items():
            state.install(module, new)
        if own.options.fuse_loss:
            loss.match_all(states)
        rewards.match_all(states)
        for module in states:
            _plan(module, states)
        for module, new in states.items():
            if new.precision is not None and not state.has_foreign_forward(module):
                new.fusions.setdefault("forward", PlanFusion(rewrite.plan_for(module)))
            lists = [] if new.in_block else list(filter(None, map(_blocks_in, module.children())))
            if len(lists) == 1 and libraries.holds_settings(vars(module).get("config")) and not new.skipped:
                new.fusions.setdefault("forward", StackFusion(lists[0]))
            if type(module) is nn.ModuleList and _blocks_in(module) and not (new.in_block or new.skipped):
                new.fusions |= {name: _Walk(name) for name in ("train", "named_modules")}
            elif (
                module._modules
                and not isinstance(module, ScriptModule)
                and (module is root or lists or loss.is_fused(new) or _has_head(module))
            ):
                new.fusions |= {"_call_impl": _Watcher("_call_impl"), "train": _Watcher("train")}
            if _has_head(module) and hasattr(type(module), "generate") and not new.skipped:
                new.fusions["generate"] = generation.GenerateFusion()
            state.install(module, new)
    except BaseException:  # A failure leaves the model as it was.
        for module, old in before.items():
            state.install(module, old)
        raise
    for module, new in states.items():
        if "_call_impl" in new.fusions and "train" in new.fusions:
            new.fusions["train"].outline = new.fusions["_call_impl"].outline = _Outline(module)  # type: ignore[attr-defined]


def _has_head(module: nn.Module) -> bool:
    return "lm_head" in module._modules and libraries.is_from_transformers(module)


def _is_worth_reading(module: nn.Module, states: dict[nn.Module, State]) -> bool:
    if not module._modules:
        return norms.may_be_one(module)
    if layers.is_lora(module) or hasattr(module, "parametrizations"):
        return False
    return bool(states[module].in_block) or not any(states[inner].in_block for inner in module.modules())


def _plan(module: nn.Module, states: dict[nn.Module, State]) -> None:
    own = states[module]
    if isinstance(module, ScriptModule) or type(module).forward is nn.Module.forward:
        return
    if layers.is_fusable(module):
        quantizing.decide_alone(module, own)
        return
    has_experts = may_be_experts(module)
    if not has_experts and not _is_worth_reading(module, states):
        return
    if own.skipped or own.fusions:
        return
    # accelerate keeps the forward that it wraps, so a hook that came after the first patch still reaches ours.
    if state.has_foreign_forward(module) and not state.is_wrapped(module):
        own.left = "something else has replaced its forward, such as an offload hook"
        return
    if has_experts:
        experts.match(module, own)
        return
    plan = rewrite.plan_for(module)
    own.left = own.left or plan.notes.get("")
    may_run_whole = own.apart == _BLOCK and libraries.is_from_transformers(module)
    if is_worth_running(plan) or plan.is_hindered or may_run_whole:
        own.fusions["forward"] = (BlockFusion if own.apart == _BLOCK else PlanFusion)(plan)
    for step in plan.steps:
        if not step.owner and step.label.startswith(("projections", "gelu", "geglu", "silu", "swiglu")):
            members = [layers.base_of(module.get_submodule(name)) for name in step.members]
            quantizing.decide_together({member: states[member] for member in members}, "mlp" in step.label)


class _Outline:
    """A model's structure, in a form that is quick to compare. Holding the model itself would keep it alive."""

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self._inner, self._kinds = modules[1:], list(map(type, modules))
        self._children = [dict(module._modules) for module in modules]
        self.members = frozenset(self._inner)
        # A trainer may give this one a forward of its own.
        self.language_model = next((name for name, module in root.named_modules() if _has_head(module)), None)
        self._fused = [place for place, module in enumerate(modules) if "forward" in vars(module)]
        self._tables = [module._parameters for module in modules if module._parameters]

    def parameters(self) -> Iterator[Any]:
        """With repeats and Nones."""
        return itertools.chain.from_iterable(map(dict.values, self._tables))

    def has_changed(self, root: nn.Module) -> bool:
        """The `kernels` package removes every instance's own forward when a model changes its mode."""
        modules = [root, *self._inner]
        fused = map(vars, map(modules.__getitem__, self._fused))
        return (
            list(map(_children_of, modules)) != self._children
            or list(map(type, modules)) != self._kinds
            or not all(map(operator.contains, fused, itertools.repeat("forward")))
        )


class _Checked(threading.local):
    # Those inside a model that is being called, and has just been found unchanged.
    modules: frozenset[nn.Module] = frozenset()


_checked = _Checked()


class _Watcher(Fusion):
    """On the model and its blocks' owners: catches up with changes before a call, and after `train` or `eval`."""

    outline: _Outline

    def __init__(self, method: str) -> None:
        self._method = method

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._method == "_call_impl":
            if torch.compiler.is_compiling() or getattr(module, "_is_replica", False) or generation.is_decoding():
                return type(module)._call_impl(module, *args, **kwargs)
            return self._call(module, args, kwargs)
        was_training, result = module.training, type(module).train(module, *args, **kwargs)
        if not catch_up(module) and module.training != was_training:
            # Now, because a compiled block cannot choose another plan.
            for inner in module.modules():
                fusion = getattr(state.of(inner), "fusions", {}).get("forward")
                if isinstance(fusion, PlanFusion):
                    fusion.current(inner)
                elif isinstance(fusion, StackFusion):
                    fusion.idle()
        return result

    def _call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        members = _checked.modules
        if module not in members and not catch_up(module):
            members = self.outline.members
        name = state.of(module).fusions[self._method].outline.language_model
        model = None if name is None else module.get_submodule(name)
        call = functools.partial(type(module)._call_impl, module, *args, **kwargs)
        scoring = None
        if model is not None and libraries.scores_labelled_rows(model, kwargs):
            scoring = unpadding.Scoring(model, kwargs.get("labels"), kwargs, unpadding.autograd_modes())
            if model is module and libraries.asks_for_trls_head(kwargs):
                call = functools.partial(known_labels.call_with, functools.partial(call.func, *call.args), kwargs)
        elif unpadding.current.scoring is None and isinstance(state.of(module).fusions.get("forward"), StackFusion):
            scoring = distillation.scoring(kwargs)
        if scoring is not None:
            call = functools.partial(scopes.with_attribute, unpadding.current, "scoring", scoring, call)
        call = functools.partial(scopes.with_attribute, _checked, "modules", members, call)
        return first_steps.watched(module, kwargs, call)


class _Walk(Fusion):
    """On a list of blocks, which holds nearly all of a model's modules."""

    def __init__(self, method: str) -> None:
        self._method = method

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(nn.Module if torch.compiler.is_compiling() else walks, self._method)(module, *args, **kwargs)


def catch_up(module: nn.Module) -> bool:
    """Decide again for a watched module and all inside it if its structure has changed, and say whether it had."""
    own = state.of(module)
    if not isinstance(watcher := own and own.fusions.get("train"), _Watcher) or not watcher.outline.has_changed(module):
        return False
    _decide(module, State(own.name, own.options, own.in_block, own.skipped, own.apart))
    return True
