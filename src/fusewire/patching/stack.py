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

from fusewire.patching import generation, late_masks, planned, state, unpadding
from fusewire.patching.budgeting import History, Wishes
from fusewire.patching.decision import Cause, Decision, Outcome, Refusal
from fusewire.patching.generation.decoder import Resources
from fusewire.patching.match import layers, libraries
from fusewire.patching.match.source import forwarded_call
from fusewire.patching.stack_blocks import Blocks, is_fused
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
        self.blocks, self.graphs, self.decoding, self.history = Blocks(blocks), Graphs(), Resources(), History()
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
        return _why_watched()

    def _run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not module.training and not self._serves_evaluation(module, [*args, *kwargs.values()]):
            return type(module).forward(module, *args, **kwargs)
        thread, outer, quantized = threading.get_ident(), planned.current.stack, segment.mode.quantizes
        is_nested = self._caller.get("thread") == thread
        generates = not torch.is_grad_enabled() and libraries.has_cache(kwargs.values())
        is_prefill, calls = getattr(unpadding.current.scoring, "is_prefill", False), list[StackCall]()

        def enter() -> None:
            is_alone = self._caller.setdefault("thread", thread) == thread
            wishes, reason = _wishes_of(self.blocks.modules, state.of(module).options)
            reason = (_why_watched() or reason) if is_alone else "another thread is calling it"
            calls.append(StackCall(module, self.blocks, self.graphs, self.history, wishes, reason, kwargs))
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

        def work() -> Any:
            may_run_whole = not calls[0].outcome.decision.whole and all(map(is_fused, self.blocks.modules))
            forward = late_masks.forward_of(type(module)) if may_run_whole else type(module).forward
            return forward(module, *args, **kwargs)

        return scopes.between(enter, work, leave)

    def _serves_evaluation(self, module: nn.Module, arguments: list[Any]) -> bool:
        """A call for inference has neither a loss nor a known reader, and runs the model's own loop."""
        if libraries.has_cache(arguments):
            return getattr(unpadding.current.scoring, "is_prefill", False)
        if unpadding.current.scoring is None and not state.of(module).options.unpad:
            self.evaluation = Outcome(Decision(_UNKNOWN_READER, _UNKNOWN_READER), recomputes=False)
            return False
        return True


def _why_watched() -> str | None:
    """Why no block of any call may run whole now."""
    has_hooks = (hooks := saved_tensor_hooks(True)) is not None and not libraries.moves_saved_tensors_to_host(hooks)
    if needs_formula() or dispatch_modes() or has_hooks or layers.why_watched():
        return "a transform, a mode, a hook or a replaced function is watching every operation"
    if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return "scaled_dot_product_attention has been replaced, as under context parallelism"
    if second_pass.is_inside_a_checkpoint():
        return "it runs inside a checkpoint of the whole model"
    if is_capturing():
        return "the step is being captured in a graph of the caller's"
    if not torch.backends.cuda.flash_sdp_enabled():
        return "FlashAttention has been switched off"
    return None


def _wishes_of(blocks: list[Any], options: state.Options) -> tuple[Wishes, str | None]:
    """What the model and its caller ask for, and why blocks that run whole cannot grant it."""
    checkpointed = [block for block in blocks if vars(block).get("gradient_checkpointing") and block.training]
    functions = {block._gradient_checkpointing_func for block in checkpointed}
    offloads = any(libraries.is_offloaded_checkpoint(getattr(function, "func", None)) for function in functions)
    wishes = Wishes(checkpointed, offloads, saved_tensor_hooks(True) is not None)
    if options.recompute is None and not all(map(_is_torchs_checkpoint, functions)):
        return wishes, "the model checkpoints with a function or with settings of its own"
    return wishes, None


def _is_torchs_checkpoint(function: Any) -> bool:
    """With its usual settings, and behind any wrappers that only choose among those."""
    if type(function) is functools.partial:
        return not (function.args or function.keywords.keys() - {_REENTRANT}) and _is_torchs_checkpoint(function.func)
    if function is checkpoint or not isinstance(function, FunctionType):
        return function is checkpoint
    if libraries.is_offloaded_checkpoint(function):
        return _is_torchs_checkpoint(function.__globals__["checkpoint"])
    if (inner := libraries.checkpoint_behind(function)) is not None:
        return _is_torchs_checkpoint(inner)
    match forwarded_call(function):
        case callee, ast.Call(_, [ast.Starred(ast.Name())], keywords) if callee is not function:
            are_usual = all(
                each.arg in (None, _REENTRANT) and not isinstance(each.value, ast.Call) for each in keywords
            )
            return are_usual and _is_torchs_checkpoint(callee)
    return False
