"""Fusing a model in place, undoing that, and explaining it."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from fusewire.patching import first_steps, state, survey
from fusewire.patching.report import Report, report_on
from fusewire.quant import recipe

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model,
    *,
    precision: str | None = None,
    fuse_loss: bool = True,
    skip: Iterable[str] = (),
    quantize_small: bool = False,
    unpad: bool | None = None,
    graphs: bool = True,
    recompute: str | None = None,
    offload: bool | None = None,
) -> Model:
    """Fuse this model instance in place, and return it.

    Its parameters, state-dict keys and classes stay as they are. A second call replaces the first.

    `precision` ("int8", "fp8" or "fp8-all") applies to the linear layers of the repeated blocks, in training
    mode. Layers and batches too small to gain stay in 16 bits unless `quantize_small`. With `fuse_loss`, a model
    that is given labels returns its loss without ever computing all its logits. `skip` takes glob patterns of
    module names, and leaves those modules and all inside them alone.

    In training and in evaluation, `unpad=None` drops a batch's padding where no result that the caller sees can change.
    True always does, and leaves zeros at the padded positions. `graphs` replays small batches from CUDA graphs.
    `recompute="auto"` keeps as many activations as fit in memory, whatever checkpointing the model asks for.
    `offload=None` keeps checkpointed blocks' inputs in host memory where the model asks for that, or where the batch
    would not fit otherwise. True always does, and False never.
    """
    _check_model(model)
    recipe.check_name(precision)
    for parameter in {parameter.device: parameter for parameter in model.parameters()}.values():
        recipe.check(precision, parameter)
    for name, flag in (("fuse_loss", fuse_loss), ("quantize_small", quantize_small), ("graphs", graphs)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    for name, choice in (("unpad", unpad), ("offload", offload)):
        if choice is not None and not isinstance(choice, bool):
            raise TypeError(f"{name} must be None, True or False, got {choice!r}")
    if recompute is not None and not (isinstance(recompute, str) and recompute == "auto"):
        raise ValueError(f"recompute must be None or 'auto', got {recompute!r}")
    patterns = _patterns(model, skip)
    options = state.Options(precision, fuse_loss, patterns, quantize_small, unpad, graphs, recompute, offload)
    survey.survey(model, options)
    first_steps.start_over(model)

    states = [state.of(module) for module in model.modules()]
    if not any(fusion.label for own in states for fusion in own.fusions.values()):
        kind = type(model).__name__
        warnings.warn(f"fusewire.patch fused nothing in this {kind}; fusewire.explain(model) says why", stacklevel=2)
    elif precision is not None and not any(own.precision for own in states):
        warnings.warn(f"no layer of this model runs in {precision}; fusewire.explain(model) says why", stacklevel=2)
    return model


def unpatch(model: Model) -> Model:
    """Restore the model to what it was before `patch`, and return it."""
    _check_model(model)
    for module in model.modules():
        state.install(module, None)
    return model


def explain(model: nn.Module) -> Report:
    """A printable report: a verdict on the last step, what is fused, what was left and why, and what did not run."""
    _check_model(model)
    for module in list(model.modules()):
        survey.catch_up(module)
    return report_on(model)


def _patterns(model: nn.Module, skip: Iterable[str]) -> tuple[str, ...]:
    patterns = (skip,) if isinstance(skip, str) or not isinstance(skip, Iterable) else tuple(skip)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip must be glob patterns of module names, got {skip!r}")
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name, _ in model.named_modules(remove_duplicate=False)):
            warnings.warn(f"the skip pattern {pattern!r} matches no module of this model", stacklevel=3)
    return patterns


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
