"""One contender's training run."""

import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.bench import course, kernel_kinds, models, sft, training_peers, unsloth_peer, updates
from fusewire.bench.data import Batches
from fusewire.bench.examples import PaddedBatches
from fusewire.bench.models import Recipe
from fusewire.bench.results import OURS, RECOMPUTING, is_ours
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
    # A fine-tuning job is one script for every contender, so there ours is `patch` alone.
    optimizer, scaler, update = updates.build(
        OURS if is_ours(contender) and not recipe.padded else "torch fused",
        [parameter for parameter in model.parameters() if parameter.requires_grad],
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
        synchronize(device)
        return parts

    losses: list[float] = []

    def record(loss: float) -> None:
        losses.append(loss)
        on_step(loss)

    planned, seconds = course.updates(recipe), []
    if recipe.trainer or contender == unsloth_peer.NAME:
        assert isinstance(batches, PaddedBatches)
        seconds, profile = sft.train(model, recipe, batches, device, record, optimizer), False
    else:
        for step, indices in enumerate(planned):
            for group in optimizer.param_groups:
                group["lr"] = recipe.learning_rate * course.rate_factor(step, len(planned))
            shares = _shares(batches, indices, device)
            synchronize(device)
            start = time.perf_counter()
            parts = run(shares)
            seconds.append(time.perf_counter() - start)
            record(sum(part.item() for part in parts))

    memory, report = _peak_memory(device), explain(model)
    if verbose and is_ours(contender):
        print(report, file=sys.stderr)
    # Before evaluation, which may drop what training has prepared. A rate of 0 keeps the weights as they are.
    kernels = {}
    if profile:
        for group in optimizer.param_groups:
            group["lr"] = 0.0
        kernels["kernel_ms"] = kernel_kinds.by_kind(functools.partial(run, shares))
    model.eval()
    with torch.no_grad(), _uncompiled(contender):
        held_out = statistics.fmean(loss_of(batches(-1 - i, device)).item() for i in range(recipe.held_out_batches))
    return {
        **course.speed(recipe, batches, seconds),
        **memory,
        "first_step_seconds": setup_seconds + seconds[0],
        "losses": losses,
        "held_out_loss": held_out,
        "fused_modules": len(report.fused),
        "layers_in_8_bits": sum(
            label == f"linear ({precision})" and name not in report.stepped_aside
            for name, label in report.fused.items()
        ),
        **kernels,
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


def _peak_memory(device: torch.device) -> dict[str, int | None]:
    """The allocator's peaks on a GPU, and the process's peak resident memory on the CPU."""
    if device.type == "cuda":
        return {
            "peak_bytes": torch.cuda.max_memory_allocated(device),
            "reserved_bytes": torch.cuda.max_memory_reserved(device),
        }
    if device.type != "cpu" or sys.platform == "win32":
        return {"peak_bytes": None}
    import resource

    return {
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    }
