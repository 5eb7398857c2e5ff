"""One contender's training run."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewire.bench import models, updates
from fusewire.bench.data import Batches
from fusewire.bench.models import Recipe
from fusewire.bench.results import OURS
from fusewire.bench.timing import synchronize
from fusewire.patching import explain, patch

_WARMUP_SHARE = 0.4


def train(
    contender: str,
    recipe: Recipe,
    batches: Batches,
    device: torch.device,
    precision: str | None,
    on_step: Callable[[float], None],
) -> dict[str, Any]:
    """Train with AdamW and clipping, and return the measurements."""
    model = models.build(recipe, device)
    synchronize(device)
    start = time.perf_counter()
    if contender == OURS:
        patch(model, precision=precision)
    setup_seconds = time.perf_counter() - start

    optimizer, scaler, update = updates.build(
        OURS if contender == OURS else "torch fused",
        list(model.parameters()),
        scales=recipe.autocast is torch.float16,
        lr=recipe.learning_rate,
        betas=(0.9, 0.95),
    )

    def loss_of(batch: dict[str, Tensor]) -> Tensor:
        with torch.autocast(device.type, recipe.autocast, enabled=recipe.autocast is not None):
            return model(**batch).loss

    losses, seconds = [], []
    for step in range(recipe.steps):
        for group in optimizer.param_groups:
            group["lr"] = recipe.learning_rate * _schedule(step, recipe.steps)
        batch = batches(step, device)
        synchronize(device)
        start = time.perf_counter()
        loss = loss_of(batch)
        scaler.scale(loss).backward()
        update()
        optimizer.zero_grad()
        synchronize(device)
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
        on_step(losses[-1])

    peak_bytes = _peak_bytes(device)
    report = explain(model)
    model.eval()
    with torch.no_grad():
        held_out = statistics.fmean(loss_of(batches(-1 - i, device)).item() for i in range(1 + recipe.steps // 50))
    steady = seconds[min(2, len(seconds) - 1) :]
    step_seconds = statistics.median(steady)
    return {
        "step_ms": 1e3 * step_seconds,
        "tokens_per_second": recipe.batch_size * recipe.length / step_seconds,
        "peak_bytes": peak_bytes,
        "first_step_seconds": setup_seconds + seconds[0],
        "losses": losses,
        "held_out_loss": held_out,
        "fused_modules": len(report.fused),
        "layers_in_8_bits": sum(label == f"linear ({precision})" for label in report.fused.values()),
    }


def _schedule(step: int, steps: int) -> float:
    """Up and down again. Loss spikes and a noisy last step would part even two runs that differ by rounding."""
    progress = (step + 0.5) / steps
    return min(progress / _WARMUP_SHARE, (1 - progress) / (1 - _WARMUP_SHARE))


def _peak_bytes(device: torch.device) -> int | None:
    """The allocator's peak on an accelerator, and the process's peak resident memory on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type != "cpu" or sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
