"""The fusions on a stack of repeated blocks and on its owner, which let each block run as one node."""

import functools
import threading
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fusewire.patching import state
from fusewire.patching.match import layers, libraries
from fusewire.patching.match.blocks import CallKind
from fusewire.patching.planned import MOST_NEW_PLANS, PlanFusion
from fusewire.patching.rewrite import packed
from fusewire.patching.rewrite.packed import PackedPlan
from fusewire.patching.stack_call import StackCall
from fusewire.patching.state import Fusion
from fusewire.runtime.devices import is_capturing
from fusewire.runtime.graphs import Graphs
from fusewire.runtime.guards import needs_formula
from fusewire.runtime.internals import dispatch_modes, saved_tensor_hooks


class _Current(threading.local):
    call: StackCall | None = None


_current = _Current()


class StackFusion(Fusion):
    """On the module whose forward calls the blocks."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        self.blocks, self.graphs = blocks, Graphs()
        # What unpadding, graphs and recomputing did in the last call in training mode.
        self.outcome: dict[str, str] = {}

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not module.training or torch.compiler.is_compiling() or getattr(module, "_is_replica", False):
            return type(module).forward(module, *args, **kwargs)
        options = state.of(module).options
        checkpointed = [
            block for block in self.blocks if block.__dict__.get("gradient_checkpointing") and block.training
        ]
        call = StackCall(module, self.blocks, checkpointed, options, self.graphs, _refusal(checkpointed, options))
        call.makes_masks = getattr(kwargs.get("attention_mask"), "ndim", 0) == 2
        previous, _current.call = _current.call, call
        try:
            call.suspend_checkpoints()
            return type(module).forward(module, *args, **kwargs)
        finally:
            _current.call = previous
            call.resume_checkpoints()
            self.outcome, self.avoided_8_bits = call.outcome(), call.avoided_8_bits


def _refusal(checkpointed: list[Any], options: state.Options) -> str | None:
    """Why no block of this call may run as one node, as far as that is known before the first."""
    if needs_formula() or dispatch_modes() or saved_tensor_hooks(True) or layers.global_hooks():
        return "a transform, a dispatch mode or a hook is watching every operation"
    if is_capturing():
        return "the step is being captured in a graph of the caller's"
    if not torch.backends.cuda.flash_sdp_enabled():
        return "FlashAttention has been switched off"
    functions = {block._gradient_checkpointing_func for block in checkpointed if options.recompute is None}
    if any(getattr(f, "func", None) is not checkpoint or f.keywords.keys() - {"use_reentrant"} for f in functions):
        return "the model checkpoints with a function or with settings of its own"
    return None


class BlockFusion(PlanFusion):
    # The last plan for running as one node, and the kind of call that it is for.
    last: tuple[CallKind, PackedPlan] | None = None
    _new_packed_plans = 0
    _has_run_as_one = False
    # The last step in which it ran as one node.
    whole_step = 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"last": None}

    def packed_plan(self, block: nn.Module, kind: CallKind) -> PackedPlan | str:
        if self.last is None or self.last[0] != kind or not self.last[1].fits(block):
            if (plan := packed.known_plan(block, kind)) is None:
                if self._new_packed_plans == 2 * MOST_NEW_PLANS:
                    return "it changes too often to plan for"
                self._new_packed_plans += 1
                plan = packed.new_plan(block, kind)
            self.last = kind, plan
        return self.last[1].refusal or self.last[1]

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        call: Any = None if torch.compiler.is_compiling() else _current.call
        is_ours = call is not None and module in call.levels
        may_run_as_one = is_ours and call.refusal is None
        if may_run_as_one and (outputs := call.run(module, args, kwargs)) is not None:
            self._has_run_as_one = True
            self.note_call()
            self.whole_step = self.last_step
            return outputs
        if is_ours and call.makes_masks:
            call.mark_padding(args, kwargs)
        if not may_run_as_one:
            if torch.compiler.is_compiling() or not self._has_run_as_one or not is_capturing():
                return super().run(module, *args, **kwargs)
            # The caller's steps before its capture may never have started cuDNN, which cannot start within one.
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
                return super().run(module, *args, **kwargs)
        if module not in call.resume_checkpoints():
            return super().run(module, *args, **kwargs)
        # Its `__call__` has let it pass without the checkpoint that it asks for, which takes no cache.
        keywords = {name: None if libraries.is_cache(type(value)) else value for name, value in kwargs.items()}
        return module._gradient_checkpointing_func(functools.partial(super().run, module, **keywords), *args)
