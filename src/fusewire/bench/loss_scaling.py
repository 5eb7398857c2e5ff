"""Measuring the work on lists of tensors: the whole update, and zeroing after an overflow."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fusewire import amp
from fusewire.bench import accuracy, timing, updates
from fusewire.bench.results import OURS, Row
from fusewire.bench.spec import Shape

_REPEATS = 15
_CHECKED_TENSORS = 8
_GRADIENT_SIZE = 100.0
# float32: the gradient read twice, and the parameter and both moments read and written.
_UPDATE_BYTES_PER_PARAMETER = 32


@dataclass(frozen=True)
class ListCase:
    """`operator` is "update" or "update_loss_scaling". All tensors are float32."""

    operator: str
    label: str
    shapes: tuple[Shape, ...]

    @property
    def name(self) -> str:
        return f"{self.operator} {self.label}"

    summary = name

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def bytes_moved(self) -> int:
        return self.elements * (_UPDATE_BYTES_PER_PARAMETER if self.operator == "update" else 4)


def gpt2_shapes(width: int, layers: int) -> tuple[Shape, ...]:
    norm = ((width,), (width,))
    products = ((width, 3 * width), (width, width), (width, 4 * width), (4 * width, width))
    layer = (*norm, *norm, *products, *((shape[1],) for shape in products))
    return ((50257, width), (1024, width), *layer * layers, *norm)


def measure(case: ListCase, device: torch.device) -> dict[str, Row]:
    return _measure_update(case, device) if case.operator == "update" else _measure_zeroing(case, device)


def _random(case: ListCase, device: torch.device, seed: int, scale: float = 1.0) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(seed)
    return [torch.empty(shape, device=device).normal_(0, scale, generator=generator) for shape in case.shapes]


def _measure_update(case: ListCase, device: torch.device) -> dict[str, Row]:
    """The device's time, and the wall clock's from an idle device, where the host's counts in full.

    Only one contender fits in memory at a time.
    """
    entries: dict[str, Row] = {}
    changes = {}
    for name in ("torch fused", OURS, "torch foreach"):
        changes[name], times = _run_updates(name, case, device)
        error = accuracy.relative_error(changes[name], changes["torch fused"])
        entries[name] = {"status": "ok", "error": error, **times}
        if not error < 1e-3:
            entries[name] = {"status": "wrong", "detail": f"its weights move {error:.2%} otherwise than torch's"}
    x = torch.empty((2, case.elements), device=device).normal_()
    passes = _UPDATE_BYTES_PER_PARAMETER // 8
    # The update writes where it has read. A CPU would first have to fetch any other place.
    out = x[0] if device.type == "cpu" else x[1]
    floor = timing.time_stages({"floor": [lambda _: [torch.neg(x[0], out=out) for _ in range(passes)]]}, device)
    return {OURS: entries.pop(OURS), **entries, "floor": {"status": "ok", "forward": floor["floor"][0]}}


def _run_updates(name: str, case: ListCase, device: torch.device) -> tuple[Tensor, dict[str, timing.Timing]]:
    """How far some of the weights moved, and the timings."""
    params = [param.requires_grad_() for param in _random(case, device, 0, 0.02)]
    watched = params[:: -max(len(params) // _CHECKED_TENSORS, 1)]
    before = torch.cat([param.detach().flatten() for param in watched])
    _, scaler, update = updates.build(name, params, scales=True)
    scaler.scale(torch.ones((), device=device))
    samples = []
    for step in range(_REPEATS + 2):
        # Made while the last ones still live, so that the gradients move on every step.
        for param, grad in zip(params, _random(case, device, step + 1, _GRADIENT_SIZE), strict=True):
            param.grad = grad
        timing.synchronize(device)
        start = time.perf_counter()
        update()
        timing.synchronize(device)
        samples.append((time.perf_counter() - start) * 1e6)
    change = torch.cat([param.detach().flatten() for param in watched]) - before
    grads = [param.grad for param in params if param.grad is not None]
    # torch unscales in place. Unless they are refilled, the gradients soon become denormal, which is slow on a CPU.
    stages: timing.Stages = [lambda _: [grad.fill_(_GRADIENT_SIZE) for grad in grads], lambda _: update()]
    _, alone = timing.time_stages({name: stages}, device)[name]
    return change, {"forward": alone, "with_host": timing.summarise(samples[2:])}


def _measure_zeroing(case: ListCase, device: torch.device) -> dict[str, Row]:
    grads, flat = _random(case, device, 0), torch.empty(case.elements, device=device)
    found_inf, scale = torch.ones(1, device=device), torch.full((1,), 65536.0, device=device)
    good, bad = torch.zeros(1, dtype=torch.int32, device=device), torch.zeros(1, dtype=torch.int32, device=device)
    calls: dict[str, Callable[[object], object]] = {
        OURS: lambda _: amp.update_loss_scaling(grads, found_inf, scale, good, bad),
        "zero_ per tensor": lambda _: [grad.zero_() for grad in grads],
        "_foreach_zero_": lambda _: torch._foreach_zero_(grads),
        "floor": lambda _: flat.zero_(),
    }
    entries: dict[str, Row] = {name: {"status": "ok"} for name in calls}
    calls[OURS](None)
    if torch.stack([grad.any() for grad in grads]).any() or scale.item() != 32768:
        entries[OURS] = {"status": "wrong", "detail": "a gradient is not zero, or the scale did not halve"}
        del calls[OURS]
    for name, (found,) in timing.time_stages({name: [call] for name, call in calls.items()}, device).items():
        entries[name]["forward"] = found
    return entries
