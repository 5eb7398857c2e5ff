"""One contender's training run."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewire.bench import kernel_kinds, models, training_peers, updates
from fusewire.bench.data import Batches
from fusewire.bench.models import Recipe
from fusewire.bench.results import OURS, is_ours
from fusewire.bench.timing import synchronize
from fusewire.patching import explain, patch

COMPILED = f"{OURS} compiled"
_WARMUP_SHARE = 0.4
# Left out of the timing. `torch.compile` compiles again on the second length that it meets.
_UNSTEADY_STEPS = 2


def train(
    contender: str,
    recipe: Recipe,
    batches: Batches,
    device: torch.device,
    precision: str | None,
    on_step: Callable[[float], None],
    profile: bool = False,
) -> dict[str, Any]:
    """Train with AdamW and clipping, and return the measurements."""
    ours, model = is_ours(contender), models.build(recipe, device)
    if recipe.vary_lengths:  # cuDNN's attention would build a plan for each length, for every contender.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if not ours:
        training_peers.before_adapters(contender, model, recipe)
    model = models.with_adapters(model, recipe)
    synchronize(device)
    start = time.perf_counter()
    if ours:
        patch(model, precision=precision)
        if contender == COMPILED:
            training_peers.compile_blocks(model, recipe)
    else:
        training_peers.after_adapters(contender, model, recipe)
    setup_seconds = time.perf_counter() - start

    optimizer, scaler, update = updates.build(
        OURS if ours else "torch fused",
        [parameter for parameter in model.parameters() if parameter.requires_grad],
        scales=recipe.autocast is torch.float16,
        lr=recipe.learning_rate,
        betas=(0.9, 0.95),
    )

    def loss_of(batch: dict[str, Tensor]) -> Tensor:
        with torch.autocast(device.type, recipe.autocast, enabled=recipe.autocast is not None):
            return model(**batch).loss

    def run(batch: dict[str, Tensor]) -> Tensor:
        loss = loss_of(batch)
        scaler.scale(loss).backward()
        update()
        optimizer.zero_grad()
        synchronize(device)
        return loss.detach()

    losses, seconds, tokens = [], [], []
    for step in range(recipe.steps):
        for group in optimizer.param_groups:
            group["lr"] = recipe.learning_rate * _schedule(step, recipe.steps)
        batch = batches(step, device)
        tokens.append(batch["input_ids"].numel() if "input_ids" in batch else recipe.batch_size * recipe.length)
        synchronize(device)
        start = time.perf_counter()
        loss = run(batch)
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
        on_step(losses[-1])

    peak_bytes = _peak_bytes(device)
    report = explain(model)
    model.eval()
    with torch.no_grad(), _uncompiled(contender):
        held_out = statistics.fmean(loss_of(batches(-1 - i, device)).item() for i in range(1 + recipe.steps // 50))
    steady = slice(min(_UNSTEADY_STEPS, recipe.steps - 1), None)
    step_seconds = (statistics.fmean if recipe.vary_lengths else statistics.median)(seconds[steady])
    found: dict[str, Any] = {
        "step_ms": 1e3 * step_seconds,
        "tokens_per_second": statistics.fmean(tokens[steady]) / step_seconds,
        "peak_bytes": peak_bytes,
        "first_step_seconds": setup_seconds + seconds[0],
        "losses": losses,
        "held_out_loss": held_out,
        "fused_modules": len(report.fused),
        "layers_in_8_bits": sum(label == f"linear ({precision})" for label in report.fused.values()),
    }
    if profile:
        model.train()
        found["kernel_ms"] = kernel_kinds.by_kind(lambda: run(batch))
    return found


def _uncompiled(contender: str) -> Any:
    """Evaluation would make a compiled model compile again, for nothing that is measured."""
    is_compiled = "compile" in contender or "torchao" in contender
    return torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext()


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
