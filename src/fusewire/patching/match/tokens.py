"""Proving that a block treats each token on its own, outside the steps that are told where sequences begin.

Its code is run on the tensors of `token_axes`. A fused step is judged by its kind, and other code by its operators.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.patching.match import layers, sharding, token_axes
from fusewire.patching.match.blocks import Overwrites, Refused
from fusewire.patching.match.graph import BY_TOKEN, CASTS, PIECES, VIEWS, Node, Uses, walk
from fusewire.patching.match.patterns import is_plain_add
from fusewire.patching.match.recording import Recording
from fusewire.patching.match.token_axes import BATCH, LENGTH, axis_of, counts_tokens, tensor
from fusewire.plan.rope_step import HeadLayout

_SIZES = {"shape", "size", "ndim", "dim"}
# Any other arithmetic on the batch size or the length would not hold for packed rows.
_ON_SIZES = {"tuple", "unpack", "getitem", "len", "mul"}
_OPERATORS = (BY_TOKEN | {"operator", "compare", "floordiv", "tuple", "unpack"}) - {"isinstance", "len"}
_ALIASING = {*CASTS, *VIEWS, *PIECES, "unpack", "tuple", "merge", "dropout"}
_ERRORS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError, ZeroDivisionError)


class TokenProof:
    """`steps` are the fused nodes that compute on the hidden states, and `code` the other nodes that do.

    `order` has both. `others` read none of their results. `multiplications` counts those of one token's products.
    """

    @torch.inference_mode(False)  # In that mode the proof would see `linear` whole, and not as the operators it knows.
    def __init__(self, recording: Recording, module: Any, hidden: str, width: int, nodes: list[Node]) -> None:
        self._recording, self.hidden = recording, hidden
        self.order: list[Node] = []
        self.code: set[Node] = set()
        self.others: list[Node] = []
        self.multiplications, self.has_adapters = 0, False
        self.values: dict[str, Any] = {"m0": module, hidden: tensor(BATCH, LENGTH, width)}
        self.computed = {hidden}
        # The call's other tensors that have a row for each token, with the axis of their length.
        self.tables: dict[str, int] = {}
        # By their variables, the nodes for dtypes and for what follows from weights alone. Each reader repeats them.
        self.repeated: dict[str, Node] = {}
        # What is known only from a computed tensor, and so not when the block is called.
        self.inner: set[str] = set()
        for node in nodes:
            self._place(node)

    def is_like_input(self, name: str) -> bool:
        is_new = name in self.computed - {self.hidden}
        return is_new and getattr(self.values[name], "shape", None) == self.values[self.hidden].shape

    def _place(self, node: Node) -> None:
        if self._is_passed_check(node):
            return None
        if node.op in (*_SIZES, "dtype", "device") or not node.reads() & self.computed:
            return self._place_setting(node)
        if (results := self._results(node)) is not None:
            self.values |= zip(node.targets, results, strict=True)
        elif node.op == "gate" and node.detail is None:
            for part in node.parts:
                self._place(part)
            return None
        else:
            self._prove(node)
            self.code.add(node)
        self.computed.update(node.targets)
        return self.order.append(node)

    def _is_passed_check(self, node: Node) -> bool:
        """A branch that would only raise, on a width that is known."""
        if node.op != "if" or type(test := self.values.get(node.code)) is not bool or node.branches[not test]:
            return False
        return all(other.op in ("code", "fetch") for other in walk(node.branches[test]))

    def _place_setting(self, node: Node) -> None:
        """A node that reads no token's values. What cannot be worked out here stays unknown."""
        reads = node.reads()
        if reads & (self.inner | self.computed - {self.hidden}):
            self.inner |= node.writes()
            if node.op not in (*_OPERATORS, "len"):
                raise Refused("branches on the shape or the dtype of what it computes", _owner(node))
        else:
            self.others.append(node)
        if node.op not in (*_OPERATORS, "fetch", "len") or not reads <= self.values.keys():
            return
        given = [self.values[name] for name in reads]
        joins_tuples = node.op == "add" and any(isinstance(value, tuple) for value in given)
        if counts_tokens(given) and node.op not in _ON_SIZES and not joins_tuples:
            return
        found = {name: self.values[name] for name in (*reads, "m0")}
        with contextlib.suppress(*_ERRORS, token_axes.MixesTokens):
            exec(node.code, self._recording.constants, found)
            results = {name: _without_values(found[name]) for name in node.targets}
            if node.op == "mul" and counts_tokens(given) and not counts_tokens(list(results.values())):
                return  # A float would no longer show that it follows from the batch.
            has_tensors = any(True for _ in token_axes.tensors_in(list(results.values())))
            if node.op in ("dtype", "device") or (node.op != "fetch" and has_tensors and not counts_tokens(given)):
                self.repeated |= dict.fromkeys(node.targets, node)
            elif node.op not in ("fetch", *_SIZES) and (has_tensors or reads & self.repeated.keys()):
                return
            self.values |= results

    def _prove(self, node: Node) -> None:
        refusal = Refused(f"has an operation that is not known to keep its tokens apart ({node.op})", _owner(node))
        if node.op not in _OPERATORS:
            raise refusal
        for name in node.reads() - self.values.keys():
            # Another of the call's tensors, which is checked against the one that it meets when the block is bound.
            partners = [self.values[other] for other in node.reads() & self.computed]
            if node.op not in ("mul", "add") or name in self.inner or len(partners) != 1 or not axis_of(partners[0]):
                raise refusal
            self.values[name], self.tables[name] = partners[0], axis_of(partners[0]) or 1
        if node.op not in VIEWS and counts_tokens([self.values[name] for name in node.reads()]):
            raise refusal
        try:
            with token_axes.KeepingTokensApart():
                exec(node.code, self._recording.constants, self.values)
        except (*_ERRORS, token_axes.MixesTokens):
            raise refusal from None
        if not all(any(True for _ in token_axes.tensors_in(self.values[name])) for name in node.targets):
            raise refusal

    def _results(self, node: Node) -> list[Tensor] | None:
        """Those of a fused step, or None if it is none, or does not fit its tensors."""
        given = [self.values[value.code] if value.code in self.computed else None for value in node.args]
        tensors = [x for x in given if x is not None]
        if node.op == "child":
            return self._of_child(node, tensors)
        if not given or given[0] is None or any(axis_of(x) in (None, x.ndim - 1) for x in tensors if type(x) is Tensor):
            return None
        if not all(type(x) is Tensor for x in tensors):
            return None
        x, are_alike = tensors[0], all(other.shape == tensors[0].shape for other in tensors)
        match node.op:
            case "products":
                return self._of_products(node, x)
            case "rope" | "attention":
                return self._of_heads(node, given)
            case "norm" | "gate" | "gated_norm":
                formula = node.detail and node.detail[1]
                # A filler row is zeros, which no norm could divide without an epsilon.
                fits = not formula or (formula.axis is None and len(formula.shape or [0]) == 1 and formula.eps > 0)
                fits = fits and len(tensors) == min(len(node.args), 2)
                is_by_head = (x.ndim, axis_of(x)) == (4, 1)
                fits = fits and (getattr(formula, "gate", None) != "sigmoid" or (is_by_head and formula.is_plain_rms))
            case "experts" if len(tensors) == 3 and all(axis_of(each) == 0 and each.ndim == 2 for each in tensors):
                shape = sharding.shape_of(node.detail.module.value.down_proj) or (0,)
                self.multiplications += 3 * tensors[1].shape[1] * shape[-1] * shape[-2] if shape[1:] else 0
                return [tensor(*x.shape)]
            case "delta_rule" if axis_of(x) == 1:
                return [tensor(BATCH, LENGTH, node.detail.values, node.detail.value_width)]
            case "conv" | "decay_gates":
                fits = axis_of(x) == 1 and x.ndim == 3
            case _:
                fits = (node.op == "dropout" and len(tensors) == 1) or (is_plain_add(node) and len(tensors) == 2)
                fits = fits and all(each.is_floating_point() for each in tensors)
        return [tensor(*x.shape) for _ in node.targets] if fits and are_alike else None

    def _of_products(self, node: Node, x: Tensor) -> list[Tensor]:
        members = node.detail[1]
        self.has_adapters |= any(layer.lora_scale for layer in members)
        sizes = [_features(layer.module.value) for layer in members]
        self.multiplications += sum(inputs * outputs for outputs, inputs in sizes[members[0].half is not None :])
        last = list(zip(members, sizes, strict=True))[-len(node.targets) :]
        for layer, (outputs, _) in last:
            test = f"{self._recording.constant(_features)}({layer.module.again})[0] == {outputs}"
            self._recording.guard(test, "a layer's width has changed")
        return [tensor(*x.shape[:-1], outputs) for _, (outputs, _) in last]

    def _of_heads(self, node: Node, given: list[Any]) -> list[Tensor] | None:
        """A rotation's tables are the call's, and so may be keys and values that another block has made."""
        is_rope = node.op == "rope"
        if is_rope and (node.detail.layout is HeadLayout.NO_BATCH or node.detail.shares_tables):
            return None
        axis = 1 if is_rope and node.detail.layout is HeadLayout.POSITIONS_FIRST else 2
        count = len(node.targets) if is_rope else 1
        if any(x is None for x in given[:count]) or (is_rope and any(x is not None for x in given[count:])):
            return None
        tables = [value.code for value, x in zip(node.args, given, strict=True) if x is None]
        if any(x is not None and (x.ndim, axis_of(x)) != (4, axis) for x in given) or self.inner.intersection(tables):
            return None
        self.tables |= dict.fromkeys(tables, 1 if is_rope else axis)
        if is_rope:
            return [tensor(*x.shape) for x in given[:count]]
        return [tensor(BATCH, LENGTH, given[0].shape[1], (given[0] if given[2] is None else given[2]).shape[3])]

    def _of_child(self, node: Node, tensors: list[Any]) -> list[Tensor]:
        call = node.detail
        mixes = len(tensors) < len(node.args) or call.has_settings
        others = node.reads() - {value.code for value in node.args if value.code in self.computed}
        axes = [axis_of(x) for x in tensors]
        if not axes or others & (self.inner | self.computed) or any(a not in (1, int(mixes)) for a in axes):
            raise Refused(f"gives {call.module.path} its hidden states in a form that is not known", _owner(node))
        if mixes and not call.may_mix:
            raise Refused(f"gives {call.module.path} more than hidden states", _owner(node))
        x, child = tensors[0], call.module.value
        call.mixes_tokens = mixes
        # A guess, which the child's trial checks.
        last = next((child._modules[name] for name in ("o_proj", "out_proj") if name in child._modules), child)
        return [tensor(*x.shape[:-1], getattr(last, "out_features", x.shape[-1]))]


def _features(layer: nn.Module) -> tuple[int, int]:
    return layers.features_of(layers.base_of(layer))


def _owner(node: Node) -> str:
    return node.parts[-1].owner if node.parts else node.owner


def _without_values(value: Any) -> Any:
    if not isinstance(value, Tensor) or (value.is_meta and type(value) is Tensor):
        return value
    if (shape := sharding.shape_of(value)) is None:
        raise ValueError("its shape is hidden")
    return torch.empty(shape, device="meta", dtype=torch.float32 if value.is_floating_point() else value.dtype)


def check_overwritten(nodes: list[Node]) -> None:
    """An operation in place was read as one that makes a new tensor. So nothing may see the old one afterwards."""
    uses, places = Uses(nodes), {node: place for place, node in enumerate(walk(nodes))}
    for node in places:
        if isinstance(node.detail, Overwrites):
            names = _aliases(node.detail.code, uses, node)
            is_given = any(getattr(uses.producer.get(name), "op", "fetch") in ("parameter", "fetch") for name in names)
            readers = [other for name in names for other in uses.readers[name] if other.op not in (*_SIZES, "dtype")]
            if is_given or any(places[other] > places[node] for other in readers):
                raise Refused("changes a tensor in place that other code reads", node.owner)


def _aliases(name: str, uses: Uses, end: Node) -> set[str]:
    found, waiting = set(), [name]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            for node in (uses.producer.get(name), *uses.readers[name]):
                is_alias = node is not None and node is not end and node.op in _ALIASING and node.args
                if is_alias and getattr(uses.producer.get(node.args[0].code), "op", "") != "topk":  # type: ignore[union-attr]
                    linked = {node.args[0].code, *node.targets} if node.op != "tuple" else node.reads() | node.writes()  # type: ignore[union-attr]
                    waiting += linked if name in linked else ()
    return found
