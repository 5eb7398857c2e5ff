"""The fusions on a language model's head and loss.

The model's own forward runs, so its shifting, scaling and averaging stay its own. Only the head's call is put
off: it returns `DeferredLogits`, and runs when they meet a cross-entropy.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewire.ops.arguments import cast_input
from fusewire.patching import state, unpadding
from fusewire.patching.loss import evaluation
from fusewire.patching.loss.finished import FinishedCall, Pass, Repeat, cache_in
from fusewire.patching.loss.labelled import LabelCount
from fusewire.patching.loss.late import CHANGED
from fusewire.patching.loss.logits import DeferredLogits, HeadCall
from fusewire.patching.match import layers, libraries, sharding
from fusewire.patching.state import Fusion
from fusewire.patching.unpadding import Scoring
from fusewire.runtime import scopes
from fusewire.runtime.backends import KERNEL_DTYPES
from fusewire.runtime.guards import is_plain, is_recorded

HEAD = "is a loss's head"
# The tokens, the mask and the positions.
_PLAIN_POSITIONS = 3
_READS_LOGITS = "its forward does more with the logits than a cross-entropy"
_MISALIGNED = "its loss does not take each position's label where a language model's does"


class _Deferral(NamedTuple):
    """The head whose calls are put off, autograd's modes in the model's call, and how each call is recorded."""

    head: Any
    modes: tuple[Any, ...]
    record: Callable[[Tensor], HeadCall]


class _Current(threading.local):
    def __init__(self) -> None:
        self.deferral: _Deferral | None = None


_current = _Current()


class _PaddingIsRead(BaseException):
    """Ends a call that has dropped padding which it then needs. The model's own code must not catch it."""


class LossFusion(Fusion):
    label = "linear_cross_entropy"
    unused = "its forward was not called in the last step: the trainer, as TRL does, computes the loss in its own way"
    # What became of the loss in the last call in evaluation mode that had labels or no cache.
    evaluation: str | None = None
    # The forward and the loss function that were found to take each position's label where it was expected.
    _aligned: tuple[Any, ...] = ()
    # The decoders of translation models leave the shifting of labels to their caller.
    _keeps_labels_in_place = False

    def __init__(self, path: list[str], labels: str, position: int, builds_criterion: bool) -> None:
        self.builds_criterion = builds_criterion
        self.path = path
        self.labels = labels
        self.position = position
        # By the model's `training` flag, how the padded positions have been read, by the model or by its caller.
        self._why_seen: dict[bool, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_aligned": ()}

    def _chain(self, module: Any) -> list[Any]:
        """The modules from the model's child down to its head."""
        chain = []
        for name in self.path:
            chain.append(module := None if module is None else module._modules.get(name))
        return chain

    def _refusal(self, module: nn.Module, labels: Any) -> str | None:
        if labels is None:
            return "the loss is fused only in a call with labels"
        if isinstance(labels, Tensor) and labels.is_meta:
            return "it runs on the meta device"
        if self.builds_criterion and torch.compiler.is_compiling():
            return "torch.compile takes the stand-in for a tensor, in a CrossEntropyLoss that forward makes"
        if getattr(module, "_is_replica", False):
            return "DataParallel gathers the logits"
        if vars(module).get("_loss_function") is not None:
            return "it has been given a loss function of its own"
        *between, head = self._chain(module)
        if head is None or not layers.is_linear(head) or "_call_impl" not in getattr(state.of(head), "fusions", ()):
            return f"{'.'.join(self.path)} has been replaced by a {type(head).__name__}"
        if (reason := layers.why_watched()) is not None:
            return reason
        wrappers = (wrapper for wrapper in between if "original_module" in wrapper._modules)
        if any(wrapper.disable_adapters or wrapper.active_adapters != self.path[-1:] for wrapper in wrappers):
            return "PEFT runs another copy of its head"
        for name, child in zip(self.path, (*between, head), strict=True):
            reason = layers.hindrance(child)
            if reason not in (None, HEAD) and not (child is head and _has_only_blind_hooks(head)):
                return f"{name} {reason}"
        return None

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.position] if self.position < len(args) else kwargs.get(self.labels)
        refusal, mode = self._refusal(module, labels), module.training
        if not mode and labels is not None:
            refusal = refusal or evaluation.refusal(module, labels, (*args, *kwargs.values()))
        if not mode and (labels is not None or not libraries.has_cache((*args, *kwargs.values()))):
            self._note_evaluation(refusal)
        self.note_call(refusal)
        if refusal is not None:
            return type(module).forward(module, *args, **kwargs)
        if torch.compiler.is_compiling():
            return self._compiled(module, args, kwargs)
        if not isinstance(labels, Tensor) or is_recorded():
            # A tracer or a capture cannot follow a late tensor either.
            return self._forward(module, args, kwargs, labels, "every operation is being watched")[0].outputs
        repeat = Repeat(labels)
        # Positional arguments may ask for anything.
        why_seen = "it is given positional arguments" if len(args) > _PLAIN_POSITIONS else None
        why_seen = self._why_seen.get(mode, why_seen)
        while True:
            try:
                call, places = self._forward(module, args, kwargs, labels, why_seen)
                break
            except _PaddingIsRead as reason:
                repeat.rewind()
                if reason.args == (_MISALIGNED,) and not self._keeps_labels_in_place:
                    self._keeps_labels_in_place = True
                else:
                    why_seen = self._why_seen[mode] = str(reason)

        if places is not None or call.has_put_off_the_cache:
            args, kwargs = tuple(map(_kept, args)), {name: _kept(value) for name, value in kwargs.items()}
            labels = args[self.position] if self.position < len(args) else kwargs[self.labels]

        def again(keeps_padding: bool) -> Pass:
            if state.of(module) is None:  # It has been unpatched.
                raise RuntimeError(CHANGED)
            return repeat.run(
                lambda: self._forward(module, args, kwargs, labels, "it is read" if keeps_padding else None)
            )[0]

        finished = FinishedCall(module, call.heads, places, again, functools.partial(self._note_read, mode))
        if (cache := cache_in(call.outputs)) is not None:
            finished.complete_cache(cache, call.has_put_off_the_cache)
        finished.complete_router_logits(call.outputs)
        return _settled(call.outputs, finished.logits)

    def _note_read(self, mode: bool) -> None:
        self._why_seen.setdefault(mode, "an earlier call's logits or cache were read; unpad=True drops it anyway")

    def _note_evaluation(self, refusal: str | None) -> None:
        if not torch.compiler.is_compiling() and state.is_reported():
            self.evaluation = "fused" if refusal is None else f"not fused: {refusal}"

    def _compiled(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The compiler cannot make a tensor that is computed late, so the caller gets the stand-in itself."""
        head, heads, previous = self._chain(module)[-1], [], _current.deferral

        def record(hidden: Tensor) -> HeadCall:
            heads.append(call := HeadCall(head, hidden, None))
            return call

        _current.deferral = _Deferral(head, unpadding.autograd_modes(), record)
        try:
            outputs = _settled(type(module).forward(module, *args, **kwargs), lambda logits: logits)
        finally:
            _current.deferral = previous
        for call in heads:
            call.close()
        return outputs

    def _forward(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Any, why_seen: str | None
    ) -> tuple[Pass, Tensor | None]:
        """One run of the model's forward, and the `places` of its layout if it has dropped padding unasked."""
        head, unpad, modes = self._chain(module)[-1], state.of(module).options.unpad, unpadding.autograd_modes()
        scoring = Scoring(module, labels, kwargs, modes, why_seen, True, self._keeps_labels_in_place)
        count = None if unpad is False else LabelCount(module, kwargs.get("shift_labels"), labels)
        heads: list[HeadCall] = []

        def need_padding(reason: str = _READS_LOGITS) -> None:
            if unpad is None and scoring.places is not None:
                raise _PaddingIsRead(reason)

        def check_targets(targets: Tensor, moved: Callable[[Tensor], Tensor]) -> None:
            if unpad is None and scoring.places is not None and not self._are_expected(scoring, targets, moved):
                need_padding(_MISALIGNED)

        def record(hidden: Tensor) -> HeadCall:
            if scoring.places is not None and hidden.shape[:-1].numel() != len(scoring.places):
                need_padding("its head does not read the positions one by one")
            heads.append(HeadCall(head, hidden, count, check_targets, need_padding))
            return heads[-1]

        forward = functools.partial(type(module).forward, module, *args, **kwargs)
        forward = functools.partial(scopes.with_attribute, unpadding.current, "scoring", scoring, forward)
        try:
            outputs = scopes.with_attribute(_current, "deferral", _Deferral(head, modes, record), forward)
            if not heads or any(call.is_computed or not call.is_fused for call in heads):
                need_padding()
                self.note_call(_READS_LOGITS)
                if not module.training:
                    self._note_evaluation(_READS_LOGITS)
            outputs = _settled(outputs, lambda logits: logits)
        finally:
            for call in heads:
                call.close()
        return Pass(outputs, heads, scoring.has_put_off_the_cache), scoring.places if unpad is None else None

    def _are_expected(self, scoring: Scoring, targets: Tensor, moved: Callable[[Tensor], Tensor]) -> bool:
        """On a GPU, looking makes the host wait. So there the same code is trusted after one batch with labels."""
        model = scoring.model
        code = type(model).forward, model.loss_function, model.training, "shift_labels" in scoring.keywords
        if targets.is_cuda and code == self._aligned:
            return True
        expected: Any = scoring.targets()
        if not torch.equal(moved(expected[..., None])[..., 0].to(targets.device), targets):
            return False
        self._aligned = code if (targets != unpadding.IGNORED).any() else ()
        return True


def _kept(value: Any) -> Any:
    """The caller may edit its tokens, masks and labels in place before it reads the logits."""
    return value.clone() if type(value) is Tensor and value.ndim == 2 and not value.is_floating_point() else value


def _has_only_blind_hooks(head: nn.Module) -> bool:
    """Those that gather its weights or pause offloading, and do not look at the logits."""
    has_any = sharding.moves_weights(head) or bool(head._forward_pre_hooks)
    return has_any and not sharding.has_users_hooks(head) and not state.has_foreign_forward(head)


def _settled(value: Any, later: Callable[[DeferredLogits], Any]) -> Any:
    """The model's outputs, with the real logits or with `later` of their stand-in."""
    if isinstance(value, DeferredLogits):
        return later(value) if value.can_wait else value.real_logits()
    if isinstance(value, (tuple, list)):
        items = [_settled(item, later) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif isinstance(value, MutableMapping):
        for key, item in list(value.items()):
            if (new := _settled(item, later)) is not item:
                value[key] = new
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _settled(getattr(value, field.name), later))
    return value


def _deferred(head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DeferredLogits | None:
    deferral = _current.deferral
    if kwargs or deferral is None or deferral.head is not head or deferral.modes != unpadding.autograd_modes():
        return None
    if len(args) != 1 or not is_plain(args[0]) or args[0].dtype not in KERNEL_DTYPES or args[0].is_nested:
        return None
    hidden = cast_input(args[0])  # Now, as the layer would.
    return DeferredLogits(deferral.record(hidden), hidden, layers.features_of(head)[0], hidden.dtype)


class HeadFusion(Fusion):
    label = "head of a fused loss"

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.note_call()
        # `torch.compile` comes here without passing `_call_impl`.
        if (logits := _deferred(module, args, kwargs)) is not None:
            return logits
        loss = kwargs.pop("fusewire_loss", None)
        if loss is None:
            return type(module).forward(module, *args, **kwargs)
        hidden: Tensor = args[0]
        value = loss(hidden, module.weight.t() if layers.is_transposed(module) else module.weight, module.bias)
        # FSDP2 rounds a module's real outputs to its `output_dtype`, where a sum of losses would overflow.
        return value.to(torch.complex64) if sharding.is_fsdp2(module) else value


class HeadCallFusion(Fusion):
    """Puts the call off ahead of the head's hooks, so that FSDP2 sees one call, and not two."""

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        logits = _deferred(module, args, kwargs)
        return type(module)._call_impl(module, *args, **kwargs) if logits is None else logits
