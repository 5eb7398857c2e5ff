"""A language model's call after it has returned: its logits, and its cache, are computed if someone reads them."""

import functools
from collections import UserList
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewire.kernels.torch.gradients import gradients_of
from fusewire.patching import state
from fusewire.patching.loss.late import CHANGED, SHARDED, late
from fusewire.patching.loss.logits import DeferredLogits, HeadCall
from fusewire.patching.match import libraries, sharding
from fusewire.runtime import autocast, randomness, scopes
from fusewire.runtime.internals import forward_gradients_enabled, set_forward_gradients


class Pass(NamedTuple):
    """What one run of the model's forward has left."""

    outputs: Any
    heads: list[HeadCall]
    has_put_off_the_cache: bool


class _LateLayers(UserList[Any]):
    """A cache's layers, which are made when anyone first looks at them."""

    def __init__(self, layers: Any = ()) -> None:
        self._layers = layers

    @functools.cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return list(self._layers() if callable(self._layers) else self._layers)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)


class Repeat:
    """The random numbers and the autocast of a call that is about to begin."""

    def __init__(self, like: Tensor) -> None:
        self._like, self._dtype = like, autocast.active_dtype(like)
        self._states = {g: g.get_state() for g in (torch.default_generator, randomness.generator_of(like))}

    def rewind(self) -> None:
        for generator, random_state in self._states.items():
            generator.set_state(random_state)

    def run(self, call: Callable[[], Any]) -> Any:
        """It leaves the generators, and what a report shows, as it finds them."""
        present = Repeat(self._like)
        with autocast.as_it_was(self._like, self._dtype):
            return scopes.between(self.rewind, lambda: state.unreported(call), present.rewind)


class FinishedCall:
    """`places` is that of the layout, if padding was dropped and must be made up for.

    `again(keeps_padding)` then runs the forward once more, in the modes and with the random numbers of the call.
    """

    def __init__(
        self,
        model: nn.Module,
        heads: list[HeadCall],
        places: Tensor | None,
        again: Callable[[bool], Pass],
        on_read: Callable[[], None],
    ) -> None:
        self._model, self._heads, self._places, self._again, self._on_read = model, heads, places, again, on_read
        self._had_gradients = torch.is_grad_enabled()
        self._was_training = model.training

    def logits(self, deferred: DeferredLogits) -> Tensor:
        call, parameters = deferred.call, list(deferred.call.head.parameters())

        def compute() -> Tensor:
            self._on_read()
            call.check_unchanged()
            if self._places is None:
                return deferred.computed_from(call.hidden)
            padded = self._padded.heads[self._heads.index(call)].hidden
            return deferred.computed_from(call.hidden.where(self._is_real(call.hidden)[..., None], padded))

        def gradients(grad: Tensor) -> Any:
            """For a custom autograd function, whose backward can only reach the inputs that were named in advance."""
            tensors = call.hidden, *parameters
            found = gradients_of(deferred.computed_from, tensors, [t.requires_grad for t in tensors], grad)
            if self._places is not None and found[0] is not None and found[0][~self._is_real(call.hidden)].any():
                raise RuntimeError("a custom autograd function reads the logits of padding: pass unpad=False")
            return found

        return late(compute, deferred.shape, deferred.like(), [call.hidden, *parameters], gradients)

    def complete_router_logits(self, outputs: Any) -> None:
        """They hold zeros where padding was dropped."""

        def compute(index: int, own: Tensor) -> Tensor:
            self._on_read()
            padded = self._padded.outputs[libraries.ROUTER_LOGITS][index]
            return own.where(self._is_real(self._heads[0].hidden).view(*own.shape[:-1], 1).to(own.device), padded)

        if self._places is not None and isinstance(outputs, dict) and outputs.get(libraries.ROUTER_LOGITS):
            outputs[libraries.ROUTER_LOGITS] = tuple(
                late(functools.partial(compute, index, own), own.shape, own, [own], lambda grad: [grad])
                for index, own in enumerate(outputs[libraries.ROUTER_LOGITS])
            )

    def complete_cache(self, cache: Any, was_put_off: bool) -> None:
        """The cache that the model has made unasked holds zeros where padding was dropped, or lacks some layers."""

        def layers() -> Any:
            self._on_read()
            return cache_in(self._padded.outputs).layers

        if was_put_off:
            cache.layers = _LateLayers(layers)
            return

        def compute(index: int, name: str, own: Tensor) -> Tensor:
            self._on_read()
            padded = getattr(cache_in(self._padded.outputs).layers[index], name)
            is_real = self._is_real(self._heads[0].hidden)[:, None, :, None]
            return own.where(is_real[:, :, is_real.shape[2] - own.shape[2] :], padded)

        for index, layer in enumerate(cache.layers) if self._places is not None else ():
            for name in ("keys", "values"):
                if type(own := getattr(layer, name, None)) is Tensor and own.ndim == 4:
                    whole = late(functools.partial(compute, index, name, own), own.shape, own, [own], lambda g: [g])
                    setattr(layer, name, whole)

    def _is_real(self, hidden: Tensor) -> Tensor:
        assert self._places is not None
        return self._places.view(hidden.shape[:2]).to(hidden.device) >= 0

    @functools.cached_property
    def _padded(self) -> Pass:
        """The call with its padding."""
        if any(map(sharding.moves_weights, self._model.modules())):
            raise RuntimeError(SHARDED)
        # Inside a custom autograd function they are off, which the blocks would take for a reentrant checkpoint.
        restore = functools.partial(set_forward_gradients, forward_gradients_enabled())
        return scopes.between(lambda: set_forward_gradients(True), self._repeated_with_padding, restore)

    def _repeated_with_padding(self) -> Pass:
        """An evaluation is repeated as one, also after a return to training."""
        training = [] if self._was_training or not self._model.training else list(self._model.modules())
        training = [module for module in training if module.training]

        def set_mode(is_training: bool) -> None:
            for module in training:
                module.training = is_training

        return scopes.between(lambda: set_mode(False), self._checked_and_repeated, lambda: set_mode(True))

    def _checked_and_repeated(self) -> Pass:
        """Repeating the call as it was shows that nothing has changed."""
        if not self._repeats_itself():
            raise RuntimeError(CHANGED)
        return self._again(True)

    def _repeats_itself(self) -> bool:
        # Without gradients a model may make a cache, or take other kernels.
        with torch.set_grad_enabled(self._had_gradients):
            repeated = self._again(False).heads
        return len(repeated) == len(self._heads) and all(map(_has_same_input, repeated, self._heads))


def cache_in(outputs: Any) -> Any:
    values = outputs.values() if isinstance(outputs, dict) else outputs if isinstance(outputs, tuple) else ()
    return next((value for value in values if libraries.is_cache(type(value))), None)


def _has_same_input(first: HeadCall, second: HeadCall) -> bool:
    """The same kernels have run on both, so they differ by rounding at most."""
    a, b = (call.hidden.detach().float().nan_to_num(0.0, 0.0, 0.0) for call in (first, second))
    return a.shape == b.shape and bool((a - b).norm() <= torch.finfo(first.hidden.dtype).eps / 8 * b.norm() + 1e-30)
