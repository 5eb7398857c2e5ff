"""The updates that a run makes, and the figures that follow from their times."""

import statistics
from collections.abc import Sequence
from typing import Any

from fusewire.bench.data import Batches, TextBatches
from fusewire.bench.examples import PaddedBatches
from fusewire.bench.recipe import Recipe

_WARMUP_SHARE = 0.4
# Left out of the timing of full batches. `torch.compile` compiles again on the second length that it meets.
_UNSTEADY_STEPS = 2
# Full batches of one length all take the same time, so this many stand for them under the profiler.
_PROFILED_STEPS = 3


def updates(recipe: Recipe) -> list[range]:
    """For each update, the numbers of the batches whose gradients it accumulates."""
    one_pass = [range(step * recipe.accumulation, (step + 1) * recipe.accumulation) for step in range(recipe.steps)]
    return one_pass * recipe.passes + one_pass[-1:] * (recipe.repeats - 1) if recipe.padded else one_pass


def profiled_updates(recipe: Recipe) -> list[range]:
    """The updates that gave the steady time, to be made once more under the profiler."""
    steady = updates(recipe)[_steady(recipe)]
    return steady if recipe.padded or recipe.vary_lengths else steady[-_PROFILED_STEPS:]


def _steady(recipe: Recipe) -> slice:
    if recipe.padded:
        return last_pass(recipe.steps, recipe.passes)
    return slice(min(_UNSTEADY_STEPS, recipe.steps - 1), None)


def last_pass(steps: int, passes: int) -> slice:
    """The steady updates of a fine-tuning job."""
    return slice((passes - 1) * steps, passes * steps)


def rate_factor(update: int, count: int) -> float:
    """Up and down again. Loss spikes and a noisy last step would part even two runs that differ by rounding.

    It is 0 from update `count` on, so the updates under the profiler leave the weights as they are.
    """
    progress = (update + 0.5) / count
    return max(min(progress / _WARMUP_SHARE, (1 - progress) / (1 - _WARMUP_SHARE)), 0.0)


def speed(recipe: Recipe, batches: Batches, seconds: Sequence[float]) -> dict[str, Any]:
    """`seconds` has the time of each of the recipe's updates."""
    tokens = [sum(_real_tokens(recipe, batches, index) for index in update) for update in updates(recipe)]
    found: dict[str, Any] = {}
    steady = _steady(recipe)
    if recipe.padded:
        step, alike = statistics.fmean(seconds[steady]), seconds[-recipe.repeats :]
        first_pass = seconds[: recipe.steps]
        found["first_pass_ms"] = 1e3 * statistics.fmean(first_pass)
        found["new_batches_ms"] = 1e3 * statistics.fmean(first_pass[1:]) if first_pass[1:] else None
        found["update_ms"] = [round(1e3 * time, 2) for time in seconds]
    else:
        step = (statistics.fmean if recipe.vary_lengths else statistics.median)(seconds[steady])
        alike = [time / count for time, count in zip(seconds[steady], tokens[steady], strict=True)]
    rate = statistics.fmean(tokens[steady]) / step
    return {"step_ms": 1e3 * step, "spread": _spread(alike), "tokens_per_second": rate, **found}


def _real_tokens(recipe: Recipe, batches: Batches, index: int) -> int:
    if isinstance(batches, PaddedBatches):
        return sum(len(row.input_ids) for row in batches.rows(index))
    return recipe.batch_size * (batches.length_at(index) if isinstance(batches, TextBatches) else recipe.length)


def _spread(samples: Sequence[float]) -> float | None:
    """The interquartile range over the median."""
    if len(samples) < 2:
        return None
    low, median, high = statistics.quantiles(samples, n=4)
    return round((high - low) / median, 4)
