"""Time a preset's first update on a machine that has never compiled our kernels."""

import dataclasses
import importlib
import os
import tempfile

import torch

from fusewire.bench import data, models, training
from fusewire.bench.presets import PRESETS
from fusewire.bench.results import OURS, Row
from tools.jobs import Measure

DEVICE = torch.device("cuda")


def prepared(preset: str) -> Measure:
    """Loads the libraries. The result patches and trains, with empty caches."""
    models.quieten()
    recipe = dataclasses.replace(PRESETS[preset], steps=1, passes=1, repeats=1)
    batches = data.batches_for(recipe, models.load_config(recipe), None)
    importlib.import_module("trl.trainer.sft_trainer")

    def measure() -> list[Row]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
            os.environ.update(TRITON_CACHE_DIR=empty, FUSEWIRE_CACHE_DIR=empty)
            found = training.train(OURS, recipe, batches, DEVICE, None, lambda loss: None)
            compiled = len(os.listdir(empty))
        if not compiled:
            raise RuntimeError("no kernel was compiled into the empty cache")
        return [{"preset": preset, "seconds": found["first_step_seconds"], "held_out_loss": found["held_out_loss"]}]

    return measure
