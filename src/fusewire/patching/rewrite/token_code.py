"""The code between a block's fused steps, restated for packed rows: as views, as splits, or as compiled functions."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewire.patching.match import probe, token_axes
from fusewire.patching.match.blocks import Refused
from fusewire.patching.match.graph import PIECES, Node, Uses, Value, literal
from fusewire.patching.match.recording import Recording
from fusewire.patching.match.token_axes import BATCH, axis_of, counts_tokens
from fusewire.patching.match.tokens import TokenProof
from fusewire.patching.rewrite.code import Writer, as_tuple
from fusewire.plan.code_step import Code

_RESHAPES = ("view", "reshape", "flatten", "unflatten", "contiguous")


class CodeCall(NamedTuple):
    """The detail of a node of the kind "code"."""

    code: Code
    # The variables of the weights that it takes after the node's arguments.
    weights: tuple[str, ...]


class Restater:
    """Every setting that it writes into a step becomes a guard."""

    def __init__(self, recording: Recording, proof: TokenProof, uses: Uses) -> None:
        self._recording, self._proof, self._uses, self._values = recording, proof, uses, proof.values

    def steps(self, results: Collection[str]) -> list[Node]:
        steps: list[Node] = []
        splits = self._splits()
        for node in self._proof.order:
            group = steps[-1] if steps and steps[-1].op == "code" else None
            if node not in self._proof.code:
                steps.append(node)
            elif node in splits:
                self._pin(node.reads(), node)
                steps += [splits[node]] * (splits[node] not in steps)
            elif not (group and node.reads() & group.writes()) and (view := self._view(node)) is not None:
                self._pin(node.reads(), node)
                steps.append(view)
            elif group is not None:
                group.parts.append(node)
            else:
                steps.append(Node("code", (), "", parts=[node]))
        live = set(results)
        for place, step in reversed(list(enumerate(steps))):
            steps[place] = self._compiled(step.parts, live) if step.op == "code" else step
            live |= steps[place].reads()
        return [step for step in steps if step.targets]

    def _view(self, node: Node) -> Node | None:
        x, y = (self._values.get(name) for name in (node.args[0].code, node.targets[0])) if node.args else (None, None)
        if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.dtype is y.dtype):
            return None
        if node.op in _RESHAPES and node.args[0].code in self._proof.computed:
            op, sizes = "reshape", [1 if size == BATCH else -1 if counts_tokens(size) else size for size in y.shape]
        elif node.op in ("transpose", "permute") and x.ndim == 4 and _lie_alike(y, x.transpose(1, 2)):
            op, sizes = "transpose", [1, 2]
        else:
            return None
        return Node(op, node.targets, node.args[0].code, (node.args[0], *map(literal, sizes)))

    def _splits(self) -> dict[Node, Node]:
        """For the nodes that cut a tensor's last axis into pieces without a gap or an overlap, one node for all."""
        cuts: dict[str, list[Node]] = defaultdict(list)
        sources: dict[str, str] = {}
        for node in self._proof.order:
            if node in self._proof.code and node.op in (*PIECES, "unpack") and node.args:
                source = sources.get(node.args[0].code, node.args[0].code)
                cuts[source].append(node)
                sources |= {name: source for name in node.targets if not isinstance(self._values[name], Tensor)}
        found: dict[Node, Node] = {}
        for source, nodes in cuts.items():
            x, names = self._values.get(source), [name for node in nodes for name in node.targets]
            pieces = {name: self._values[name] for name in names if name not in sources}
            readers = {reader for name in names if name in sources for reader in self._uses.readers[name]}
            if isinstance(x, Tensor) and readers <= set(nodes) and _tile(x, list(pieces.values())):
                names = sorted(pieces, key=lambda name: pieces[name].storage_offset())
                widths = tuple(pieces[name].shape[-1] for name in names)
                found |= dict.fromkeys(nodes, Node("split", tuple(names), source, (Value(source),), detail=widths))
        return found

    def _compiled(self, nodes: list[Node], live: set[str]) -> Node:
        proof, lines, inputs, weights, known = self._proof, list[str](), list[str](), list[str](), set[str]()

        def write(node: Node) -> None:
            for name in sorted(node.reads()):
                if name in known:
                    continue
                known.add(name)
                if name in proof.computed or name in proof.tables:
                    inputs.append(name)
                elif name in proof.repeated:
                    write(proof.repeated[name])
                elif isinstance(value := self._values[name], Tensor):
                    weights.append(name)
                else:
                    self._pin({name}, node)
                    code = token_axes.packed_code(value, "tokens") if counts_tokens(value) else None
                    lines.append(f"{name} = {code or self._recording.constant(value)}")
            known.update(node.targets)
            # A fused step may lay its result out otherwise than the model does.
            is_reshape = node.op == "view" and self._view(node) is not None
            lines.append(node.code.replace(".view(", ".reshape(", 1) if is_reshape else node.code)

        for node in nodes:
            write(node)
        outputs = [name for node in nodes for name in node.targets if name in live]
        if any(axis_of(self._values[name]) is None for name in (*inputs, *outputs)):
            raise Refused("keeps a tuple of tensors across a fused step", nodes[0].owner)
        body = Node("return", (), "\n".join([*lines, f"return {as_tuple(outputs)}"]), pure=False)
        function = Writer(self._recording).compiled(", ".join(["tokens", *inputs, *weights]), [body], nodes[0].owner)
        rows: Any = [tuple(token_axes.rows_of(self._values[name]) for name in names) for names in (inputs, outputs)]
        call = CodeCall(Code(function, *rows), tuple(weights))
        if not _is_finite_at_zero(call.code, [self._values[name] for name in (*inputs, *weights)]):
            raise Refused("is not finite on a row of zeros, which stands where there is no token", nodes[0].owner)
        return Node("code", tuple(outputs), " ".join(inputs), tuple(map(Value, inputs)), detail=call)

    def _pin(self, names: set[str], reader: Node) -> None:
        for name in names - self._proof.computed:
            for origin in self._uses.origins(name, stop=("fetch", "shape", "size", "ndim", "dim")):
                if (known := self._recording.fetched.get(origin.targets[0])) is None:
                    continue
                if isinstance(known.value, (Tensor, nn.Module, list, dict, set)):
                    raise Refused(f"reads a {type(known.value).__name__}, which may change in place", reader.owner)
                self._recording.pin(known)


def _is_finite_at_zero(code: Code, likes: list[Tensor]) -> bool:
    """Such a row's gradient is zero, but an infinite slope would make that NaN, and add it to the weights'."""
    with probe.isolated():
        given = [torch.zeros(rows.shape, dtype=x.dtype) for rows, x in zip(code.inputs, likes, strict=False)]
        given += [torch.tensor(x.is_floating_point(), dtype=x.dtype).expand(x.shape) for x in likes[len(given) :]]
        leaves = [x.requires_grad_() for x in given if x.is_floating_point()]
        try:
            results = [y for y in code.function(1, *given) if y.requires_grad]
            slopes = torch.autograd.grad([y.sum() for y in results], leaves, allow_unused=True) if results else ()
        except (RuntimeError, LookupError):
            return False
        return all(x is None or x.isfinite().all() for x in (*results, *slopes))


def _lie_alike(x: Tensor, y: Tensor) -> bool:
    return (x.shape, x.stride()) == (y.shape, y.stride())


def _tile(x: Tensor, pieces: list[Tensor]) -> bool:
    if not pieces or x.stride(-1) != 1 or any((y.shape[:-1], y.stride()) != (x.shape[:-1], x.stride()) for y in pieces):
        return False
    end = x.storage_offset()
    for y in sorted(pieces, key=Tensor.storage_offset):  # type: ignore[arg-type]
        if y.storage_offset() != end:
            return False
        end += y.shape[-1]
    return end - x.storage_offset() == x.shape[-1]
