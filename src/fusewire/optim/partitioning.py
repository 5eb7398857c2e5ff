"""Wrappers that split a model between ranks as plain tensors, and what cannot be done under them.

Unlike a DTensor, such a piece does not say which ranks hold the rest, and DeepSpeed steps one piece at a time. So
the whole model's norm is out of reach here. Each wrapper has a way of its own to get it, which a refusal names.
"""

import inspect
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor


class Wrapper(NamedTuple):
    name: str
    # How to clip under it.
    clipping: str
    cuts_tensors: bool


FSDP1 = Wrapper("FullyShardedDataParallel", "call the wrapped model's clip_grad_norm_", True)
_DEEPSPEED = Wrapper("DeepSpeed", "set gradient_clipping in its config", True)
_REDUNDANCY = Wrapper("ZeroRedundancyOptimizer", "call fusewire.optim.clip_grad_norm_(model.parameters(), ...)", False)
_DEEPSPEED_MODULES = ("deepspeed.runtime.zero.", "deepspeed.runtime.bf16_optimizer", "deepspeed.runtime.pipe.")


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_fsdp1(params: Iterable[Tensor]) -> bool:
    return _has_other_ranks() and any("_fsdp_flattened" in param.__dict__ for param in params)


def _callers() -> Iterator[tuple[str, FrameType]]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back


def wrapper_of_this_step(params: Iterable[Tensor]) -> Wrapper | None:
    """Only FSDP1 marks its parameters. The others show only in that they are the ones who call `step`."""
    if is_fsdp1(params):
        for module, frame in _callers():
            if module in ("torch.amp.grad_scaler", "fusewire.amp.scaler"):
                check_scaler(frame.f_locals.get("self"))
        return FSDP1
    for module, _ in _callers():
        if module.startswith(_DEEPSPEED_MODULES):
            return _DEEPSPEED
        if module == "torch.distributed.optim.zero_redundancy_optimizer" and _has_other_ranks():
            return _REDUNDANCY
    return None


def check_scaler(scaler: object) -> None:
    """For a scaler of FSDP1's parameters."""
    if not any(kind.__name__ == "ShardedGradScaler" for kind in type(scaler).__mro__):
        raise ValueError(
            f"under {FSDP1.name}, a GradScaler would let each rank decide alone whether to skip a step:"
            " use torch.distributed.fsdp.sharded_grad_scaler.ShardedGradScaler"
        )


def check_step(wrapper: Wrapper, max_norm: float | None, stable: bool) -> None:
    if max_norm is not None:
        raise ValueError(
            f"max_grad_norm must be None under {wrapper.name}, where each rank would clip by the norm of its own part:"
            f" {wrapper.clipping} instead, or leave the clipping to the trainer"
        )
    if stable and wrapper.cuts_tensors:
        raise ValueError(
            f"StableAdamW needs each tensor's whole gradient, which {wrapper.name} cuts up: use AdamW, or FSDP2"
        )
