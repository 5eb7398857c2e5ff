"""How time and memory grow with a row's length, and the longest row that fits a small GPU beside Unsloth's."""

import concurrent.futures
import dataclasses
import random
import statistics
import time
from typing import Any

import torch

import fusewire as fw
from fusewire.bench import models, runners, unsloth_peer
from fusewire.bench.examples import IGNORED, Example, PaddedBatches
from fusewire.bench.presets import PRESETS
from fusewire.bench.results import OFFLOADING
from tools.jobs import Measure

DEVICE, GIB = torch.device("cuda"), 2**30
_SCALED_LENGTHS = 8192, 81920
# The first update makes the optimizer's states. Each later one sets a new peak.
_FITTED_LENGTHS = 2048, 20480, 28672, 36864
_SMALL_GPU = 24 * GIB


def row_of(length: int) -> Example:
    ids = random.Random(length).choices(range(3, 100_000), k=length)
    return Example(ids, [IGNORED] * (length * 2 // 5) + ids[length * 2 // 5 :])


def growth() -> Measure:
    """Builds `long`'s model and compiles. The result measures forward and backward, with `offload=True`."""
    models.quieten()
    recipe = PRESETS["long"]
    model = fw.patch(models.with_adapters(models.build(recipe, DEVICE), recipe), offload=True)

    def measured(length: int, is_padded: bool) -> dict[str, Any]:
        """A padded batch has a second row of 128 tokens."""
        rows = [row_of(length), *[row_of(128)] * is_padded]
        batch, before = PaddedBatches(rows, [], len(rows))(0, DEVICE), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        with torch.autocast("cuda", recipe.autocast):
            loss = model(**batch).loss
        loss.backward()
        torch.cuda.synchronize()
        seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() - before
        model.zero_grad()
        return {"length": length, "padded": is_padded, "seconds": seconds, "GiB beside the weights": peak / GIB}

    def median(length: int, is_padded: bool) -> dict[str, Any]:
        """The first pass at a length also allocates its memory, which can take longer than a short row does."""
        passes = [measured(length, is_padded) for _ in range(3)]
        return sorted(passes, key=lambda row: row["seconds"])[1]

    # The longest pins the host's memory, which takes seconds once.
    for case in ((_SCALED_LENGTHS[0], False), (_SCALED_LENGTHS[0], True), (_SCALED_LENGTHS[1], True)):
        measured(*case)
    return lambda: [median(length, is_padded) for length in _SCALED_LENGTHS for is_padded in (False, True)]


def longest_rows() -> Measure:
    """Llama 3 8B in nf4 with LoRA, through TRL's trainer. A line through three peaks gives the longest row.

    Nothing is timed, so all is done before the result is called.
    """
    recipe, rows = PRESETS["chat-lora"], list(map(row_of, _FITTED_LENGTHS))
    config = (recipe.config or {}) | {"max_position_embeddings": 2**18}
    counts = {"batch_size": 1, "length": _FITTED_LENGTHS[-1], "steps": len(rows), "passes": 1, "repeats": 1}
    recipe = dataclasses.replace(recipe, config=config, four_bit=True, trainer=True, lora_dropout=0.0, **counts)
    comparison = runners.Comparison(recipe, PaddedBatches(rows, rows[:1], 1), DEVICE, {OFFLOADING: None})
    found, contenders = [], [OFFLOADING, unsloth_peer.NAME]
    with runners.runners(comparison, contenders) as run, concurrent.futures.ThreadPoolExecutor() as threads:
        ended = threads.map(lambda contender: run(contender, lambda loss: None), contenders)
        for contender, result in zip(contenders, ended, strict=True):
            if result["status"] != "ok":
                raise RuntimeError(f"{contender}: {result}")
            peaks = result["update_peak_bytes"][1:]
            slope, base = statistics.linear_regression(_FITTED_LENGTHS[1:], peaks)
            line = {
                "lengths": _FITTED_LENGTHS[1:],
                "GiB": [peak / GIB for peak in peaks],
                "longest row": round((_SMALL_GPU - base) / slope),
            }
            found.append({"contender": contender, "losses": result["losses"], **line})
    return lambda: found
