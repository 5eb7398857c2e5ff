"""Rotary embeddings: any function of one or two tensors and their tables that is proved to be a form of `rope`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusewire.kernels import torch as reference
from fusewire.patching.match import probe, smooth
from fusewire.patching.match.calls import Arguments, CallReader
from fusewire.patching.match.graph import COMPLEX, PIECES, VIEWS, Known, Present, Unreadable, Value, literal, walk
from fusewire.plan.rope_step import Form, HeadLayout, Tables

_OPERATIONS = {"add", "sub", "mul", "neg", "floordiv", "cat", "stack", "repeat_interleave"} | VIEWS | PIECES | COMPLEX
_OPERATIONS |= {"promote_types"}
# Two widths of a head, since a function might have one written into it.
_PROBE_DIMS = (16, 528)
# All odd, where a head and its parts are even. That tells them apart after any view.
_BATCH, _POSITIONS, _HEADS = 3, 5, (7, 9)
# Integers that a call gives by keyword, such as the dimension of the heads.
Keywords = tuple[tuple[str, int], ...]


class Rotation(NamedTuple):
    """While it `holds`: the function's form, or why it has none."""

    holds: Callable[[Any], bool]
    form: Form | str
    # If cos and sin come as one argument, the functions that take each from it.
    parts: tuple[Callable[[Any], Tensor | None], ...]


def is_named_so(name: str) -> bool:
    return not {"rope", "rotary"}.isdisjoint(name.lower().split("_"))


def _part_of_complex(table: Any, part: str) -> Tensor | None:
    return getattr(table, part) if isinstance(table, Tensor) and table.is_complex() else None


def _part_of_pair(tables: Any, part: int) -> Tensor | None:
    return tables[part] if type(tables) in (tuple, list) and len(tables) == 2 else None


_OF_COMPLEX = tuple(functools.partial(_part_of_complex, part=part) for part in ("real", "imag"))
_OF_PAIR = tuple(functools.partial(_part_of_pair, part=part) for part in (0, 1))


@functools.lru_cache(maxsize=256)
def _rotations(function: Any, count: int, keywords: Keywords) -> list[Rotation]:
    return []


def find(function: Any, count: int, keywords: Keywords) -> Rotation:
    """For a call with `count` tensors."""
    known = _rotations(function, count, keywords)
    if not known or not known[0].holds(None):
        reader = CallReader()
        parts: tuple[Any, ...] = ()
        inputs: list[Value] = [Present(reader.variable()) for _ in range(count)]
        try:
            arguments = Arguments(inputs, {name: literal(value) for name, value in keywords})
            reader.inline(Known(reader.constant(function), function), arguments)
            smooth.prove(reader, _OPERATIONS)
            if any(node.op in COMPLEX for node in walk(reader.nodes)):
                parts = _OF_COMPLEX
            elif any(node.op == "unpack" and node.args[0] is inputs[-1] for node in walk(reader.nodes)):
                parts = _OF_PAIR
            with probe.isolated():
                form: Form | str = _Prober(functools.partial(function, **dict(keywords)), count, parts).form()
        except Unreadable as reason:
            form = f"{function.__name__} {reason}"
        known[:] = [Rotation(reader.compiled_guards(), form, parts)]
    return known[0]


def _candidates() -> Iterator[Form]:
    orders = (False, False), (True, True), (True, False)
    for shares_tables, layout, tables, order in itertools.product((False, True), HeadLayout, Tables, orders):
        yield Form(layout, tables, *order, shares_tables)


class _CuttingOnlyHeads(TorchFunctionMode):
    """A bound on the rows, the heads or the positions may lie beyond the probe's, and show only on a larger input."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, cut = getattr(function, "__name__", ""), kwargs or {}, []
        if name in ("split", "narrow"):
            place = 2 if name == "split" else 1
            cut = [args[place] if len(args) > place else kwargs.get("dim", 0)]
        elif name == "__getitem__":
            parts = [part for part in (args[1] if type(args[1]) is tuple else args[1:]) if part is not None]
            first_from_the_end = next((place for place, part in enumerate(parts) if part is ...), len(parts))
            for place, part in enumerate(parts):
                if type(part) is slice and part != slice(None):
                    cut.append(place if place < first_from_the_end else place - len(parts))
        if any(args[0].shape[dim] % 2 and args[0].shape[dim] > 1 for dim in cut):
            raise Unreadable("cuts its tensors elsewhere than within a head")
        return function(*args, **kwargs)


class _Prober:
    def __init__(self, function: Callable[..., Any], count: int, parts: tuple[Any, ...]) -> None:
        self._function, self._rotated = function, count - 2 + bool(parts)
        self._is_complex, self._is_pair = parts is _OF_COMPLEX, parts is _OF_PAIR

    def form(self) -> Form:
        for form in _candidates() if self._rotated in (1, 2) else ():
            if all(self._agrees(form, dim, dim) for dim in _PROBE_DIMS):
                if not self._gives_bfloat16(form, torch.float32 if self._is_complex else torch.bfloat16):
                    raise Unreadable("does not return 16-bit tensors in their own dtype")
                keeps_dtype = self._gives_bfloat16(form, torch.float32)
                is_partial = all(self._agrees(form, dim, dim // 2) for dim in _PROBE_DIMS)
                needs_no_batch = form.layout is not HeadLayout.HEADS_FIRST and all(
                    self._agrees(form._replace(layout=HeadLayout.NO_BATCH), dim, dim // (1 + is_partial))
                    for dim in _PROBE_DIMS
                )
                return form._replace(is_partial=is_partial, keeps_dtype=keeps_dtype, needs_no_batch=needs_no_batch)
        raise Unreadable("rotates neither the two halves of a head nor its neighbouring elements")

    def _gives_bfloat16(self, form: Form, tables: torch.dtype) -> bool:
        *given, cos, sin = self._inputs(form, _PROBE_DIMS[0], _PROBE_DIMS[0])
        try:
            results = self._theirs(*map(Tensor.bfloat16, given), cos.to(tables), sin.to(tables))
        except RuntimeError:
            return False
        return all(y.dtype is torch.bfloat16 for y in results)

    def _theirs(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        tables = [torch.complex(*inputs[-2:])] if self._is_complex else [inputs[-2:]] if self._is_pair else inputs[-2:]
        with _CuttingOnlyHeads():
            found = self._function(*inputs[:-2], *tables)
        return found if self._rotated == 2 and type(found) is tuple else (found,)

    def _inputs(self, form: Form, dim: int, width: int) -> list[Tensor]:
        orders = form.layout.value.split(", ")
        sizes = [{"batch": _BATCH, "heads": heads, "seq": _POSITIONS, "dim": dim} for heads in _HEADS[: self._rotated]]
        table = (
            *(_BATCH, _POSITIONS)[len(orders) == 3 or form.shares_tables :],
            width // 2 if form.tables is Tables.BY_PAIR else width,
        )
        shapes = [[size[name] for name in orders] for size in sizes]
        return [probe.random(*shape) for shape in (*shapes, table, table)]

    def _agrees(self, form: Form, dim: int, width: int) -> bool:
        heads = form.layout.value.split(", ").index("heads")

        def ours(*inputs: Tensor) -> Tensor:
            return torch.cat(form.rotated(reference.rope_fwd, [*inputs[:-2]], *form.kernel_tables(*inputs[-2:])), heads)

        def theirs(*inputs: Tensor) -> Tensor:
            return torch.cat(self._theirs(*inputs), heads)

        return probe.agrees(theirs, ours, *self._inputs(form, dim, width))
