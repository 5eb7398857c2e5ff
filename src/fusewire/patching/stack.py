"""The fusion on the module whose forward calls a stack of repeated blocks."""

import ast
import functools
import threading
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusewire.patching import generation, planned, state, unpadding
from fusewire.patching.decision import Cause, Decision, Outcome, Refusal
from fusewire.patching.generation.decoder import Resources
from fusewire.patching.match import layers, libraries
from fusewire.patching.match.source import forwarded_call
from fusewire.patching.stack_blocks import Blocks
from fusewire.patching.stack_call import StackCall
from fusewire.patching.state import Fusion
from fusewire.plan import segment
from fusewire.runtime import scopes, second_pass
from fusewire.runtime.devices import is_capturing
from fusewire.runtime.graphs import Graphs
from fusewire.runtime.guards import needs_formula
from fusewire.runtime.internals import dispatch_modes, saved_tensor_hooks

_REENTRANT = "use_reentrant"
_UNKNOWN_READER = Refusal("the loss is neither fused nor TRL's, so the caller may read it", Cause.MIGHT_BE_READ)


class StackFusion(Fusion):
    def __init__(self, blocks: list[nn.Module]) -> None:
        self.blocks, self.graphs, self.decoding = Blocks(blocks), Graphs(), Resources()
        # The one thread whose call may use those. A lock would stay taken if Ctrl-C came just after it was.
        self._caller: dict[str, int] = {}
        # That of the call that a report describes.
        self.outcome: Outcome | None = None
        # That of the last call in evaluation mode that was given no cache.
        self.evaluation: Outcome | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StackFusion, ([],), {"blocks": self.blocks}

    def idle(self) -> None:
        """When the model changes its mode."""
        self.blocks.forget()
        self.graphs.idle()

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(module, "_is_replica", False):
            return type(module).forward(module, *args, **kwargs)
        if (rollout := generation.current.rollout) is not None:
            return rollout.run(module, self, functools.partial(self._run, module, args, kwargs), args, kwargs)
        return self._run(module, args, kwargs)

    def why_watched(self) -> str | None:
        """Why no block may run whole now, whatever its call."""
        return _refusal([], state.Options(None, True, (), False))

    def _run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not module.training and not self._serves_evaluation(module, [*args, *kwargs.values()]):
            return type(module).forward(module, *args, **kwargs)
        thread, outer, quantized = threading.get_ident(), planned.current.stack, segment.mode.quantizes
        is_nested = self._caller.get("thread") == thread
        generates = not torch.is_grad_enabled() and libraries.has_cache(kwargs.values())
        is_prefill, calls = getattr(unpadding.current.scoring, "is_prefill", False), list[StackCall]()

        def enter() -> None:
            is_alone = self._caller.setdefault("thread", thread) == thread
            checkpointed = [b for b in self.blocks.modules if b.__dict__.get("gradient_checkpointing") and b.training]
            reason = _refusal(checkpointed, state.of(module).options) if is_alone else "another thread is calling it"
            calls.append(StackCall(module, self.blocks, self.graphs, checkpointed, reason, kwargs))
            planned.current.stack, segment.mode.quantizes = calls[0], quantized and not generates
            calls[0].set_checkpoints(False)

        def leave() -> None:
            planned.current.stack, segment.mode.quantizes = outer, quantized
            for call in calls:
                call.set_checkpoints(True)
                if self.note_call():
                    self.outcome = call.outcome
                if not (module.training or is_prefill) and state.is_reported():
                    self.evaluation = call.outcome
            if not is_nested and self._caller.get("thread") == thread:
                self._caller.clear()

        return scopes.between(enter, lambda: type(module).forward(module, *args, **kwargs), leave)

    def _serves_evaluation(self, module: nn.Module, arguments: list[Any]) -> bool:
        """A call for inference has neither a loss nor a known reader, and runs the model's own loop."""
        if libraries.has_cache(arguments):
            return getattr(unpadding.current.scoring, "is_prefill", False)
        if unpadding.current.scoring is None and not state.of(module).options.unpad:
            self.evaluation = Outcome(Decision(_UNKNOWN_READER, _UNKNOWN_READER), recomputes=False)
            return False
        return True


def _refusal(checkpointed: list[Any], options: state.Options) -> str | None:
    """Why no block of this call may run whole, as far as that is known before the first."""
    if needs_formula() or dispatch_modes() or saved_tensor_hooks(True) or layers.why_watched():
        return "a transform, a mode, a hook or a replaced function is watching every operation"
    if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return "scaled_dot_product_attention has been replaced, as under context parallelism"
    if second_pass.is_checkpointed():
        return "it runs inside a checkpoint of the whole model"
    if is_capturing():
        return "the step is being captured in a graph of the caller's"
    if not torch.backends.cuda.flash_sdp_enabled():
        return "FlashAttention has been switched off"
    functions = {block._gradient_checkpointing_func for block in checkpointed if options.recompute is None}
    if not all(map(_is_torchs_checkpoint, functions)):
        return "the model checkpoints with a function or with settings of its own"
    return None


def _is_torchs_checkpoint(function: Any) -> bool:
    """With its usual settings, and behind any wrappers that only choose among those."""
    if type(function) is functools.partial:
        return not (function.args or function.keywords.keys() - {_REENTRANT}) and _is_torchs_checkpoint(function.func)
    if function is checkpoint or not isinstance(function, FunctionType):
        return function is checkpoint
    if (inner := libraries.checkpoint_behind(function)) is not None:
        return _is_torchs_checkpoint(inner)
    match forwarded_call(function):
        case callee, ast.Call(_, [ast.Starred(ast.Name())], keywords) if callee is not function:
            are_usual = all(
                each.arg in (None, _REENTRANT) and not isinstance(each.value, ast.Call) for each in keywords
            )
            return are_usual and _is_torchs_checkpoint(callee)
    return False
