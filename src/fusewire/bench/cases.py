"""From what the user names to the cases to measure."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch

from fusewire.bench.case import Case, check_size
from fusewire.bench.catalog import all_specs
from fusewire.bench.errors import UsageError
from fusewire.bench.files import manifest, shape_tables, values
from fusewire.bench.loss_scaling import ListCase
from fusewire.bench.suites import SMOKE, SUITES

AnyCase = Case | ListCase


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of `fusewire bench` that choose cases."""

    targets: Sequence[str]
    shapes: Sequence[str] = ()
    shapes_file: Path | None = None
    operator: str | None = None
    preset: str | None = None
    dtype: str | None = None
    filter: str | None = None


def targets() -> list[str]:
    return [*SUITES, *all_specs()]


def select(request: Request, device: torch.device) -> list[AnyCase]:
    names = list(request.targets) or (list(SUITES) if request.preset else [])
    if not names:
        raise UsageError(f"name a suite or an operator, or a manifest file: {', '.join(targets())}")
    if request.operator is not None and request.operator not in all_specs():
        raise UsageError(f"--op takes {', '.join(all_specs())}, got {request.operator!r}")
    cases = [case for name in names for case in _cases_of(name, request, device)]
    if request.dtype is not None:
        cases = [_in_dtype(case, values.dtype(request.dtype)) for case in cases]
    kept = [case for case in dict.fromkeys(cases) if (request.filter or "").lower() in case.name.lower()]
    if not kept:
        raise UsageError(f"--filter {request.filter!r} matches none of the {len(cases)} cases; --list shows them")
    return kept


def _cases_of(name: str, request: Request, device: torch.device) -> Sequence[AnyCase]:
    preset = None if request.preset is None else request.preset.lower()
    if name not in targets() and not Path(name).exists():
        raise UsageError(f"{name!r} is neither a suite nor an operator nor a file: choose from {', '.join(targets())}")
    if name not in all_specs() and (request.shapes or request.shapes_file):
        raise UsageError(
            f"--shape and --shapes go with an operator, and {name} is a {'suite' if name in SUITES else 'file'}"
        )
    if name in targets() and request.operator is not None:
        raise UsageError(f"--op goes with a manifest file, and {name} is none")
    if name in all_specs():
        if preset is not None:
            raise UsageError(f"--preset goes with a suite or a manifest, and {name} is an operator")
        return _operator_cases(name, request, torch.bfloat16 if device.type == "cuda" else torch.float32)
    if name in SUITES:
        if preset not in (None, "smoke"):
            raise UsageError(f"the built-in suites have the preset smoke, got {request.preset!r}")
        return SMOKE[name] if preset else SUITES[name]
    cases = manifest.read(Path(name), request.operator)
    presets = sorted({case.preset for case in cases if case.preset})
    if preset is not None and preset not in presets:
        raise UsageError(f"{name} has no preset {request.preset!r}: it has {', '.join(presets) or 'none'}")
    return [case for case in cases if preset in (None, case.preset)]


def _operator_cases(name: str, request: Request, dtype: torch.dtype) -> list[Case]:
    spec = all_specs()[name]
    cases = [Case(name, values.shape(shape), dtype) for shape in request.shapes]
    for case in cases:
        check_size(case)
    if request.shapes_file is not None:
        cases += shape_tables.read(request.shapes_file, spec, dtype)
    return cases or [Case(name, shape, dtype) for shape in spec.shapes]


def _in_dtype(case: AnyCase, dtype: torch.dtype) -> AnyCase:
    if isinstance(case, ListCase):
        return case
    given = case.given and tuple((name, dataclasses.replace(input, dtype=dtype)) for name, input in case.given)
    return dataclasses.replace(case, dtype=dtype, given=given)
