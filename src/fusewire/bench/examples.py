"""The batches of a fine-tuning job: rows of different lengths, padded on the right, with unlabelled prompts."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusewire.bench.models import Recipe

IGNORED, PAD_TOKEN = -100, 0
_SIGMA, _SHORTEST, _PROMPT_SHARE = 0.7, 16, 0.4


class Example(NamedTuple):
    input_ids: list[int]
    labels: list[int]

    @property
    def targets(self) -> int:
        """How many tokens are predicted. Nothing predicts the first."""
        return sum(label != IGNORED for label in self.labels[1:])


@dataclass(frozen=True)
class PaddedBatches:
    """Batch `index` of the training rows, or for an index below 0 of the held-out ones."""

    training: list[Example]
    held_out: list[Example]
    batch_size: int

    def rows(self, index: int) -> list[Example]:
        rows, index = (self.training, index) if index >= 0 else (self.held_out, -1 - index)
        return [rows[(index * self.batch_size + offset) % len(rows)] for offset in range(self.batch_size)]

    def __call__(self, index: int, device: torch.device) -> dict[str, Tensor]:
        rows = self.rows(index)
        longest = max(len(row.input_ids) for row in rows)

        def padded(lists: list[list[int]], filler: int) -> Tensor:
            return torch.tensor([values + [filler] * (longest - len(values)) for values in lists], device=device)

        return {
            "input_ids": padded([row.input_ids for row in rows], PAD_TOKEN),
            "attention_mask": padded([[1] * len(row.input_ids) for row in rows], 0),
            "labels": padded([row.labels for row in rows], IGNORED),
        }

    def real_share(self) -> float:
        """The share of the training batches' tokens that are not padding."""
        batches = map(self.rows, range(len(self.training) // self.batch_size))
        lengths = [[len(row.input_ids) for row in rows] for rows in batches]
        return sum(map(sum, lengths)) / sum(max(batch) * len(batch) for batch in lengths)


def rows_needed(recipe: Recipe) -> tuple[int, int]:
    """For training, and for the held-out loss."""
    return recipe.steps * recipe.accumulation * recipe.batch_size, recipe.held_out_batches * recipe.batch_size


def cut_from(tokens: list[int], recipe: Recipe) -> PaddedBatches:
    """Windows of a text, with log-normal lengths. Its last tenth is held out."""
    split = len(tokens) - max(len(tokens) // 10, recipe.length)
    training, held_out = rows_needed(recipe)
    return PaddedBatches(
        _windows(tokens[:split], training, recipe, seed=0),
        _windows(tokens[split:], held_out, recipe, seed=1),
        recipe.batch_size,
    )


def _windows(tokens: list[int], count: int, recipe: Recipe, seed: int) -> list[Example]:
    # The lengths have a generator of their own, so that they do not depend on the text.
    lengths, starts, rows = random.Random(seed), random.Random(seed), []
    for _ in range(count):
        drawn = round(lengths.lognormvariate(math.log(recipe.median_length), _SIGMA))
        length = min(max(drawn, _SHORTEST), recipe.length)
        start, prompt = starts.randint(0, len(tokens) - length), int(_PROMPT_SHARE * length)
        ids = tokens[start : start + length]
        rows.append(Example(ids, [IGNORED] * prompt + ids[prompt:]))
    return rows
