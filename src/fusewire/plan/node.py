"""A chain of programs as one autograd node. The first output of each is the first input of the next."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire import kernels
from fusewire.kernels.torch.gradients import gradients_of
from fusewire.ops.operator import take_saved
from fusewire.plan import clock
from fusewire.plan.program import Kept, Stage
from fusewire.runtime import autocast, randomness, warmup
from fusewire.runtime.guards import needs_reference_backward
from fusewire.runtime.internals import without_saved_tensor_hooks
from fusewire.runtime.tensors import Tensors, in_dtype, with_true_signs

Chain = Sequence[Stage]


def run(chain: Chain, tensors: Sequence[Any]) -> Sequence[Any]:
    """`tensors` are the first input, then each program's other ones. The outputs are arranged likewise."""
    if chain[-1].level is not None:
        return _apply(chain, *tensors)
    with torch.no_grad():
        return forward(chain, tensors)[0]


def forward(chain: Chain, tensors: Sequence[Any]) -> tuple[list[Any], list[Kept]]:
    x, start = tensors[0], 1
    others: list[Any] = []
    all_kept: list[Kept] = []
    with autocast.disabled(x):
        for stage in chain:
            end = start + len(stage.bound.program.inputs) - 1
            (x, *rest), kept = stage.forward((x, *tensors[start:end]))
            start, others = end, others + rest
            all_kept.append(kept)
    return [x, *others], all_kept


def backward(chain: Chain, all_kept: list[Kept], grads: Sequence[Any], last_use: bool) -> list[Tensor | None]:
    """It empties `all_kept`. At least one gradient must be given."""
    backend = kernels.load("reference" if needs_reference_backward(grads) else chain[0].bound.backend)
    dx, *others = grads
    found: list[Tensor | None] = []
    with autocast.disabled(next(grad for grad in grads if grad is not None)):
        for stage in reversed(chain):
            program, kept = stage.bound.program, all_kept.pop()
            given = [dx, *reversed([others.pop() for _ in program.outputs[1:]])]
            if stage.level is None or all(grad is None for grad in given):
                dx, *rest = [None] * len(program.inputs)
            else:
                dx, *rest = stage.backward(backend, kept, given, last_use)
            dx, found = in_dtype(dx, stage.bound.metas[program.inputs[0]].dtype), rest + found
    return [dx, *found]


def rehearse(stage: Stage, tensors: Sequence[Any]) -> None:
    """Before a program's first call in these dtypes, start compiling the kernels of forward and of backward."""
    bound, program = stage.bound, stage.bound.program
    bound.rehearsed.add(stage.level)
    dtypes = [meta and meta.dtype for meta in bound.metas]
    rows = stage.layout and (stage.layout.rows is None, stage.layout.sharing is None)
    kind = stage.level, rows, *dtypes, *bound.needs, *bound.precisions
    if kind in program.rehearsed or stage.children or not kernels.load(bound.backend).COMPILES:
        return
    program.rehearsed.add(kind)

    def both_ways() -> None:
        outputs, kept = forward([stage], [tensors[0].to(dtypes[program.inputs[0]]), *tensors[1:]])
        grads = [
            y if bound.needs[r] else None for r, y in zip(program.outputs[: program.results], outputs, strict=False)
        ]
        if any(grad is not None for grad in grads):
            backward([stage], kept, grads + [None] * (len(outputs) - len(grads)), False)

    warmup.rehearse(tensors[0].device, both_ways)


def constants_among(chain: Chain, outputs: Sequence[Any]) -> list[Tensor]:
    """The outputs that need no gradient."""
    last = chain[-1].bound
    needs = [last.needs[last.program.outputs[0]]]
    needs += [stage.bound.needs[register] for stage in chain for register in stage.bound.program.outputs[1:]]
    return [y for y, is_needed in zip(outputs, needs, strict=True) if not is_needed and y is not None]


def higher_order_gradients(
    chain: Chain, tensors: Sequence[Any], random_state: Tensor | None, grads: Sequence[Any]
) -> Tensors:
    """For a backward that is itself differentiated or batched, the blocks run again as ordinary operators."""

    def joined_outputs(x: Tensor, *others: Tensor | None) -> Tensor:
        outputs: list[Tensor] = []
        for stage in chain:
            count = len(stage.bound.program.inputs) - 1
            x, *rest = stage.differentiable((x, *others[:count]))
            outputs, others = outputs + rest, others[count:]
        return torch.cat([y.flatten() for y, grad in zip([x, *outputs], grads, strict=True) if grad is not None])

    needs = [chain[0].bound.needs[chain[0].bound.program.inputs[0]]]
    needs += [stage.bound.needs[register] for stage in chain for register in stage.bound.program.inputs[1:]]
    joined = torch.cat([grad.reshape(-1) for grad in grads if grad is not None])
    with autocast.disabled(tensors[0]), randomness.drawing_from(random_state, tensors[0]):
        return gradients_of(joined_outputs, tensors, needs, joined)


class FusedProgram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, *tensors: Tensor | None) -> Tensors:
        is_block = chain[0].layout is not None
        ctx.random_state = randomness.generator_of(tensors[0]).get_state() if is_block else None  # type: ignore[arg-type]
        outputs, all_kept = forward(chain, tensors)
        flat = [tensors[0] if is_block else None]
        # For each stage, the count of its values, and each record's class with the count of its fields.
        ctx.kernels, ctx.chain, ctx.outline = chain[0].bound.backend, chain, []
        for values, saved in all_kept:
            records = [() if record is None else tuple(record) for record in saved]
            flat += itertools.chain(values, *records)
            ctx.outline.append((len(values), list(zip(map(type, saved), map(len, records), strict=True))))
        ctx.save_for_backward(*flat)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*constants_among(chain, outputs))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        clock.note_backward()
        flat, last_use = take_saved(ctx)
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        each = iter(flat)
        x = next(each)
        all_kept = [
            Kept(list(itertools.islice(each, count)), [kind(*itertools.islice(each, n)) for kind, n in records])
            for count, records in ctx.outline
        ]
        flat.clear()
        if x is not None and needs_reference_backward(grads):
            stages = zip(ctx.chain, all_kept, strict=True)
            held = [value for stage, kept in stages for value in kept.values[: len(stage.bound.program.held)]]
            return None, *higher_order_gradients(ctx.chain, [x, *held], ctx.random_state, grads)
        del x
        given, last_use = with_true_signs(grads), last_use and not torch.is_grad_enabled()
        # A trainer's hooks may still be on, and would take the small graphs of a second pass for a new forward.
        return None, *without_saved_tensor_hooks(lambda: backward(ctx.chain, all_kept, given, last_use))


# `Function.apply` only adds torch.func support, for which the model's own code runs.
_apply = super(torch.autograd.Function, FusedProgram).apply  # type: ignore[misc]
