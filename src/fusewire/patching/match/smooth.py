"""Proving that code is one smooth formula, so that a probe at a few points speaks for all of them."""

from collections.abc import Collection, Iterator

from torch import Tensor, nn

from fusewire.patching.match.graph import CASTS, METADATA, Items, Known, Node, Unreadable, Uses, Value, walk
from fusewire.patching.match.recording import Recording

# They only move values about.
_PLUMBING = {"fetch", "check", "bind", "merge", "tuple", "unpack", "compare", "len", "if"} | CASTS | METADATA


def knowns_in(value: Value) -> Iterator[Known]:
    if isinstance(value, Known):
        yield value
    for item in value.items if isinstance(value, Items) else ():
        yield from knowns_in(item)


def prove(recording: Recording, allowed: Collection[str]) -> None:
    """Raise `Unreadable` unless the nodes use only these operations. Every setting that they read becomes a guard."""
    uses = Uses(recording.nodes)
    for node in walk(recording.nodes):
        if node.op == "code" and node.pure:  # A raise or an assert: the formula is confirmed where it does not.
            continue
        if not node.pure or node.op not in (*allowed, *_PLUMBING) or (node.op == "if" and not _is_harmless(node, uses)):
            what = f"uses {node.op}" if node.pure else "calls or assigns something unknown"
            raise Unreadable("branches on its input" if node.op == "if" else what)
        for known in (known for value in node.args for known in knowns_in(value)):
            if isinstance(known.value, nn.Parameter):
                continue
            if isinstance(known.value, (Tensor, nn.Module, list, dict, set)):
                raise Unreadable(f"reads a {type(known.value).__name__}, which may change in place")
            recording.pin(known)


def _is_harmless(branch: Node, uses: Uses) -> bool:
    """A branch on the input's rank, each of which is probed on its own, or one that only checks or casts."""
    asked = {node.op for node in uses.origins(branch.args[0].code, stop=(*METADATA, "len"))}
    if asked & {"ndim", "dim", "len"} and asked <= {"ndim", "dim", "len", "compare", "fetch"}:
        return True
    roots: dict[str, set[str]] = {}
    for node in walk(node for nodes in branch.branches for node in nodes):
        if node.op in (*CASTS, "merge"):
            roots.setdefault(node.targets[0], set()).update(roots.get(node.args[0].code, {node.args[0].code}))
        elif node.op not in (*METADATA, "fetch", "code", "compare", "getitem", "len", "if"):
            return False
    # The two sides of an `and` merge too. That is judged at the branch which tests it.
    return all(len(found) == 1 or all(node.op == "if" for node in uses.readers[name]) for name, found in roots.items())
