"""Finding fused steps among nodes that no effect separates. A step is a node whose parts are the nodes it replaces."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels.torch.linear import apply
from fusewire.ops.products import MOST_WEIGHTS
from fusewire.patching.match import probe, smooth
from fusewire.patching.match.graph import CASTS, ELEMENTWISE, PIECES, Known, Node, Present, Uses, Value, walk
from fusewire.patching.match.recording import Recording

KINDS = ("gelu", "gelu_tanh", "silu", "quick_gelu")
# From where activations are nearly linear to where they are their limits.
MAGNITUDES = (0.1, 1.0, 3.0, 30.0, 1000.0)
# Operations whose result may be, or may hold, the very tensor that they were given.
_PASSING = {*CASTS, "merge", "tuple", "bind", "unpack", "dropout"}


def is_exposed(name: str, uses: Uses) -> bool:
    """Whether code that is not read can see this tensor. It might hook its gradient, and must then see all of it."""
    return any(
        not node.pure or (node.op in _PASSING and any(is_exposed(target, uses) for target in node.targets))
        for node in uses.readers[name]
        if node.op != "if"
    )


class Matcher:
    """`nodes` are consecutive pure nodes."""

    def __init__(self, nodes: list[Node], uses: Uses, recording: Recording) -> None:
        self.nodes, self._uses, self._recording = list(nodes), uses, recording

    def fused(self, modulates: bool = True) -> list[Node]:
        for op, match in (
            ("linear_module", self._mlp),
            ("mul", self._gate),
            *[("add", self._modulation)] * modulates,
            ("norm_module", self._norm),
            ("linear_module", self._projections),
        ):
            for node in list(self.nodes):
                if node.op == op and node in self.nodes:
                    match(node)
        return self.nodes

    def _replace(self, place: Node, op: str, parts: list[Node], targets: Any, args: Any, detail: Any) -> None:
        parts = [node for node in self.nodes if node in parts]
        fused = Node(op, tuple(targets), "", tuple(args), detail=detail, parts=parts)
        self.nodes = [fused if node is place else node for node in self.nodes if node is place or node not in parts]

    def _feeding(self, value: Value, *ops: str) -> Any:
        """The node that makes this value, if it is one of these and the value has one reader."""
        node = self._uses.producer.get(value.code)
        is_private = len(self._uses.readers[value.code]) == 1
        return node if node is not None and node in self.nodes and node.op in ops and is_private else None

    def _mlp(self, last: Node) -> None:
        hidden, casts = self._past_cast(last)
        origins = list(self._uses.origins(hidden.code, stop=("linear_module", "fetch")))
        firsts = [node for node in self.nodes if node in origins and node.op == "linear_module"]
        between = [node for node in self.nodes if node in origins and node.op not in ("linear_module", "fetch")]
        parts = [*firsts, *between, *walk(casts), last]
        is_closed = all(node in parts or node.op == "fetch" for node in origins)
        if not (between and is_closed and len(firsts) in (1, 2) and firsts[0].args[0].code == firsts[-1].args[0].code):
            return
        found: Any = "matched neither a GELU nor a SwiGLU MLP on a test input"
        if any(node.op == "dropout" for node in between):
            found = "has a dropout between its layers, which has no kernel"
        elif any(
            other not in parts for node in parts[:-1] for name in node.targets for other in self._uses.readers[name]
        ):
            found = "has hidden values that other code reads"
        elif all(node.op in (*ELEMENTWISE, *CASTS, "dtype") or _halves(node, firsts, between) for node in between):
            found = self._activation(firsts, between, hidden) or found
        elif any(node.op in PIECES for node in between):
            found = "splits one layer's output otherwise than in two halves, so its layers are not joined"
        if isinstance(found, str):
            if not any(node.op == "norm_module" for node in between):
                self._recording.notes.setdefault(common_owner(parts), f"its MLP {found}")
            return
        kind, order = found
        self._replace(last, "products", parts, last.targets, firsts[0].args, (kind, [*order, last.detail]))

    def _past_cast(self, last: Node) -> tuple[Value, list[Node]]:
        """A layer's input before a branch that may cast it to the layer's dtype, as in T5, and that branch's nodes.

        A fused step can do without them, since it runs only if all its layers compute in one dtype.
        """
        branch = [node for node in self.nodes if node.op == "if" and last.args[0].code in node.writes()]
        inner = [node for node in walk(branch) if node.op != "fetch"]
        if [node.op for node in inner] != ["if", "dtype", "to", "merge", "merge"]:
            return last.args[0], []
        _, dtype, cast, then, otherwise = inner
        hidden = otherwise.args[0]
        casts: list[Node] = []
        for node in self.nodes[: self.nodes.index(last)]:
            casts += [node] * bool(node.reads() & {hidden.code}.union(*(other.writes() for other in casts)))
        is_harmless = (
            [value.code for value in (*cast.args, *then.args)] == [hidden.code, *dtype.targets, *cast.targets]
            and getattr(dtype.args[0], "source", None) == f"{last.detail.module.source}.weight"
            and all(node.op in ("if", "fetch", "dtype", "compare", "to", "merge") for node in walk(casts))
        )
        return (hidden, casts) if is_harmless else (last.args[0], [])

    def _activation(self, firsts: list[Node], between: list[Node], result: Value) -> tuple[str, list[Any]] | None:
        """Its kind, and the first layers with the gate in front. The nodes are run on test inputs."""
        knowns = [known for node in between for value in node.args for known in smooth.knowns_in(value)]
        if not all(isinstance(known.value, (int, float, str, torch.dtype, type(None))) for known in knowns):
            return None
        scope = self._recording.constants | {known.code: known.value for known in knowns}
        code = compile("\n".join(node.code for node in between), "<fusewire probe>", "exec")

        is_packed = any(node.op == "chunk" for node in between)
        found = [firsts[0].detail._replace(half=half) for half in (0, 1)] if is_packed else [n.detail for n in firsts]

        def theirs(step: int, *inputs: Tensor) -> Tensor:
            outputs = [torch.cat(inputs[::step], -1)] if is_packed else inputs[::step]
            values = {node.targets[0]: x for node, x in zip(firsts, outputs, strict=True)}
            exec(code, scope, values)
            return values[result.code]

        def ours(kind: str) -> Callable[..., Tensor]:
            return lambda gate, up=1.0: apply(kind, gate) * up

        with probe.isolated():
            inputs = [probe.scaled_rows(MAGNITUDES, 64) for _ in found]
            for step in (1, -1)[: len(found)]:
                for kind in KINDS:
                    run = functools.partial(theirs, step)
                    if (
                        probe.agrees(run, ours(kind), *inputs)
                        and run(*(x.bfloat16() for x in inputs)).dtype is torch.bfloat16
                    ):
                        for known in knowns:
                            self._pin_before(known, between[0])
                        return kind, found[::step]
        return None

    def _pin_before(self, known: Known, place: Node) -> None:
        """Guard a setting on entry, and again where it is used."""
        recording, index = self._recording, self.nodes.index(place)
        recorded, recording.nodes, recording.checked = recording.nodes, [], set()
        recording.pin(known)
        self.nodes[index:index], recording.nodes = recording.nodes, recorded

    def _gate(self, product: Node) -> None:
        for first, gate in (product.args, product.args[::-1]) if len(product.args) == 2 else ():
            node = self._feeding(first, "silu", "norm_module")
            is_activation = node is not None and (node.op == "silu" or node.detail[1].kind == "poly_norm")
            origins = self._uses.origins(gate.code, stop=("linear_module",))
            if is_activation and gate.code != first.code and any(other.op == "linear_module" for other in origins):
                self._replace(product, "gate", [node, product], product.targets, (node.args[0], gate), node.detail)
                return

    def _modulation(self, add: Node) -> None:
        """`norm(x) * scale + shift`. Its step checks their shapes."""
        product = self._feeding(add.args[0], "mul") if is_plain_add(add) else None
        if product is None or not _has_two_variables(product):
            return
        norm = self._feeding(product.args[0], "norm_module")
        if not norm or product.args[0].code == product.args[1].code or add.args[0].code == add.args[1].code:
            return
        formula, args = norm.detail[1], (norm.args[0], product.args[1], add.args[1])
        if not ([*norm.detail[0].value.parameters()] or formula.is_gated or len(formula.shape or [0]) > 1):
            self._replace(add, "modulation", [norm, product, add], add.targets, args, norm.detail)

    def _norm(self, norm: Node) -> None:
        if norm.detail[1].kind == "poly_norm":
            return self._replace(norm, "gate", [norm], norm.targets, norm.args, norm.detail)
        if norm.detail[1].is_gated:
            return self._replace(norm, "gated_norm", [norm], norm.targets, norm.args, norm.detail)
        add = self._uses.producer.get(norm.args[0].code)
        if (
            add is None
            or add not in self.nodes
            or not is_plain_add(add)
            or norm.detail[1].axis
            or is_exposed(add.targets[0], self._uses)
        ):
            return self._replace(norm, "norm", [norm], norm.targets, norm.args, norm.detail)
        # The kernel's first input is the branch, on which the dropout acts, and its second is the residual.
        terms = sorted(add.args, key=lambda term: (self._feeding(term, "dropout") is None, -int(term.code[2:])))
        dropout = self._feeding(terms[0], "dropout")
        args = (*terms,) if dropout is None else (dropout.args[0], terms[1], *dropout.args[1:])
        return self._replace(norm, "norm", [dropout, add, norm], (*norm.targets, *add.targets), args, norm.detail)

    def _projections(self, first: Node) -> None:
        siblings = [
            node for node in self.nodes if node.op == "linear_module" and node.args[0].code == first.args[0].code
        ]
        siblings = siblings[:MOST_WEIGHTS]
        targets, details = [node.targets[0] for node in siblings], [node.detail for node in siblings]
        self._replace(first, "products", siblings, targets, first.args, (None, details))


def _halves(node: Node, firsts: list[Node], between: list[Node]) -> bool:
    """Whether the node is part of `gate, up = first(x).chunk(2, -1)`, which holds at any rank and width."""
    if node.op == "unpack":
        return any(other.op == "chunk" and other.targets[0] == node.args[0].code for other in between)
    settings = [value.code if isinstance(value, Known) and value.source is None else None for value in node.args[1:]]
    is_of_first = len(firsts) == 1 and bool(node.args) and node.args[0].code == firsts[0].targets[0]
    return node.op == "chunk" and is_of_first and settings == ["(2)", "(-1)"]


def is_plain_add(node: Node) -> bool:
    """The sum of two variables, and not of a setting or with an `alpha`."""
    return node.op == "add" and _has_two_variables(node)


def _has_two_variables(node: Node) -> bool:
    return len(node.args) == 2 and all(type(term) in (Value, Present) and term.code[:2] == "_v" for term in node.args)


def common_owner(nodes: list[Node]) -> str:
    paths = [node.owner.split(".") for node in nodes]
    depth = next((i for i, names in enumerate(zip(*paths, strict=False)) if len(set(names)) > 1), min(map(len, paths)))
    return ".".join(paths[0][:depth])
