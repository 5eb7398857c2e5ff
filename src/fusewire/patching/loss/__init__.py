"""Finding the language models whose head and loss can be fused."""

import inspect
from typing import Any

import torch
from torch import nn

from fusewire.patching import state
from fusewire.patching.loss.fusions import HEAD, HeadCallFusion, HeadFusion, LossFusion
from fusewire.patching.loss.logits import WATCHING_GRADIENTS
from fusewire.patching.match import layers
from fusewire.patching.match.libraries import names_in_forward
from fusewire.patching.state import State

_LABELS = ("labels", "targets", "target")
_LOSS_NAMES = {"loss_function", "cross_entropy", "CrossEntropyLoss"}


def is_fused(own: State) -> bool:
    return isinstance(own.fusions.get("forward"), LossFusion)


def match_all(states: dict[nn.Module, State]) -> None:
    """Fuse the loss of each innermost module that takes labels and holds a head onto its vocabulary."""
    found: set[nn.Module] = set()
    for module, own in states.items():
        labels = _labels_parameter(module)
        path = None if labels is None else _head_path(module, states)
        if labels is None or path is None or not found.isdisjoint(module.modules()):
            continue
        found.add(module)
        head: Any = module.get_submodule(path)
        if hasattr(head, "modules_to_save") and len(head.active_adapters) == 1:  # PEFT trains a copy of the head.
            head = module.get_submodule(path := f"{path}.modules_to_save.{head.active_adapters[0]}")
        if own.skipped or states[head].skipped:
            own.left = "its loss is not fused, since its head is skipped"
        elif state.has_foreign_forward(module) and not state.is_wrapped(module):
            own.left = "its loss is not fused, since its forward is replaced, as by TRL's own loss or an offload hook"
        elif not layers.is_linear(head) or (state.has_foreign_forward(head) and not state.is_wrapped(head)):
            own.left = f"its loss is not fused, since {path} is not a plain linear layer, or has an offload hook"
        elif not _has_cross_entropy(module):
            own.left = "its loss is not fused, since its forward shows no cross-entropy"
        elif names_in_forward(module) & {*WATCHING_GRADIENTS, "Tensor", "is_tensor"}:
            own.left = "its loss is not fused, since its forward may look at the logits' type or gradient"
        else:
            own.fusions["forward"] = LossFusion(
                path.split("."), *labels, "CrossEntropyLoss" in names_in_forward(module)
            )
            states[head].fusions |= {"forward": HeadFusion(), "_call_impl": HeadCallFusion()}
            states[head].apart = HEAD


def _labels_parameter(module: nn.Module) -> tuple[str, int] | None:
    if isinstance(module, torch.jit.ScriptModule) or not module._modules:
        return None
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None:
        return None
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    return next(((name, names.index(name)) for name in _LABELS if name in names), None)


def _head_path(module: nn.Module, states: dict[nn.Module, State]) -> str | None:
    """The head that the model names, or else the last layer with as many outputs as the first embedding has rows."""
    named = {name: child for name, child in module.named_modules() if name and not states[child].in_block}
    if hasattr(module, "get_output_embeddings"):
        try:
            head = module.get_output_embeddings()  # type: ignore[operator]
        except (AttributeError, NotImplementedError):
            return None
        return next((name for name, child in named.items() if child is head), None)
    vocabulary = next((m.num_embeddings for m in named.values() if isinstance(m, nn.Embedding)), None)
    heads = [name for name, child in named.items() if getattr(child, "out_features", 0) == vocabulary]
    outermost = [name for name in heads if not any(name.startswith(f"{other}.") for other in heads)]
    return outermost[-1] if outermost else None


def _has_cross_entropy(module: nn.Module) -> bool:
    return bool(_LOSS_NAMES & names_in_forward(module)) or any(
        type(m) is nn.CrossEntropyLoss for m in module.children()
    )
