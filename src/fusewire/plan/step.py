"""What a step of a segment is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewire.kernels import Backend
from fusewire.kernels.torch.dropout import draw_seed


class Misfit(Exception):
    """A step cannot serve these arguments, so the model's own code must. The message says why."""


class Meta(NamedTuple):
    """What is known of a tensor before it is computed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_grad: bool


class Call(NamedTuple):
    """What a segment's steps are bound to, besides its tensors."""

    scalars: Sequence[Any]
    modules: Sequence[nn.Module]
    backend: str
    autocast: torch.dtype | None
    # A tensor on the call's device.
    like: Tensor
    # Whether the steps will run by `compose`.
    is_composed: bool = False


class Step:
    """One operator in a segment. Its tensors lie in numbered registers, of which number 0 is always None.

    `bind` does all the checking and deciding, once for a kind of call, and returns the settings that the rest take.
    """

    # The registers that it reads, those that it writes, and those of both that backward reads.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    kept: tuple[int, ...] = ()
    # Small registers that it fills unless they are filled already: the seeds and such that a second forward pass needs.
    carried: tuple[int, ...] = ()
    # Inputs that hold packed values, and so may be of any dtype.
    opaque: tuple[int, ...] = ()

    def bind(self, metas: list[Any], call: Call) -> Any:
        """Check the inputs' metas, and fill in the outputs'."""
        raise NotImplementedError

    def forward(self, backend: Backend, settings: Any, registers: list[Any]) -> Sequence[Tensor | None]:
        """Fill in the outputs, and return what to save for backward."""
        raise NotImplementedError

    def backward(self, backend: Backend, settings: Any, saved: list[Any], grads: list[Any], last_use: bool) -> None:
        """Add to the inputs' gradients. On the reference back end it can be differentiated in turn."""
        raise NotImplementedError

    def compose(self, settings: Any, registers: list[Any]) -> None:
        """`forward` through differentiable operators, for the compiler and whatever else watches each of them."""
        raise NotImplementedError


def add_gradient(grads: list[Any], register: int, grad: Tensor | None) -> None:
    if grad is not None:
        grads[register] = grad if grads[register] is None else grads[register] + grad


def needs_grad(metas: list[Any], registers: Sequence[int]) -> list[bool]:
    return [metas[register] is not None and metas[register].needs_grad for register in registers]


def seed_in(registers: list[Any], register: int, like: Tensor, p: float) -> Tensor:
    if registers[register] is None:  # Like torch's, a dropout of everything leaves the generator alone.
        registers[register] = like.new_zeros(1, dtype=torch.int64) if p == 1 else draw_seed(like.device)
    return registers[register]
