"""Confirming a formula: a module's own forward against ours, on a small stand-in with random parameters.

A module's real parameters prove little (a weight of ones hides most formulas), and may be sharded or on
the meta device.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType

import torch
from torch import Tensor, nn

from fusewire.patching.fusion import is_added

_NOT_SETTINGS = {*vars(nn.Module()), "forward"}
_PLAIN_VALUES = (int, float, str, type(None), FunctionType, BuiltinFunctionType)
# Tight enough to tell n from n - 1 in the variance of a row of 100,000.
_OUTPUT_TOLERANCE = 3e-6
_GRADIENT_TOLERANCE = 1e-3
# From where activations are nearly linear to where a clamp would show.
ACTIVATION_MAGNITUDES = (0.1, 1.0, 3.0, 30.0, 1000.0)

Settings = tuple[tuple[str, object], ...]


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Seeded float32 on the CPU with gradients on, leaving the caller's random state and modes as they were."""
    with (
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


def identity(module: nn.Module) -> tuple[object, ...]:
    """What a probe's result depends on, children aside: the class, the settings and the parameters' shapes."""
    own = {name: value for name, value in vars(module).items() if not is_added(name, value)}
    settings = sorted((name, _setting(value)) for name, value in own.items() if name not in _NOT_SETTINGS)
    return type(module), *settings, *((name, p is not None and p.shape) for name, p in module._parameters.items())


def _setting(value: object) -> object:
    if isinstance(value, MethodType):
        return id(value.__func__)
    return repr(value) if isinstance(value, (str, int, float, tuple, functools.partial)) else id(value)


def settings(module: nn.Module, names: Iterable[str] | None = None) -> Settings:
    """The plain values that a probe has taken as given: those of these attributes, or of all."""
    own = {name: value for name, value in vars(module).items() if name not in _NOT_SETTINGS and name[:4] != "_is_"}
    return tuple((name, own[name]) for name in names or own if name in own and isinstance(own[name], _PLAIN_VALUES))


def change(module: nn.Module, confirmed: Settings) -> str | None:
    for name, value in confirmed:
        if getattr(module, name, None) != value:
            return f"its {name} has changed since it was patched"
    return None


def takes_one_argument(module: nn.Module, method: str = "forward") -> bool:
    function = getattr(type(module), method)
    try:
        inspect.signature(function).bind(module, None)
    except (TypeError, ValueError):
        return False
    return function is not getattr(nn.Module, method, None)


def bare(module: nn.Module) -> nn.Module:
    """A shallow copy without hooks or a replaced forward, so that a probe triggers nothing."""
    twin = object.__new__(type(module))  # `copy` would run the constructor of a module that FSDP2 has sharded.
    vars(twin).update(vars(module))
    vars(twin).update({name: value for name, value in vars(nn.Module()).items() if "hook" in name})
    for name, value in vars(module).items():
        if name == "forward" or is_added(name, value):
            del vars(twin)[name]
    return twin


def stand_in(module: nn.Module) -> nn.Module:
    """A shallow copy of a module without children, with random parameters of its own."""
    twin = bare(module)
    twin._parameters = {
        name: None if parameter is None else nn.Parameter(random(*parameter.shape))
        for name, parameter in module._parameters.items()
    }
    return twin


def agrees(twin: nn.Module, ours: Callable[[Tensor], Tensor], x: Tensor, method: str = "forward") -> bool:
    """Whether `twin`'s own method and `ours` give the same output and gradients, in training and evaluation.

    Each slice of `x` along its first dimension is judged at its own magnitude.
    """
    x = x.detach().requires_grad_()
    leaves = [x, *twin.parameters()]
    expected = ours(x)
    for training in (True, False):
        for part in twin.modules():
            part.training = training
        try:
            found = getattr(type(twin), method)(twin, x)
            if not isinstance(found, Tensor) or found.shape != expected.shape:
                return False
            if not close(found.unbind(), expected.unbind()):
                return False
            grad = random(*expected.shape)
            dx, *dparameters = torch.autograd.grad(found, leaves, grad)
        except Exception:  # Whatever its forward rejects, it does not compute our formula there.
            return False
        our_dx, *our_dparameters = torch.autograd.grad(expected, leaves, grad, retain_graph=True)
        if not close([*dx, *dparameters], [*our_dx, *our_dparameters], _GRADIENT_TOLERANCE):
            return False
    return True


def close(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = _OUTPUT_TOLERANCE) -> bool:
    return all((a - b).norm() <= tolerance * b.norm() for a, b in zip(found, expected, strict=True))
