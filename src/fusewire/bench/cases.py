"""From what the user names to the cases to measure."""

import dataclasses
import re
from collections.abc import Sequence

import torch

from fusewire.bench.case import Case
from fusewire.bench.catalog import all_specs
from fusewire.bench.errors import UsageError
from fusewire.bench.loss_scaling import ListCase
from fusewire.bench.suites import SUITES
from fusewire.ops.spec import Shape

_MOST_ELEMENTS = 2**33
_DTYPES = {
    torch.float32: ("float32", "fp32", "f32", "float"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16", "f16", "half"),
}


def targets() -> list[str]:
    return [*SUITES, *all_specs()]


def parse_dtype(text: str) -> torch.dtype:
    for dtype, names in _DTYPES.items():
        if text.strip().lower().removeprefix("torch.") in names:
            return dtype
    raise UsageError(f"a dtype must be float32, bfloat16 or float16, got {text!r}")


def parse_shape(text: str) -> Shape:
    sizes = re.split(r"\s*[x×*,]\s*", text.strip().lower())
    if not 2 <= len(sizes) <= 8 or not all(re.fullmatch(r"[1-9][0-9]{0,11}", size) for size in sizes):
        raise UsageError(f"a shape must be 2 to 8 positive sizes, as in 8x1024x4096, got {text!r}")
    return tuple(map(int, sizes))


def select(
    names: Sequence[str], shapes: Sequence[str], dtype: str | None, name_filter: str | None, device: torch.device
) -> list[Case | ListCase]:
    if not names:
        raise UsageError(f"name a suite or an operator: {', '.join(targets())}")
    default_dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    cases: list[Case | ListCase] = []
    for name in names:
        if name in SUITES:
            if shapes:
                raise UsageError(f"--shape goes with an operator, and {name} is a suite")
            cases += SUITES[name]
        elif name in all_specs():
            chosen = [parse_shape(shape) for shape in shapes] or all_specs()[name].shapes
            if all_specs()[name].products and min(map(len, chosen)) < 3:
                raise UsageError(f"a shape for {name} ends with both widths, as in 4096x768x3072")
            cases += [Case(name, shape, default_dtype) for shape in chosen]
        else:
            raise UsageError(f"{name!r} is neither a suite nor an operator: choose from {', '.join(targets())}")
    if dtype is not None:
        cases = [
            dataclasses.replace(case, dtype=parse_dtype(dtype)) if isinstance(case, Case) else case for case in cases
        ]
    for case in cases:
        if isinstance(case, Case) and case.largest_tensor > _MOST_ELEMENTS:
            raise UsageError(f"{case.name} has a tensor of more than {_MOST_ELEMENTS:,} elements")
    kept = [case for case in dict.fromkeys(cases) if (name_filter or "").lower() in case.name.lower()]
    if not kept:
        raise UsageError(f"--filter {name_filter!r} matches none of the {len(cases)} cases; --list shows them")
    return kept
