"""What a step of a program is."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewire import kernels
from fusewire.kernels import Backend
from fusewire.kernels import torch as reference
from fusewire.kernels.torch.dropout import draw_seed
from fusewire.plan.layout import Layout
from fusewire.plan.recompute import Level

# What a step's forward leaves for its backward: a named record, which can be built again from the values it yields.
Saved = Iterable[Tensor | None]


class Misfit(Exception):
    """A step cannot serve these arguments, so the model's own code must. The message says why."""


class Meta(NamedTuple):
    """What is known of a tensor before it is computed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_grad: bool


class CalledChild(NamedTuple):
    """A child of a block that runs its own code. `call` takes its hidden states, and adds its other arguments."""

    module: nn.Module
    call: Callable[..., Any]


Children = Sequence[CalledChild]


class Call(NamedTuple):
    """What a program's steps are bound to, besides its tensors."""

    scalars: tuple[Any, ...]
    modules: Sequence[nn.Module]
    backend: str
    autocast: torch.dtype | None
    # A tensor on the call's device.
    like: Tensor
    # Whether the layers' precisions apply, and whether the steps will run by `compose`.
    quantizes: bool
    is_composed: bool
    # For a whole block: its rows, and the calls of those children that run their own code.
    layout: Layout | None = None
    children: Children = ()

    def kernels(self) -> Backend:
        """The back end to ask for its abilities. Composed steps use none of them."""
        return reference if self.is_composed else kernels.load(self.backend)  # type: ignore[return-value]

    def precision(self, place: int) -> str | None:
        return self.scalars[place] if self.quantizes else None


@dataclass(slots=True)
class Frame:
    """One pass over a program's steps. In backward, the only `values` are the weights."""

    backend: Backend
    values: list[Any]
    layout: Layout | None
    # What backward will compute again. None if there is no backward.
    level: Level | None
    children: Children = ()
    # In a step of generation, the block's `Memory` of the earlier tokens.
    memory: Any = None
    # Whether backward spends some time to hold less at once.
    is_tight: bool = False
    # In backward's own forward pass, the last step that has anything to compute.
    recomputes_to: "Step | None" = None
    grads: list[Any] = field(default_factory=list)
    # Whether backward may overwrite and free what was saved.
    last_use: bool = False

    @property
    def saves(self) -> bool:
        return self.level is not None and (self.level <= Level.NORMS or self.recomputes_to is not None)

    def add_gradient(self, register: int, grad: Tensor | None) -> None:
        if grad is not None:
            self.grads[register] = grad if self.grads[register] is None else self.grads[register] + grad

    def seed(self, register: int, like: Tensor, p: float) -> Tensor:
        if self.values[register] is None:  # Like torch's, a dropout of everything leaves the generator alone.
            self.values[register] = like.new_zeros(1, dtype=torch.int64) if p == 1 else draw_seed(like.device)
        return self.values[register]


class Step:
    """One operator in a program. Its tensors lie in numbered registers, of which number 0 is always None.

    `bind` does all the checking and deciding, once for a kind of call, and returns the settings that the rest take.
    """

    # The registers that it reads, those that it writes, and those of both that it may save.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    kept: tuple[int, ...] = ()
    # Registers that it reads if they are filled, and small ones that it fills unless they are: seeds and such.
    optional: tuple[int, ...] = ()
    carried: tuple[int, ...] = ()
    # Inputs that hold packed values, and so may be of any dtype, and those that it gives no gradient unless composed.
    opaque: tuple[int, ...] = ()
    constants: tuple[int, ...] = ()
    # If it mixes tokens: the inputs that it reads as causal sequences, and the axis of their tokens.
    sequences: tuple[int, ...] = ()
    token_axis = 1
    always_composes = False
    # Whether its backward reads none of its tensors, so that nothing has to be computed again for its sake.
    is_light = False

    def bind(self, metas: list[Any], call: Call) -> Any:
        """Check the inputs' metas, and fill in the outputs'."""
        raise NotImplementedError

    def forward(self, frame: Frame, settings: Any) -> Saved | None:
        """Fill in the outputs. A light step is also called without its inputs, and then only saves."""
        raise NotImplementedError

    def backward(self, frame: Frame, settings: Any, saved: Any) -> None:
        """Add to the inputs' gradients. On the reference back end it can be differentiated in turn."""
        raise NotImplementedError

    def compose(self, settings: Any, values: list[Any]) -> None:
        """`forward` through differentiable operators, for the compiler and whatever else watches each of them."""
        raise NotImplementedError

    def differentiable(self, frame: Frame, settings: Any) -> None:
        """As `compose`, but with the very dropout masks that `forward` draws."""
        self.compose(settings, frame.values)

    def offer_output(self, frame: Frame, settings: Any, saved: Any) -> None:
        """Before backward, put a function in its output's register if it can compute that again at little cost."""

    def kept_at(self, level: Level, settings: Any) -> tuple[int, ...]:
        """The registers that stay in memory for it until backward."""
        return self.kept if level <= Level.NORMS else self.carried

    def inner_bytes(self, settings: Any) -> int:
        """Those of what it saves that is in no register."""
        return 0


def needs_grad(metas: list[Any], registers: Sequence[int]) -> list[bool]:
    return [metas[register] is not None and metas[register].needs_grad for register in registers]
