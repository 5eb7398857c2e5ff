"""Case manifests: JSON that gives each case's inputs, outputs and metrics."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fusewire.bench.case import Case, check_size
from fusewire.bench.catalog import all_specs
from fusewire.bench.errors import UsageError, at
from fusewire.bench.files import reading, values
from fusewire.bench.files.values import shown
from fusewire.bench.spec import Input, Shape, Spec, as_tuple
from fusewire.runtime import backends

_ALIASES = {"x": "input", "w": "weight", "weight": "w", "gamma": "weight", "b": "bias", "beta": "bias"}
_INPUT_FIELDS = ("shape", "dtype", "dist", "seed", "scale", "mean")
_METRICS = {"gflops": "FLOP", "tflops": "FLOP", "flops": "FLOP", "gbps": "B", "bytes": "B", "bandwidth": "B"}
_START = re.compile(r'\{\s*"')
_CASES = re.compile(r'"cases"\s*:', re.IGNORECASE)


def read(path: Path, operator: str | None) -> list[Case]:
    entries = _find_cases(reading.read_text(path), str(path))
    cases: dict[str, Case] = {}
    for position, entry in enumerate(entries, 1):
        with at(f"{path}, case {position}"):
            fields = _object("a case", entry)
            name = fields.get("name")
            if not isinstance(name, str) or not name.strip():
                raise UsageError(f"its name must be text, got {shown(name)}")
        with at(f"{path}, case {name[:100]!r}"):
            if name.strip() in cases:
                raise UsageError("an earlier case has the same name")
            cases[name.strip()] = _case(name.strip(), fields, operator)
    return list(cases.values())


def _find_cases(text: str, where: str) -> list[Any]:
    """The one object with "cases", whatever text stands around it."""
    if not _CASES.search(text):
        raise UsageError(f'{where} has no "cases". For a table of shapes, name an operator and pass --shapes')
    found, position = [], 0
    while _CASES.search(text, position) and (start := _START.search(text, position)):
        value, position = reading.parse_json(text, start.start(), where)
        found += [entries for name, entries in value.items() if reading.key(name) == "cases"]
    if len(found) != 1:
        raise UsageError(f'{where} must hold one object with "cases" at its top, and has {len(found)}')
    if not isinstance(found[0], list) or not found[0]:
        raise UsageError(f'{where}: "cases" must be a list of one case or more')
    return found[0]


def _object(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{name} must be an object, got {shown(value)}")
    return {reading.key(field): item for field, item in value.items() if item is not None}


def _squashed(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _operator_in(name: str) -> str:
    matches = [operator for operator in all_specs() if _squashed(name).startswith(_squashed(operator))]
    if not matches:
        raise UsageError("its name does not start with an operator's: pass --op")
    return max(matches, key=len)


def _case(name: str, fields: Mapping[str, Any], operator: str | None) -> Case:
    spec = all_specs()[operator or _operator_in(name)]
    variables = _object("vars", fields.get("vars", {}))
    given = _inputs(spec, _object("inputs", fields.get("inputs")), variables)
    first = next(iter(given.values()))
    weights = [found.shape[found.transposed] for found in given.values() if found.parameter and len(found.shape) == 2]
    weights += [given["w_down"].shape[-1]] if spec.name.startswith("moe_mlp") else []
    bench = _object("bench", fields.get("bench", {}))
    backward, preset = bench.get("backward", spec.name != "gemm_fast_gelu"), fields.get("preset", "")
    if not isinstance(backward, bool) or not isinstance(preset, str):
        raise UsageError(f"backward must be true or false, and preset text, got {shown(backward)} and {shown(preset)}")
    case = Case(
        spec.name,
        (*first.shape, *weights[:1]),
        first.dtype or torch.float32,
        backward=backward,
        given=tuple(given.items()),
        label=name,
        preset=preset.strip().lower(),
        metric=_metric(bench.get("metrics", []), variables),
    )
    check_size(case)
    _check_outputs(case, _object("outputs", fields.get("outputs", {})), variables)
    return case


def _shape(sizes: object, variables: Mapping[str, Any]) -> Shape:
    if not isinstance(sizes, list) or not 1 <= len(sizes) <= values.MOST_DIMENSIONS:
        raise UsageError(f"shape must be a list of 1 to {values.MOST_DIMENSIONS} sizes, got {shown(sizes)}")
    return tuple(values.size(values.number(size, variables)) for size in sizes)


def _dtype(name: object, variables: Mapping[str, Any]) -> torch.dtype:
    return values.dtype(variables.get(name.lower().strip("${} "), name) if isinstance(name, str) else name)


def _inputs(spec: Spec, entries: Mapping[str, Any], variables: Mapping[str, Any]) -> dict[str, Input]:
    known, given = spec.inputs((1, 1)), {}
    for written, entry in entries.items():
        name = written if written in known else _ALIASES.get(written)
        if name not in known or name in given:
            raise UsageError(f"the inputs of {spec.name} are {', '.join(known)}, once each, got {shown(written)}")
        with at(f"input {written}"):
            given[name] = _input(known[name], _object("it", entry), variables)
    if missing := [name for name in known if name not in given and not known[name].optional]:
        raise UsageError(f"{spec.name} needs the input {missing[0]}")
    return {name: given[name] for name in known if name in given}


def _input(usual: Input, fields: Mapping[str, Any], variables: Mapping[str, Any]) -> Input:
    if unknown := [field for field in fields if field not in _INPUT_FIELDS]:
        raise UsageError(f"its fields are {', '.join(_INPUT_FIELDS)}, got {shown(unknown[0])}")
    dist = str(fields.get("dist", "normal")).strip().lower()
    if dist not in ("normal", "uniform"):
        raise UsageError(f"dist must be normal or uniform, got {shown(fields['dist'])}")
    scale, mean, seed = (
        values.number(fields.get(*default), variables) for default in (("scale", 1), ("mean", 0), ("seed", 0))
    )
    dtype = _dtype(fields.get("dtype", variables.get("dtype", "float32")), variables)
    if scale < 0 or abs(mean) + 2 * scale > torch.finfo(dtype).max:
        raise UsageError(
            f"scale must be at least 0 and, like mean, within the dtype's range, got {scale:g} and {mean:g}"
        )
    if not 0 <= seed < 2**53 or seed % 1:
        raise UsageError(f"seed must be a whole number from 0 to 2**53, got {shown(fields['seed'])}")
    return dataclasses.replace(
        usual,
        shape=_shape(fields.get("shape"), variables),
        dtype=dtype,
        uniform=dist == "uniform",
        mean=mean,
        scale=scale,
        seed=int(seed) if "seed" in fields else None,
    )


def _metric(entries: object, variables: Mapping[str, Any]) -> tuple[str, float] | None:
    """The first metric, as the unit and the amount of the forward pass's work. All are checked."""
    if not isinstance(entries, list):
        raise UsageError(f"metrics must be a list, got {shown(entries)}")
    found = []
    for entry in entries:
        fields = _object("a metric", entry)
        kind = str(fields.get("type")).strip().lower()
        if kind not in _METRICS:
            raise UsageError(f"a metric's type must be one of {', '.join(_METRICS)}, got {shown(fields.get('type'))}")
        with at(f"metric {kind}"):
            found.append((_METRICS[kind], values.number(fields.get("value"), variables)))
            if found[-1][1] <= 0:
                raise UsageError(f"its value must be above 0, got {shown(fields['value'])}")
    return found[0] if found else None


def _check_outputs(case: Case, entries: Mapping[str, Any], variables: Mapping[str, Any]) -> None:
    """The operator's own checks judge the inputs, on tensors without memory."""
    inputs = {name: torch.empty(given.shape, dtype=given.dtype, device="meta") for name, given in case.inputs.items()}
    try:
        with backends.backend("reference"):
            outputs = as_tuple(case.spec.fused(**inputs))
        case.spec.eager(**inputs)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise UsageError(str(error).partition("\n")[0]) from None
    if len(entries) > len(outputs):
        raise UsageError(f"it declares {len(entries)} outputs, and {case.operator} has {len(outputs)}")
    for (name, entry), output in zip(entries.items(), outputs, strict=False):
        with at(f"output {name}"):
            fields = _object("it", entry)
            if "shape" in fields and (declared := _shape(fields["shape"], variables)) != output.shape:
                raise UsageError(f"it is declared as {list(declared)}, but the inputs give {list(output.shape)}")
            if "dtype" in fields and _dtype(fields["dtype"], variables) != output.dtype:
                raise UsageError(f"it is declared as {fields['dtype']}, but the inputs give {output.dtype}")
