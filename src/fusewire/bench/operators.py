"""Measuring one case of an operator: check every contender's results, then time them."""

import concurrent.futures
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewire.bench import accuracy, machine, peers, processes, timing
from fusewire.bench.errors import first_line
from fusewire.bench.results import Row
from fusewire.ops.spec import Shape, all_specs, as_tuple
from fusewire.runtime import backends

OURS = "fusewire"
# Below this size a GPU waits for the host, so the host's time is measured too.
_HOST_BOUND_ELEMENTS = 2**17


@dataclass(frozen=True)
class Case:
    operator: str
    shape: Shape
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"{self.operator} {'x'.join(map(str, self.shape))} {dtype_name(self.dtype)}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def measure(case: Case, device: torch.device, against: Sequence[str]) -> Row:
    """One result row. Our wrong result is not timed; a peer's is timed, and marked."""
    row: Row = {
        "kind": "operator",
        "case": case.name,
        "operator": case.operator,
        "shape": list(case.shape),
        "dtype": dtype_name(case.dtype),
        "backend": backends.describe(device.type),
        "machine": machine.describe(device),
    }
    try:
        return row | {"contenders": _measure(case, device, against)}
    except (torch.OutOfMemoryError, MemoryError) as error:
        return row | {"contenders": {OURS: {"status": "out of memory", "detail": first_line(error)}}}


def _contenders(case: Case, device: torch.device, against: Sequence[str]) -> dict[str, Callable[..., Any]]:
    spec = all_specs()[case.operator]
    found = {OURS: spec.fused} | {peer: peers.implementation(peer, spec, device) for peer in against}
    return {name: function for name, function in found.items() if function is not None}


def _build(case: Case, device: torch.device) -> tuple[dict[str, Tensor], list[Tensor]]:
    spec = all_specs()[case.operator]
    inputs = spec.build(case.shape, case.dtype, device)
    generator = torch.Generator(device).manual_seed(1)
    with torch.no_grad():
        outputs = as_tuple(spec.fused(**inputs))
    return inputs, [torch.empty_like(output).normal_(generator=generator) for output in outputs]


def _measure(case: Case, device: torch.device, against: Sequence[str]) -> dict[str, Row]:
    spec = all_specs()[case.operator]
    inputs, grads = _build(case, device)
    parameters = {name for name, given in spec.inputs(case.shape).items() if given.parameter}
    judge = accuracy.judge_for(spec.eager, inputs, grads, parameters)

    entries: dict[str, Row] = {}
    stages: dict[str, timing.Stages] = {}
    for name, function in _contenders(case, device, against).items():
        own_grads = [grad.clone() for grad in grads]  # Some peers overwrite them.
        try:
            error, faults = judge.assess(accuracy.evaluate(function, inputs, own_grads))
        except Exception as failure:
            if name == OURS:
                raise
            entries[name] = {"status": "failed", "detail": first_line(failure)}
            continue
        entries[name] = {"status": "wrong" if faults else "ok", "error": error if math.isfinite(error) else None}
        if faults:
            entries[name]["detail"] = "; ".join(faults)
        if name != OURS or not faults:
            stages[name] = _stages(function, inputs, own_grads)
    del judge

    moved = [tensor for name, tensor in inputs.items() if name not in parameters]
    entries["floor"] = {"status": "ok"}
    for name, (forward, backward) in timing.time_stages(stages | {"floor": _floor(moved, grads)}, device).items():
        entries[name] |= {"forward": forward, "backward": backward}
    if device.type == "cuda" and moved[0].numel() <= _HOST_BOUND_ELEMENTS:
        for key, count in (("host_forward", 1), ("host_both", 2)):
            calls = {name: functools.partial(_run, run[:count]) for name, run in stages.items()}
            for name, found in timing.time_host(calls, device).items():
                entries[name][key] = found
    return entries


def _run(stages: timing.Stages) -> None:
    value = None
    for stage in stages:
        value = stage(value)


def _stages(function: Callable[..., Any], inputs: Mapping[str, Tensor], grads: Sequence[Tensor]) -> timing.Stages:
    leaves = list(inputs.values())
    return (lambda _: function(**inputs)), (lambda outputs: torch.autograd.grad(outputs, leaves, grads))


def _floor(moved: Sequence[Tensor], grads: Sequence[Tensor]) -> timing.Stages:
    """Plain elementwise kernels that move as many bytes as the operator must: `neg(x)`, then `x + g`."""
    inputs, outputs = sum(tensor.numel() for tensor in moved), sum(grad.numel() for grad in grads)
    # A residual norm reads back only the sum, and writes one gradient for both addends.
    backward = 2 * inputs + outputs if len(grads) == 1 else inputs + outputs
    counts = (inputs + outputs) // 2, backward // 3
    x, g, out = torch.empty((3, -(-max(counts) // 64) * 64), dtype=moved[0].dtype, device=moved[0].device).normal_()
    return (
        functools.partial(lambda x, out, _: torch.neg(x, out=out), x[: counts[0]], out[: counts[0]]),
        functools.partial(lambda x, g, out, _: torch.add(x, g, out=out), *(t[: counts[1]] for t in (x, g, out))),
    )


def compile_ahead(cases: Sequence[Case], device: torch.device, against: Sequence[str], jobs: int) -> Iterator[None]:
    """Fill the compilers' disk caches from `jobs` processes, yielding once per case. Nothing is timed meanwhile."""
    context = processes.context([__name__, "torch._inductor.compile_fx"])
    with concurrent.futures.ProcessPoolExecutor(jobs, context) as pool:
        futures = [pool.submit(_warm, case, device, against) for case in cases]
        for _ in concurrent.futures.as_completed(futures):
            yield


def _warm(case: Case, device: torch.device, against: Sequence[str]) -> None:
    import torch._inductor.config

    torch._inductor.config.compile_threads = 1
    inputs, grads = _build(case, device)
    for function in _contenders(case, device, [peer for peer in against if peer != "eager"]).values():
        with contextlib.suppress(Exception):  # `measure` meets the same failure, and reports it.
            accuracy.evaluate(function, inputs, grads)
    del inputs, grads
    if device.type == "cuda":
        torch.cuda.empty_cache()
