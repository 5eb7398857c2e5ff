"""Confirming a formula: the code that was read against ours, on small random inputs and parameters.

A module's real parameters prove little (a weight of ones hides most formulas), and may be sharded or on the meta
device. One input proves enough only for code without branches and kinks, which is all that is ever probed.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.patching.match.sharding import shape_of
from fusewire.patching.state import is_added
from fusewire.runtime.internals import saved_tensor_hooks, without_dispatch_modes

# Tight enough to tell n from n - 1 in the variance of a row of 100,000.
_OUTPUT_TOLERANCE = 3e-6
_GRADIENT_TOLERANCE = 1e-3


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Seeded float32 on the CPU with gradients on, leaving the caller's random state and modes as they were.

    A checkpoint must not see it, since that counts operations and saved tensors, and its second pass has no probe.
    """
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with (
        unhooked if saved_tensor_hooks(True) else contextlib.nullcontext(),
        without_dispatch_modes(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def scaled_rows(magnitudes: Sequence[float], *shape: int) -> Tensor:
    """A slice of this shape at each magnitude, off centre."""
    return (random(len(magnitudes), *shape) + 0.5) * torch.tensor(magnitudes, dtype=torch.float32).view(
        -1, *[1] * len(shape)
    )


def stand_in(module: nn.Module, **shapes: tuple[int, ...]) -> Any:
    """A shallow copy of a module, with random parameters of its own. Those that are named get other shapes."""
    twin = object.__new__(type(module))  # `copy` would run the constructor of a module that FSDP2 has sharded.
    vars(twin).update({name: value for name, value in vars(module).items() if not is_added(name, value)})
    twin._parameters = {
        name: None if parameter is None else nn.Parameter(random(*shapes.get(name) or shape_of(parameter) or ()))
        for name, parameter in module._parameters.items()
    }
    return twin


def agrees(
    theirs: Callable[..., Tensor], ours: Callable[..., Tensor], *inputs: Tensor, parameters: Sequence[Tensor] = ()
) -> bool:
    """Whether the two give the same output and gradients. Each slice of the first dimension is judged on its own."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    expected = ours(*leaves)
    grad = random(*expected.shape)
    try:
        found = theirs(*leaves)
        if not isinstance(found, Tensor) or found.shape != expected.shape or not is_close(found, expected):
            return False
        gradients = torch.autograd.grad(found, [*leaves, *parameters], grad)
    except Exception:  # Whatever the code rejects, it does not compute our formula there.
        return False
    ours_gradients = torch.autograd.grad(expected, [*leaves, *parameters], grad)
    sliced = [
        (a, b) if index < len(leaves) else (a[None], b[None])
        for index, (a, b) in enumerate(zip(gradients, ours_gradients, strict=True))
    ]
    return all(is_close(a, b, _GRADIENT_TOLERANCE) for a, b in sliced)


def is_close(found: Tensor, expected: Tensor, tolerance: float = _OUTPUT_TOLERANCE) -> bool:
    return all((a - b).norm() <= tolerance * b.norm() for a, b in zip(found, expected, strict=True))
