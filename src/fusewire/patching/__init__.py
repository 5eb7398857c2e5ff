"""Fusing a model in place, undoing that, and explaining it."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from fusewire.patching import fusion, norms
from fusewire.patching.fusion import Fusion, LeaveAlone
from fusewire.patching.report import Report
from fusewire.runtime import backends

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, *, precision: str | None = None, fuse_loss: bool = True, skip: Iterable[str] = ()) -> Model:
    """Fuse this model instance in place, and return it.

    Its parameters, state-dict keys and classes stay as they are. `skip` takes glob patterns of module
    names, and leaves those modules and all inside them alone. A second call replaces the first.
    """
    _check_model(model)
    if precision is not None:
        raise ValueError(f"precision must be None, since this release has no 8-bit layers, got {precision!r}")
    if not isinstance(fuse_loss, bool):
        raise TypeError(f"fuse_loss must be True or False, got {fuse_loss!r}")
    skipped = _skipped(model, skip)

    # Decide everything first, so that a failure leaves the model as it was.
    findings: dict[Any, Any] = {}
    outcomes = [(module, _decide(module, skipped.get(module), findings)) for module in model.modules()]
    for module, outcome in outcomes:
        fusion.apply(module, outcome)
    if not any(isinstance(outcome, Fusion) for _, outcome in outcomes):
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
    fusions = {name: state for name, state in states.items() if isinstance(state, Fusion)}
    devices = sorted({parameter.device.type for parameter in model.parameters()} - {"meta"})
    return Report(
        fused={name: state.label for name, state in fusions.items()},
        left={name: state for name, state in states.items() if isinstance(state, str)},
        stepped_aside={name: state.stepped_aside for name, state in fusions.items() if state.stepped_aside},
        backends={device: backends.describe(device) for device in devices},
    )


def _decide(module: nn.Module, skipped_by: str | None, findings: dict[Any, Any]) -> Fusion | str | None:
    try:
        found = norms.match(module, findings)
    except LeaveAlone as reason:
        return f"{type(module).__name__}: {reason}"
    if found is None:
        return None
    if skipped_by is not None:
        return f"skipped by the pattern {skipped_by!r}"
    if fusion.has_foreign_forward(module) and not isinstance(fusion.state(module), Fusion):
        return "something else has replaced its forward, such as an offload hook"
    return found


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
