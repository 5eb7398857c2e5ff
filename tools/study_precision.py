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
import math
import multiprocessing
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import scipy.stats
import torch

import fusewire as fw
from fusewire.bench import course, data, machine, models
from fusewire.bench.models import Recipe
from fusewire.bench.reports import formats
from fusewire.bench.reports.tables import Table


class Run(NamedTuple):
    precision: str | None = None
    is_patched: bool = True
    most_seeds: float = math.inf


BASELINE = "bfloat16"
# The unpatched run differs from the baseline by rounding alone, so it shows what the study can resolve.
RUNS = {
    BASELINE: Run(),
    **{precision: Run(precision) for precision in ("int8", "fp8", "fp8-all")},
    "bfloat16, unpatched": Run(is_patched=False, most_seeds=3),
}
_LLAMA = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 8}
SETTINGS = {
    "from scratch": Recipe("Llama", "llama", 32, 256, _LLAMA | {"vocab_size": 4096}, learning_rate=3e-4, steps=500),
    "fine-tuning": Recipe("SmolLM2", "HuggingFaceTB/SmolLM2-135M", 8, 512, learning_rate=1e-4, steps=100),
}
_HELD_OUT_BATCHES = 8


@functools.cache
def _batches(recipe: Recipe) -> Any:
    models.quieten()
    return data.batches_for(recipe, models.load_config(recipe), None)


def train(recipe: Recipe, run: Run, seed: int, device: torch.device) -> dict[str, Any]:
    """The seed decides the batches, and any random weights. The held-out batches are always the same."""

    def loss_at(step: int) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            return model(**batches(step, device)).loss

    batches, model = _batches(recipe), models.build(dataclasses.replace(recipe, seed=seed), device)
    if run.is_patched:
        fw.patch(model, precision=run.precision, quantize_small=True)
    optimizer = fw.optim.AdamW(model.parameters(), recipe.learning_rate, (0.9, 0.95), max_grad_norm=1.0)
    for step in range(recipe.steps):
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * course.rate_factor(step, recipe.steps)
        loss_at(seed * recipe.steps + step).backward()
        optimizer.step()
        optimizer.zero_grad()
    report = fw.explain(model)
    layers = sum(label == f"linear ({run.precision})" for label in report.fused.values())
    if report.stepped_aside or bool(run.precision) != bool(layers):
        raise RuntimeError(f"the model did not train as {run} asks:\n{report}")
    model.eval()  # Evaluation is never in 8 bits.
    with torch.no_grad():
        loss = torch.stack([loss_at(-1 - index) for index in range(_HELD_OUT_BATCHES)]).mean().item()
    return {"held_out_loss": loss, "layers_in_8_bits": layers, "device": machine.describe(device)["device"]}


def _described(recipe: Recipe) -> str:
    """Without its defaults, so that a study still resumes once recipes have gained a field."""
    given = (field.name for field in dataclasses.fields(recipe) if getattr(recipe, field.name) != field.default)
    return ", ".join(f"{name}={getattr(recipe, name)!r}" for name in given)


def study(path: Path, settings: dict[str, Recipe], seeds: int, device: torch.device, pool: Any) -> dict[str, Any]:
    described = {name: _described(recipe) for name, recipe in settings.items()}
    results = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {"settings": described, "runs": []}
    if results["settings"] != described:
        raise SystemExit(f"{path} holds a study with other settings: name another file")
    done = {(each["seed"], each["setting"], each["run"]) for each in results["runs"]}
    waiting = {
        pool.submit(train, settings[setting], RUNS[run], seed, device): {"setting": setting, "run": run, "seed": seed}
        for seed, setting, run in itertools.product(range(seeds), settings, RUNS)
        if seed < RUNS[run].most_seeds and (seed, setting, run) not in done
    }
    for job in concurrent.futures.as_completed(waiting):
        if job.exception() is not None:  # It is raised once the other runs have been written.
            continue
        results["runs"].append(waiting[job] | job.result())
        results["runs"].sort(key=lambda each: (each["setting"], each["seed"], each["run"]))
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        draft.replace(path)
    for job in waiting:
        job.result()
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
            layers = next(
                each["layers_in_8_bits"] for each in results["runs"] if (each["setting"], each["run"]) == (setting, run)
            )
            mean, low, high = (f"{value:+.2%}" for value in (statistics.fmean(found), *interval(found)))
            lines.append([setting, run, str(layers), str(len(found)), mean, f"{low} to {high}"])
    header = ["setting", "run", "layers in 8 bits", "seeds", "mean", "95% interval"]
    title = f"Held-out loss against bfloat16's of the same seed, {results['runs'][0]['device']}"
    return formats.markdown([Table(title, header, lines, [])])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="The results, as JSON.")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--jobs", type=int, default=4, help="Processes that share the device.")
    options = parser.parse_args()
    with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as processes:
        print(table(study(options.file, SETTINGS, options.seeds, machine.pick_device(None), processes)))
