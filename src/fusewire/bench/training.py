"""One contender's training run."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.bench import course, models, trainers, training_peers, unsloth_peer, updates
from fusewire.bench.data import Batches
from fusewire.bench.examples import PaddedBatches
from fusewire.bench.recipe import Recipe
from fusewire.bench.results import OFFLOADING, OURS, RECOMPUTING, is_ours
from fusewire.bench.stopwatch import Stopwatch
from fusewire.bench.timing import synchronize
from fusewire.patching import explain, patch

COMPILED = f"{OURS} compiled"

# The batches of one update, each with its share of the update's loss.
Shares = list[tuple[dict[str, Tensor], float]]


def train(
    contender: str,
    recipe: Recipe,
    batches: Batches,
    device: torch.device,
    precision: str | None,
    on_step: Callable[[float], None],
    profile: bool = False,
    verbose: bool = False,
) -> dict[str, Any]:
    """Train with AdamW and clipping, and return the measurements."""
    if recipe.vary_lengths:  # cuDNN's attention would build a plan for each length, for every contender.
        torch.backends.cuda.enable_cudnn_sdp(False)
    model, setup_seconds = _set_up(contender, recipe, device, precision)
    trained: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # A fine-tuning job is one script for every contender, so there ours is `patch` alone.
    optimizer, scaler, update = updates.build(
        OURS if is_ours(contender) and not recipe.padded else "torch fused",
        trained,
        scales=recipe.autocast is torch.float16,
        lr=recipe.learning_rate,
        betas=(0.9, 0.95),
    )

    def loss_of(batch: dict[str, Tensor]) -> Tensor:
        with torch.autocast(device.type, recipe.autocast, enabled=recipe.autocast is not None):
            return model(**batch).loss

    def run(shares: Shares) -> list[Tensor]:
        parts = []
        for batch, share in shares:
            loss = loss_of(batch) if share == 1 else loss_of(batch) * share
            scaler.scale(loss).backward()
            parts.append(loss.detach())
        update()
        optimizer.zero_grad()
        return parts

    timed = course.updates(recipe)
    # The profiler comes last, since it can slow every later launch, but before evaluation, which may drop what
    # training has prepared.
    planned = timed + (course.profiled_updates(recipe) if profile else [])
    stopwatch = Stopwatch(device, len(timed))
    losses: list[float] = []

    def record(loss: float) -> None:
        if len(losses) < len(timed):
            losses.append(loss)
            on_step(loss)

    if recipe.trainer or contender == unsloth_peer.NAME:
        assert isinstance(batches, PaddedBatches)
        trainers.train(model, recipe, batches, planned, optimizer, stopwatch, record)
    else:
        for step, indices in enumerate(planned):
            for group in optimizer.param_groups:
                group["lr"] = recipe.learning_rate * course.rate_factor(step, len(timed))
            shares = _shares(batches, indices, device)
            stopwatch.begin_update()
            parts = run(shares)
            stopwatch.end_update()
            record(sum(part.item() for part in parts))

    report = explain(model)
    if verbose and is_ours(contender):
        print(report, file=sys.stderr)
    model.eval()
    with torch.no_grad(), _uncompiled(contender):
        held_out = statistics.fmean(loss_of(batches(-1 - i, device)).item() for i in range(recipe.held_out_batches))
    return {
        **course.speed(recipe, batches, stopwatch.seconds),
        **stopwatch.memory[-1],
        **({"update_peak_bytes": [peaks["peak_bytes"] for peaks in stopwatch.memory]} if recipe.padded else {}),
        "first_step_seconds": setup_seconds + stopwatch.seconds[0],
        "losses": losses,
        "held_out_loss": held_out,
        "trained_parameters": sum(parameter.numel() for parameter in trained),
        "fused_modules": len(report.fused),
        **({"verdict": report.verdict} if report.verdict else {}),
        "layers_in_8_bits": sum(
            label == f"linear ({precision})" and name not in report.stepped_aside
            for name, label in report.fused.items()
        ),
        **stopwatch.kernel_times(),
    }


def _set_up(contender: str, recipe: Recipe, device: torch.device, precision: str | None) -> tuple[nn.Module, float]:
    """The contender's model, and the seconds that patching it took."""
    if contender == unsloth_peer.NAME:
        return unsloth_peer.load(recipe), 0.0
    model = models.build(recipe, device)
    if not is_ours(contender):
        training_peers.before_adapters(contender, model, recipe)
    model = models.with_adapters(model, recipe)
    synchronize(device)
    start = time.perf_counter()
    if is_ours(contender):
        options: dict[str, Any] = {"recompute": "auto"} if contender.startswith(RECOMPUTING) else {}
        options |= {"offload": True} if contender == OFFLOADING else {}
        patch(model, precision=precision, quantize_small=recipe.quantize_small, **options)
        if contender == COMPILED:
            training_peers.compile_blocks(model, recipe)
    else:
        training_peers.after_adapters(contender, model, recipe)
    return model, time.perf_counter() - start


def _shares(batches: Batches, indices: range, device: torch.device) -> Shares:
    """Every labelled token of an update weighs the same, as in transformers' `Trainer`."""
    weights = [1] * len(indices)
    if isinstance(batches, PaddedBatches):
        weights = [sum(row.targets for row in batches.rows(index)) for index in indices]
    return [(batches(index, device), weight / sum(weights)) for index, weight in zip(indices, weights, strict=True)]


def _uncompiled(contender: str) -> Any:
    """Evaluation would make a compiled model compile again, for nothing that is measured."""
    is_compiled = "compile" in contender or "torchao" in contender or contender == unsloth_peer.NAME
    return torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext()
