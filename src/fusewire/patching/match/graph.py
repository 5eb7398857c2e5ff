"""A forward as a list of single operations, each of which assigns variables that nothing else assigns."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

_VARIABLE = re.compile(r"\b_v\d+\b")

# Operations without effects, by the name that torch's function, the tensor's method and the operator share.
ELEMENTWISE = {"add", "sub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "exp", "erf"}
ELEMENTWISE |= {"tanh", "sigmoid", "gelu", "silu"}
REDUCTIONS = {"mean", "sum", "var", "std", "norm", "vector_norm", "layer_norm", "rms_norm"}
# These may return the very tensor that they are given.
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"}
VIEWS = {"view", "reshape", "view_as", "transpose", "permute", "unsqueeze", "squeeze", "flatten", "unflatten", "expand"}
PIECES = {"getitem", "split", "chunk", "unbind", "narrow"}
COMPLEX = {"view_as_complex", "view_as_real"}
METADATA = {"shape", "size", "ndim", "dim", "dtype", "device"}
PURE = ELEMENTWISE | REDUCTIONS | CASTS | VIEWS | PIECES | METADATA | {"cat", "stack", "repeat_interleave", "clone"}
PURE |= COMPLEX | {"bmm", "relu", "clamp", "clip", "abs", "len", "isinstance", "min", "max", "promote_types"}
# More of them, for code that is then run to prove that it keeps its tokens apart.
BY_TOKEN = PURE | {"softmax", "log_softmax", "topk", "argmax", "amax", "gather", "scatter", "masked_fill", "where"}
BY_TOKEN |= {"zeros_like", "ones_like", "linear", "matmul", "normalize", "softplus", "logsigmoid", "log", "expm1"}
BY_TOKEN |= {"bool", "long", "repeat", "expand_as", "reshape_as", "clamp_min", "clamp_max", "minimum", "maximum"}


class Unreadable(Exception):
    """The code does something that the reader cannot follow. The message says what."""


@dataclass(frozen=True, eq=False)
class Value:
    """What an expression stands for. `code` is a variable or a literal."""

    code: str


@dataclass(frozen=True, eq=False)
class Known(Value):
    """An object that is at hand while reading. `source` fetches it again from the module `m0`, for a guard."""

    value: Any
    # None for a literal, which needs no guard.
    source: str | None = None
    # Whether it may be taken to outlast a call that the reader does not see into.
    stable: bool = True
    # For a module or its method: the module's dotted name below `m0`.
    path: str = ""
    # For a method: what it is bound to.
    receiver: "Known | None" = None

    @property
    def again(self) -> str:
        return self.source or self.code


class Present(Value):
    """A value that is not None."""


@dataclass(frozen=True, eq=False)
class Items(Present):
    """A tuple whose length is known."""

    items: tuple[Value, ...]

    @staticmethod
    def of(items: Iterable[Value]) -> "Items":
        items = tuple(items)
        return Items(f"({''.join(f'{item.code}, ' for item in items)})", items)


def literal(value: object) -> Known:
    return Known(repr(value), value)


@dataclass(eq=False)
class Node:
    """One statement. That of an "if" is its test, and that of a fused node is its `parts`."""

    op: str
    targets: tuple[str, ...]
    code: str
    args: tuple[Value, ...] = ()
    # A pure node changes nothing, so it may change places with other pure nodes.
    pure: bool = True
    # The dotted name of the module whose code it comes from.
    owner: str = ""
    detail: Any = None
    branches: tuple[list["Node"], ...] = ()
    parts: list["Node"] = field(default_factory=list)

    def reads(self) -> set[str]:
        inner = [node for nodes in (self.parts, *self.branches) for node in nodes]
        return set(_VARIABLE.findall(self.code)).union(*(node.reads() for node in inner)) - self.writes()

    def writes(self) -> set[str]:
        return set(self.targets).union(*(node.writes() for nodes in (self.parts, *self.branches) for node in nodes))


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for branch in node.branches:
            yield from walk(branch)


class Uses:
    """Which nodes assign each variable, and which read it."""

    def __init__(self, nodes: list[Node]) -> None:
        self.producer: dict[str, Node] = {}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in walk(nodes):
            self.producer.update(dict.fromkeys(node.targets, node))
            for name in set(_VARIABLE.findall(node.code)) - set(node.targets) if node.branches else node.reads():
                self.readers[name].append(node)

    def origins(self, name: str, stop: Iterable[str] = ()) -> Iterator[Node]:
        """The nodes that a variable is computed from, looking no further back than the operations in `stop`."""
        seen, waiting = set(), [name]
        while waiting:
            node = self.producer.get(waiting.pop())
            if node is not None and node not in seen:
                seen.add(node)
                yield node
                waiting += () if node.op in stop else node.reads()


def without_dead_code(nodes: list[Node], live: set[str], keeps_checks: bool = True) -> list[Node]:
    """Drops the pure nodes whose results nothing reads. `live` gains the variables that the others read."""
    kept = []
    for node in reversed(nodes):
        if node.op == "if":
            branches = tuple(without_dead_code(branch, live, keeps_checks) for branch in node.branches)
            node, is_needed = replace(node, branches=branches), any(branches)
        else:
            is_check = keeps_checks and not node.targets
            is_needed = not node.pure or is_check or node.op == "dropout" or not live.isdisjoint(node.targets)
        if is_needed:
            live |= node.reads()
            kept.append(node)
    return kept[::-1]
