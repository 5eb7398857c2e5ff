"""Does a model learn as well in 8 bits? Paired runs over several seeds, from scratch and from a pretrained model.

The runs of one seed share their first weights and their batches. Each is written to the file as it ends, and those that
the file holds are not made again, so the same command resumes.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import itertools
import json
import multiprocessing
import statistics
from pathlib import Path
from typing import Any

import scipy.stats
import torch

from fusewire.bench import data, machine, models, training
from fusewire.bench.models import Recipe
from fusewire.bench.reports import formats
from fusewire.bench.reports.tables import Table
from fusewire.bench.results import OURS

BASELINE = "bfloat16"
# Each run's contender and precision. The unpatched one differs from the baseline by rounding alone.
RUNS = {
    BASELINE: (OURS, None),
    "bfloat16, unpatched": ("eager", None),
    **{precision: (OURS, precision) for precision in ("int8", "fp8", "fp8-all")},
}
_LLAMA = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 8}
_SHARED: dict[str, Any] = {"autocast": torch.bfloat16, "quantize_small": True}
SETTINGS = {
    "from scratch": Recipe(
        "Llama", "llama", 32, 256, _LLAMA | {"vocab_size": 4096}, learning_rate=3e-4, steps=500, **_SHARED
    ),
    "fine-tuning": Recipe("Pythia", "EleutherAI/pythia-31m", 16, 256, learning_rate=5e-5, steps=300, **_SHARED),
}


@functools.cache
def _batches(recipe: Recipe) -> Any:
    models.quieten()
    return data.batches_for(recipe, models.load_config(recipe), None)


def train(recipe: Recipe, run: str, seed: int, device: torch.device) -> dict[str, Any]:
    """The seed decides the order of the batches, and any random weights. The held-out batches are always the same."""
    batches, (contender, precision) = _batches(recipe), RUNS[run]

    def batch(step: int, device: torch.device) -> Any:
        return batches(step if step < 0 else step + seed * recipe.steps, device)

    seeded = dataclasses.replace(recipe, seed=seed)
    found = training.train(contender, seeded, batch, device, precision, lambda loss: None)  # type: ignore[arg-type]
    if bool(precision) != bool(found["layers_in_8_bits"]):
        raise RuntimeError(f"the run {run!r} had {found['layers_in_8_bits']} layers in 8 bits")
    kept = {name: found[name] for name in ("held_out_loss", "layers_in_8_bits")}
    return kept | {"first_loss": found["losses"][0], "device": machine.describe(device)["device"]}


def study(path: Path, settings: dict[str, Recipe], seeds: int, device: torch.device, pool: Any) -> dict[str, Any]:
    described = {name: repr(recipe) for name, recipe in settings.items()}
    results = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {"settings": described, "runs": []}
    if results["settings"] != described:
        raise SystemExit(f"{path} holds a study with other settings: name another file")
    done = {(each["seed"], each["setting"], each["run"]) for each in results["runs"]}
    waiting = {
        pool.submit(train, settings[setting], run, seed, device): {"setting": setting, "run": run, "seed": seed}
        for seed, setting, run in itertools.product(range(seeds), settings, RUNS)
        if (seed, setting, run) not in done
    }
    for job in concurrent.futures.as_completed(waiting):
        results["runs"].append(waiting[job] | job.result())
        results["runs"].sort(key=lambda each: (each["setting"], each["seed"], each["run"]))
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        draft.replace(path)
    return results


def differences(runs: list[dict[str, Any]], setting: str, run: str) -> list[float]:
    """For each seed that has both, the run's held-out loss over the baseline's, less 1."""
    losses = {(each["run"], each["seed"]): each["held_out_loss"] for each in runs if each["setting"] == setting}
    pairs = ((loss, losses.get((BASELINE, seed))) for (name, seed), loss in losses.items() if name == run)
    return [loss / baseline - 1 for loss, baseline in pairs if baseline]


def interval(samples: list[float]) -> tuple[float, float]:
    """Student's 95% interval of the mean."""
    reach = scipy.stats.t.ppf(0.975, len(samples) - 1) * statistics.stdev(samples) / len(samples) ** 0.5
    return statistics.fmean(samples) - reach, statistics.fmean(samples) + reach


def table(results: dict[str, Any]) -> str:
    lines = []
    for setting, run in itertools.product(results["settings"], list(RUNS)[1:]):
        if len(found := differences(results["runs"], setting, run)) > 1:
            figures = [f"{value:+.3%}" for value in (statistics.fmean(found), *interval(found), max(found, key=abs))]
            lines.append([setting, run, str(len(found)), figures[0], " to ".join(figures[1:3]), figures[3]])
    header = ["setting", "run", "seeds", "mean", "95% interval", "furthest seed"]
    return formats.markdown([Table("Held-out loss against bfloat16's of the same seed", header, lines, [])])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="The results, as JSON.")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=4, help="Processes that share the device.")
    options = parser.parse_args()
    with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as processes:
        print(table(study(options.file, SETTINGS, options.seeds, machine.pick_device(None), processes)))
