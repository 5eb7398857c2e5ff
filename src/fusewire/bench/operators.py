"""Measuring one case of an operator: check every contender's results, then time them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.bench import accuracy, floors, loss_scaling, machine, peers, timing
from fusewire.bench.case import Case, dtype_name
from fusewire.bench.catalog import all_specs
from fusewire.bench.errors import first_line
from fusewire.bench.loss_scaling import ListCase
from fusewire.bench.results import OURS, Row, is_ours
from fusewire.bench.spec import Spec, as_tuple, build
from fusewire.runtime import backends

# Below this size a GPU waits for the host, so the host's time is measured too.
_HOST_BOUND_ELEMENTS = 2**17
# The memory that a case takes, with its float64 truth and eager's intermediates.
_BYTES_PER_ELEMENT, _BYTES_PER_PARAMETER = 96, 24

# The contenders that this process has compiled ahead.
_warmed: dict[Case, dict[str, Callable[..., Any]]] = {}


def measure(case: Case | ListCase, device: torch.device, against: Sequence[str]) -> Row:
    """One result row. Our wrong result is not timed; a peer's is timed, and marked."""
    row: Row = {
        "kind": "operator",
        "case": case.name,
        "operator": case.operator,
        "shape": list(case.shape) if isinstance(case, Case) else [case.elements],
        "dtype": dtype_name(case.dtype) if isinstance(case, Case) else "float32",
        "backend": backends.describe(device.type),
        "machine": machine.describe(device),
    }
    unit, amount = floors.work(case) if isinstance(case, Case) else ("B", case.bytes_moved)
    row["forward_work"] = {"unit": unit, "amount": amount}
    try:
        _check_memory(case, device)
        found = _measure(case, device, against) if isinstance(case, Case) else loss_scaling.measure(case, device)
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, (torch.OutOfMemoryError, MemoryError)) and "can't allocate" not in str(error):
            raise
        found = {OURS: {"status": "out of memory", "detail": first_line(error)[:200]}}
    return row | {"contenders": found}


def _check_memory(case: Case | ListCase, device: torch.device) -> None:
    """A GPU's allocator says when it is full. On the CPU the process would be ended, so the need is estimated."""
    available = machine.available_memory() if device.type == "cpu" else None
    needed = (
        case.largest_tensor * _BYTES_PER_ELEMENT if isinstance(case, Case) else case.elements * _BYTES_PER_PARAMETER
    )
    if available is not None and needed > available:
        raise MemoryError(f"it needs about {needed / 2**30:.0f} GiB, and {available / 2**30:.0f} GiB are available")


def _our_specs(case: Case) -> dict[str, Spec]:
    return {OURS: case.spec} | {f"{OURS} {name}": all_specs()[f"{case.operator}.{name}"] for name in case.precisions}


def _contenders(case: Case, device: torch.device, against: Sequence[str]) -> dict[str, Callable[..., Any]]:
    theirs = {peer: peers.implementation(peer, case, device) for peer in against}
    ours = {name: spec.fused for name, spec in _our_specs(case).items()}
    return ours | {name: function for name, function in theirs.items() if function is not None}


def _build(case: Case, device: torch.device) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The inputs, and an incoming gradient for each output."""
    inputs = build(case.inputs, case.dtype, device)
    for name, given in case.inputs.items():
        inputs[name].requires_grad_(case.backward and not given.fixed)
    generator = torch.Generator(device).manual_seed(1)
    with torch.no_grad():
        outputs = as_tuple(case.spec.eager(**inputs))
    return inputs, [output.new_empty(output.shape).normal_(generator=generator) for output in outputs]


def _check(
    case: Case, functions: Mapping[str, Callable[..., Any]], inputs: Mapping[str, Tensor], grads: Sequence[Tensor]
) -> dict[str, Row]:
    exact = accuracy.truth(case.spec.eager, inputs, grads, case.spec.parameters)
    plain = accuracy.plain_judge(case.spec, inputs, grads, exact)
    entries: dict[str, Row] = {}
    for name, function in functions.items():
        spec = _our_specs(case).get(name)
        judge = accuracy.judge_for(spec, inputs, grads, exact) if spec and spec.emulation else plain
        try:
            # Some peers overwrite the incoming gradients.
            incoming = None if name in peers.FORWARD_PEERS else [grad.clone() for grad in grads]
            error, faults = judge.assess(accuracy.evaluate(function, inputs, incoming), forward_only=incoming is None)
        except Exception as failure:
            # Of ours, only a precision that the hardware lacks may fail.
            if spec is not None and not (spec.emulation and isinstance(failure, ValueError)):
                raise
            entries[name] = {"status": "failed", "detail": first_line(failure)}
            continue
        entries[name] = {"status": "ok", "error": error if math.isfinite(error) else None}
        if faults and name not in peers.QUANTIZED_PEERS:
            entries[name] |= {"status": "wrong", "detail": "; ".join(faults)}
    return entries


def _measure(case: Case, device: torch.device, against: Sequence[str]) -> dict[str, Row]:
    inputs, grads = _build(case, device)
    functions = _warmed.pop(case, None) or _contenders(case, device, against)
    entries = _check(case, functions, inputs, grads)
    stages = {
        name: _stages(functions[name], inputs, [grad.clone() for grad in grads] if name == "liger" else grads)[
            : 1 if name in peers.FORWARD_PEERS else None
        ]
        for name, entry in entries.items()
        if entry["status"] == "ok" or (entry["status"] == "wrong" and not is_ours(name))
    }
    entries["floor"] = {"status": "ok"}
    for name, times in timing.time_stages(stages | {"floor": floors.floor(case, len(grads), device)}, device).items():
        entries[name] |= dict(zip(("forward", "backward"), times, strict=False))
    if device.type != "cuda":
        return entries

    for name, run in stages.items():
        entries[name]["peak_bytes"] = _peak_bytes(run, device)
    if case.backward and next(iter(inputs.values())).numel() <= _HOST_BOUND_ELEMENTS:
        for key, count in (("host_forward", 1), ("host_both", 2)):
            calls = {name: functools.partial(timing.run, run[:count]) for name, run in stages.items()}
            for name, found in timing.time_host(calls, device).items():
                entries[name][key] = found
    if case.precisions:
        varying = {n: _varying(case, functions[n], inputs, grads) for n in stages if is_ours(n) or n == "eager"}
        for name, found in timing.time_wall(varying, device).items():
            entries[name]["varying_rows"] = found
    return entries


def _stages(function: Callable[..., Any], inputs: Mapping[str, Tensor], grads: Sequence[Tensor]) -> timing.Stages:
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    stages = (lambda _: function(**inputs)), (lambda outputs: torch.autograd.grad(outputs, leaves, grads))
    return stages if leaves else stages[:1]


def _varying(
    case: Case, function: Callable[..., Any], inputs: Mapping[str, Tensor], grads: Sequence[Tensor]
) -> Callable[[], None]:
    """Both passes, with a row count that no earlier call had: a few rows fewer each time."""
    fewer, parameters = itertools.count(1, 3), case.spec.parameters

    def call() -> None:
        rows = max(len(grads[0]) - next(fewer), 1)
        cut = {name: t if name in parameters else t.detach()[:rows].requires_grad_() for name, t in inputs.items()}
        timing.run(_stages(function, cut, [grad[:rows] for grad in grads]))

    return call


def _peak_bytes(stages: timing.Stages, device: torch.device) -> int:
    """Beyond the inputs."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    timing.run(stages)
    return torch.cuda.max_memory_allocated(device) - before


def warm(case: Case | ListCase, device: torch.device, against: Sequence[str]) -> None:
    """Compile a case's contenders, and keep them for its `measure`."""
    if isinstance(case, ListCase):
        return
    import torch._inductor.config

    torch._inductor.config.compile_threads = 1
    _warmed[case] = _contenders(case, device, against)
    for name, function in _warmed[case].items():
        if is_ours(name) or name in (*peers.COMPILED_PEERS, "liger", "fla"):
            with contextlib.suppress(Exception):  # `measure` meets the same failure, and reports it.
                accuracy.evaluate(function, *_build(case, device))
            if device.type == "cuda":
                torch.cuda.empty_cache()
