"""What one AdamW launch works on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor


class Settings(NamedTuple):
    """One parameter group's hyperparameters. A tensor rate is float32 and on the parameters' device."""

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool
    stochastic_rounding: bool


@dataclass
class Slots:
    """A batch's parameters and their state, as local tensors in the parameters' layouts."""

    params: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    # None outside the groups with `amsgrad`.
    max_exp_avg_sqs: list[Tensor | None]
    steps: list[Tensor]
    groups: list[int]
    # Each parameter's place in the optimizer, which seeds its stochastic rounding, and its size before sharding.
    places: list[int]
    full_sizes: list[int]
    # The back end's own, kept from step to step.
    cache: dict[str, Any] = field(default_factory=dict)


class Guard(NamedTuple):
    """What decides whether a step is skipped, and what its gradients are multiplied by.

    `statistics` are those of the unscaled gradients, if they have been measured.
    """

    scale: Tensor | None
    found_inf: Tensor | None
    statistics: Tensor | None
    max_norm: float | None


Groups = Sequence[Settings]
