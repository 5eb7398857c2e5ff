"""Fusing a model in place, undoing that, and explaining it."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn
from torch.jit import ScriptModule

from fusewire.patching import blocks, fusion, linears, losses, mlps, norms
from fusewire.patching.fusion import Fusion, LeaveAlone
from fusewire.patching.report import Report
from fusewire.patching.survey import Survey, modules_in_adapters, modules_in_blocks, modules_in_experts
from fusewire.quant import recipe
from fusewire.runtime import backends

Model = TypeVar("Model", bound=nn.Module)

# Rules for `forward`, in the order in which a call tries their fusions.
_RULES = (norms.match, linears.match_layer, mlps.match, blocks.match)


def patch(
    model: Model,
    *,
    precision: str | None = None,
    fuse_loss: bool = True,
    skip: Iterable[str] = (),
    quantize_small: bool = False,
) -> Model:
    """Fuse this model instance in place, and return it.

    Its parameters, state-dict keys and classes stay as they are. A second call replaces the first.

    `precision` ("int8", "fp8" or "fp8-all") applies to the linear layers of the repeated blocks, in training
    mode. Layers too small to gain stay in 16 bits unless `quantize_small`. With `fuse_loss`, a language model
    in training mode that is given labels returns its loss without ever computing all its logits. `skip` takes
    glob patterns of module names, and leaves those modules and all inside them alone.
    """
    _check_model(model)
    recipe.check_name(precision)
    for parameter in {parameter.device: parameter for parameter in model.parameters()}.values():
        recipe.check(precision, parameter)
    for name, flag in (("fuse_loss", fuse_loss), ("quantize_small", quantize_small)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    groups = modules_in_blocks(model), modules_in_experts(model), modules_in_adapters(model)
    survey = Survey(precision, quantize_small, _skipped(model, skip), *groups)

    # Decide everything first, so that a failure leaves the model as it was.
    for module in reversed(list(model.modules())):
        survey.outcomes[module] = _decide(module, survey)
    for module, outcome in losses.match_all(model, survey).items() if fuse_loss else ():
        survey.outcomes[module] = _joined([outcome, survey.outcomes[module]])
    for module, outcome in survey.outcomes.items():
        fusion.apply(module, outcome)
    fusions = [outcome for outcome in survey.outcomes.values() if isinstance(outcome, Fusion)]
    if precision is not None and fusions and not any(link.precision for found in fusions for link in found.chain()):
        warnings.warn(f"no layer of this model runs in {precision}; fusewire.explain(model) says why", stacklevel=2)
    if not fusions:
        warnings.warn(
            f"fusewire.patch fused nothing in this {type(model).__name__}; fusewire.explain(model) says why",
            stacklevel=2,
        )
    return model


def unpatch(model: Model) -> Model:
    """Restore the model to what it was before `patch`, and return it."""
    _check_model(model)
    for module in model.modules():
        fusion.apply(module, None)
    return model


def explain(model: nn.Module) -> Report:
    """A printable report: what is fused, what was left and why, and what stepped aside in its last call."""
    _check_model(model)
    states = {name: fusion.state(module) for name, module in model.named_modules()}
    chains = {name: state.chain() for name, state in states.items() if isinstance(state, Fusion)}
    devices = sorted({parameter.device.type for parameter in model.parameters()} - {"meta"})
    return Report(
        fused={name: _label(chain) for name, chain in chains.items()},
        left={n: why for n, state in states.items() if (why := state.left if isinstance(state, Fusion) else state)},
        stepped_aside={
            name: reason
            for name, chain in chains.items()
            if (reason := next(filter(None, (link.stepped_aside for link in chain)), None))
        },
        backends={device: backends.describe(device) for device in devices},
    )


def _label(chain: list[Fusion]) -> str:
    """Each method's first fusion."""
    labels = {link.method: link.label for link in reversed(chain)}
    return ", ".join(filter(None, (labels[method] for method in dict.fromkeys(link.method for link in chain))))


def _decide(module: nn.Module, survey: Survey) -> Fusion | str | None:
    if isinstance(module, ScriptModule):  # It never calls a Python forward.
        return None
    outcomes = [_try(rule, module, survey) for rule in _RULES]
    # Why one rule refused is of no interest once another has fused the same method.
    if any(isinstance(outcome, Fusion) for outcome in outcomes):
        outcomes = [outcome for outcome in outcomes if isinstance(outcome, Fusion)]
    else:
        outcomes.append(linears.match_parent(module, survey))
    found = _joined([*outcomes, _try(mlps.match_method, module, survey)])
    if not isinstance(found, Fusion):
        return found
    if module in survey.skipped:
        return f"skipped by the pattern {survey.skipped[module]!r}"
    if fusion.has_foreign_forward(module) and not isinstance(fusion.state(module), Fusion):
        return "something else has replaced its forward, such as an offload hook"
    return found


def _try(rule: Callable[[nn.Module, Survey], Fusion | None], module: nn.Module, survey: Survey) -> Fusion | str | None:
    try:
        return rule(module, survey)
    except LeaveAlone as reason:
        return f"{type(module).__name__}: {reason}"


def _joined(outcomes: Sequence[Fusion | str | None]) -> Fusion | str | None:
    """The fusions as one chain, which keeps the first reason for leaving something alone."""
    fusions = [outcome for outcome in outcomes if isinstance(outcome, Fusion)]
    reason = next(filter(None, (found.left if isinstance(found, Fusion) else found for found in outcomes)), None)
    if not fusions:
        return reason
    for first, second in itertools.pairwise(fusions):
        first.chain()[-1].also = second
    fusions[0].left = reason
    return fusions[0]


def _skipped(model: nn.Module, skip: Iterable[str]) -> dict[nn.Module, str]:
    patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip must be glob patterns of module names, got {skip!r}")
    skipped: dict[nn.Module, str] = {}
    for pattern in patterns:
        roots = [module for name, module in model.named_modules(remove_duplicate=False) if fnmatchcase(name, pattern)]
        if not roots:
            warnings.warn(f"the skip pattern {pattern!r} matches no module of this model", stacklevel=3)
        skipped |= {module: pattern for root in roots for module in root.modules()}
    return skipped


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
