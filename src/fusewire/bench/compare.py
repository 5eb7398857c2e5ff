"""Training one model with fusewire, without it and with its peers: what to run, and the verdict."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fusewire.bench import chat_batches, data, machine, models, training, training_peers, unsloth_peer
from fusewire.bench.errors import UsageError, require
from fusewire.bench.examples import PaddedBatches
from fusewire.bench.files.chats import are_pairs
from fusewire.bench.files.chats import read as read_chats
from fusewire.bench.presets import PRESETS
from fusewire.bench.recipe import Recipe
from fusewire.bench.results import OFFLOADING, OURS, RECOMPUTING, Row, is_ours
from fusewire.bench.runners import Comparison
from fusewire.quant.recipe import check as check_precision
from fusewire.runtime import backends

LOSS_TOLERANCE = 0.01
_UNITS = {"SFT": "rows", "DPO": "pairs", "GRPO": "completions"}
_FINE_TUNING = f"a fine-tuning preset ({', '.join(n for n, r in PRESETS.items() if r.padded)}) or --data"


def prepare(
    model: str | None,
    device: torch.device,
    text: Path | None,
    precision: str | None,
    *,
    chats: Path | None = None,
    ignore_fields: Sequence[str] = (),
    peers: Sequence[str] = (),
    recompute: bool = False,
    offload: bool = False,
    profile: bool | None = None,
    warm_up: bool = True,
    quick_tuning: bool = False,
    compiled: bool = False,
    verbose: bool = False,
    **overrides: Any,
) -> Comparison:
    """Check all that can be checked before training. `overrides` replace fields of the recipe."""
    require("transformers", "transformers", "fusewire compare")
    if profile and device.type != "cuda":
        raise UsageError(f"--profile needs a GPU, got the device {device}")
    if quick_tuning:
        require("triton", None, "fusewire compare --quick-tuning")
    if text and chats:
        raise UsageError("--text and --data each give the training data: pass one of them")
    if ignore_fields and not chats:
        raise UsageError("--ignore-fields names fields of the records in --data, so it needs that option")
    ours = _precisions(precision, recompute, device)
    if compiled:
        ours[training.COMPILED] = ours[OURS]
    if offload:
        ours[OFFLOADING] = ours[OURS]
    models.quieten()
    given = {name: value for name, value in overrides.items() if value is not None}
    recipe = dataclasses.replace(models.recipe_for(model, device, padded=chats is not None), **given)
    _check_options(recipe, given, chats)
    if offload and not (device.type == "cuda" and recipe.checkpointing):
        raise UsageError("--offload moves checkpointed blocks' inputs off a GPU, so it needs one, and --checkpointing")
    records = read_chats(chats, ignore_fields) if chats else []
    if are_pairs(records):
        if given.get("trainer") is False:
            raise UsageError(f"--no-trainer does not apply to the pairs in {chats}, since the plain loop has no DPO")
        recipe = dataclasses.replace(recipe, method="DPO", trainer=True)
    if (recipe.trainer or unsloth_peer.NAME in peers) and device.type == "cuda" and torch.cuda.device_count() > 1:
        raise UsageError("TRL's trainer takes every GPU that it sees: choose one with CUDA_VISIBLE_DEVICES")
    config = models.load_config(recipe)
    longest = getattr(config, "max_position_embeddings", None) or recipe.length
    if "length" in given and recipe.length > longest:
        raise UsageError(f"--length must be at most {longest} for {recipe.name}, got {recipe.length}")
    recipe = dataclasses.replace(recipe, length=min(recipe.length, longest))
    on_gpu = device.type == "cuda"
    profiled = [*ours, *peers] if profile else []
    can_profile = on_gpu and torch.profiler.ProfilerActivity.CUDA in torch.profiler.supported_activities()
    # Generating launches too many kernels to record them unasked.
    if profile is None and can_profile and recipe.method != "GRPO":
        profiled = list(ours)
    batches: data.Batches
    if chats:
        batches = chat_batches.batches_of(records, models.load_tokenizer(recipe), recipe, chats)
    else:
        batches = data.batches_for(recipe, config, text)
    return Comparison(
        recipe,
        batches,
        device,
        ours,
        profiled=frozenset(profiled),
        warms_up=warm_up and on_gpu and recipe.config is not None,
        quick_tuning=quick_tuning,
        verbose=verbose,
    )


def _check_options(recipe: Recipe, given: dict[str, Any], chats: Path | None) -> None:
    if chats and recipe.config is not None:
        raise UsageError(
            f"--data needs a model with a tokenizer, from the hub or a folder, and {recipe.name} is a preset"
        )
    if ("length" in given or recipe.vary_lengths) and recipe.images:
        raise UsageError(f"--length and --vary-lengths do not apply to {recipe.name}, which trains on images")
    if recipe.vary_lengths and recipe.padded:
        raise UsageError("--vary-lengths does not apply to a fine-tuning job, whose lengths vary already")
    for option in ("trainer", "passes"):
        if given.get(option) and not recipe.padded:
            raise UsageError(f"--{option} needs {_FINE_TUNING}")
    if recipe.method != "SFT" and not recipe.trainer:
        raise UsageError(f"--no-trainer does not apply to {recipe.name}, since the plain loop has no {recipe.method}")
    if recipe.method == "GRPO" and recipe.batch_size < 2:
        raise UsageError("--batch-size is the number of a prompt's completions in GRPO, which compares at least 2")
    if recipe.four_bit and not recipe.has_adapters:
        raise UsageError("--four-bit freezes the model, so it needs adapters: pass --lora")
    if recipe.lora and recipe.adapter:
        raise UsageError(f"--lora does not apply to {recipe.name}, which holds adapters already")
    if recipe.has_adapters:
        require("peft", "peft", "training adapters")
    if recipe.four_bit:
        require("bitsandbytes", None, "fusewire compare --four-bit")
    if recipe.trainer:
        require("trl", None, f"training through {recipe.method}Trainer")


def _precisions(given: str | None, recompute: bool, device: torch.device) -> dict[str, str | None]:
    """The first precision with our defaults, and then the others or, with `recompute`, each one with that."""
    names = dict.fromkeys(name.strip().lower() for name in (given or "none").split(","))
    first, *others = chosen = [None if name == "none" else name for name in names]
    try:
        for precision in chosen:
            check_precision(precision, torch.empty(0, device=device))
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    prefix = RECOMPUTING if recompute else OURS
    return {OURS: first, prefix: first} | {f"{prefix} {precision or 'none'}": precision for precision in others}


def reference(contenders: dict[str, Row]) -> str | None:
    """The run that our losses are held to: eager, or without it the first peer that finished and is not in 8 bits."""
    if "eager" in contenders:
        return "eager"
    finished = (name for name, run in contenders.items() if run["status"] == "ok")
    return next((name for name in finished if name in training_peers.PEERS and "torchao" not in name), None)


def loss_gap(contenders: dict[str, Row]) -> float | None:
    """How far our held-out losses lie from the reference's at most, as a share of it. None if one of them failed.

    Without a reference, our runs are held to the first of them.
    """
    runs = [contenders[reference(contenders) or OURS], *(run for name, run in contenders.items() if is_ours(name))]
    if any(run["status"] != "ok" for run in runs):
        return None
    theirs, *ours = losses = [run["held_out_loss"] for run in runs]
    return math.inf if None in losses else max(abs(loss - theirs) for loss in ours) / max(abs(theirs), 1e-6)


def row(comparison: Comparison, contenders: dict[str, Row], unfinished: Sequence[str] = ()) -> Row:
    recipe, batches, precision = comparison.recipe, comparison.batches, comparison.precisions[OURS]
    details = {
        precision: precision,
        f"seed {recipe.seed}": recipe.seed,
        f"LoRA {recipe.lora}": recipe.lora,
        "nf4": recipe.four_bit,
        "varying lengths": recipe.vary_lengths,
        "checkpointing": recipe.checkpointing and not recipe.padded,
        "no checkpointing": recipe.padded and not recipe.checkpointing,
        f"{recipe.method}Trainer": recipe.trainer,
    }
    size, job = f"{recipe.batch_size}x{recipe.length}", {}
    if isinstance(batches, PaddedBatches):
        size = f"{recipe.accumulation}x" * (recipe.accumulation > 1) + f"{recipe.batch_size} {_UNITS[recipe.method]}"
        job["fine_tuning"] = {
            "accumulation": recipe.accumulation,
            "passes": recipe.passes,
            "real_share": round(batches.real_share(), 4),
        }
        if batches.omissions is not None:
            job["data"] = batches.omissions._asdict()
    remarks = {"quick_tuning": comparison.quick_tuning, "unfinished": list(unfinished)}
    return {
        "kind": "training",
        "case": " ".join([recipe.name, size, *(f"{k}" for k, on in details.items() if on)]),
        "model": recipe.name,
        "batch_size": recipe.batch_size,
        "length": recipe.length,
        "steps": recipe.steps,
        **job,
        **{name: remark for name, remark in remarks.items() if remark},
        "precision": precision,
        "backend": backends.describe(comparison.device.type),
        "machine": machine.describe(comparison.device),
        "contenders": contenders,
    }
