"""Reading a block for one kind of call, so that its attention, its experts and what it gives out become nodes too.

A child that cannot be read becomes one node, if it is known well enough to run its own code inside the program.
"""

import ast
import contextlib
import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusewire.patching.match import attentions, children, experts, libraries, mixers, norms
from fusewire.patching.match.attentions import Masking, MaskKind
from fusewire.patching.match.calls import Arguments
from fusewire.patching.match.graph import (
    BY_TOKEN,
    CASTS,
    VIEWS,
    Items,
    Known,
    Node,
    Present,
    Unreadable,
    Value,
    literal,
)
from fusewire.patching.match.modules import ModuleReader
from fusewire.patching.match.recording import is_data
from fusewire.patching.match.source import undecorated
from fusewire.plan.recurrent_steps import Heads

_NONE = literal(None)
# A child's result is taken to be a tensor unless it is unpacked. Its trial checks that.
_GIVING_TENSORS = {"linear_module", "child", "experts", "mul"} | VIEWS | CASTS


class CallKind(NamedTuple):
    # Each argument's position or keyword, with its value if that is None or a bool, and else its type.
    arguments: tuple[tuple[int | str, Any], ...]
    # That of the hidden states, or 0 if they are not [batch, length, width].
    width: int


def kind_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallKind:
    given: Any = (*enumerate(args), *kwargs.items())
    hidden = args[0] if args else kwargs.get("hidden_states")
    return CallKind(
        tuple([(key, value if value is None or type(value) is bool else _type_of(value)) for key, value in given]),
        hidden.shape[2] if type(hidden) is Tensor and hidden.ndim == 3 and not hidden.is_nested else 0,
    )


def _type_of(value: object) -> type:
    """A late mask behaves as the tensor that it stands for."""
    return Tensor if type(value).__name__ in ("_LateMask", "LateTensor") else type(value)


class Refused(Exception):
    """The block cannot run as one node. If that is the fault of a child's code, `owner` names the child."""

    def __init__(self, reason: str, owner: str | None = None) -> None:
        super().__init__(reason if owner is None else f"{owner or 'its forward'} {reason}")
        self.owner = owner or ""


class Export(NamedTuple):
    """The detail of a node that hands its arguments to a cache, to later blocks, or to the auxiliary loss."""

    # The code of the function that takes them.
    receiver: str
    # Whether a gradient usually comes back for them.
    is_read: bool


class Overwrites(NamedTuple):
    """The detail of a node that stands for an operation in place on this variable."""

    code: str


class Convolution(NamedTuple):
    weights: tuple[str, ...]
    activation: str | None


class ExpertsCall(NamedTuple):
    module: Known
    form: experts.Form


@dataclass
class ChildCall:
    module: Known
    arguments: Arguments
    # Whether it is the block's own child, and so may be what mixes its tokens. It is then trusted as a causal model's.
    may_mix: bool
    # Whether it is given constants besides the node's arguments.
    has_settings: bool
    returns_tuple: bool = False
    mixes_tokens: bool = False


@dataclass(frozen=True, eq=False)
class _Result(Value):
    """What a child returns: its hidden states, or a tuple that begins with them."""

    call: ChildCall


def _in_dtype_of(new: Any, old: Any) -> Any:
    return new.to(old.dtype) if isinstance(old, Tensor) else new


def _record(router: nn.Module, logits: Tensor) -> None:
    for hook in libraries.router_hooks(router):
        hook(router, (), logits)


class BlockReader(ModuleReader):
    """The code that it writes finds the call's arguments in `args` and `kwargs`. It leaves the `unread` children alone.

    Three kinds of node only state a fact: "masking" has the code of a `Masking`, "uncached" says that a child was not
    given the cache, and "right_padding" that a mixer does not ignore padding elsewhere.
    """

    # A block that runs as one node recomputes without picking a plan again.
    passes_idle_hooks = True
    norm_gates = (None, "silu", "sigmoid")
    pure_names = BY_TOKEN

    def __init__(self, block: nn.Module, unread: Collection[str]) -> None:
        super().__init__(block)
        self._unread = unread
        # With those of every attempt that has failed, since under other settings it might not.
        self.all_guards: dict[str, str] = {}
        # The variables that are known to hold tensors, and those with what another block has shared.
        self._tensors, self._shared = set[str](), set[str]()
        # The keywords that each `**kwargs` holds, and the type of each cache.
        self._keywords: dict[str, dict[str, Value]] = {}
        self.caches: dict[str, type] = {}
        # The variables of the hidden states, and of the mappings through which blocks share tensors.
        self.hidden, self.mappings = "", set[str]()
        # Why the last of the block's own children that could not be read cannot run its own code either.
        self.obstacle: str | None = None

    def read_block(self, function: FunctionType, kind: CallKind) -> Value:
        arguments = Arguments([self.root], {})
        for key, known in kind.arguments:
            value: Value = literal(known)
            if isinstance(known, type):
                value = Present(self.emit("parameter", f"{'args' if isinstance(key, int) else 'kwargs'}[{key!r}]").code)
                # A restated mixer would ignore a cache that is not noted here, so its keyword is enough.
                if libraries.is_cache(known) or key in libraries.CACHE_KEYWORDS:
                    self.caches[value.code] = known
                self.mappings |= {value.code} if issubclass(known, Mapping) else set()
                self.hidden = self.hidden or value.code * (key in (0, "hidden_states"))
            arguments.positional.append(value) if isinstance(key, int) else arguments.keywords.update({key: value})
        return self.read_body(function, self._bind(function, arguments), "")

    def _bind(self, function: FunctionType, arguments: Arguments) -> dict[str, Value]:
        scope = super()._bind(function, arguments)
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD and "**" not in arguments.code:
                self._keywords[scope[name].code] = {k: v for k, v in arguments.keywords.items() if k not in scope}
        return scope

    def _arguments(self, node: ast.Call) -> Arguments:
        positional, written = super()._arguments(node)
        keywords: dict[str, Value] = {}
        for name, value in written.items():
            keywords |= self._keywords.get(value.code, {name: value}) if name[0] == "*" else {name: value}
        return Arguments(positional, keywords)

    def attribute(self, base: Known, name: str) -> Known | None:
        if name == "_attn_implementation" and libraries.holds_settings(base.value):  # A property that only reads.
            return self.evaluate(f"{{0}}.{name}", base)
        return super().attribute(base, name)

    def add(self, node: Node) -> None:
        super().add(node)
        self._tensors.update(node.targets if node.op in _GIVING_TENSORS else ())
        is_shared = node.op in ("getitem", "unpack") and node.args[0].code in self.mappings | self._shared
        self._shared.update(node.targets if is_shared else ())

    def guard(self, test: str, failure: str, required: bool = True) -> None:
        super().guard(test, failure, required)
        self.all_guards.setdefault(test, failure)

    def _state(self, fact: str, code: str = "") -> None:
        self.add(Node(fact, (), code))

    def _export(self, values: Collection[Value], receiver: str, is_read: bool) -> None:
        code = " ".join([receiver, *(value.code for value in values)])
        self.add(Node("export", (), code, tuple(values), detail=Export(receiver, is_read)))

    def _statement(self, node: ast.stmt) -> None:
        """An operation in place is read as one that makes a new tensor."""
        match node:
            case ast.AugAssign(ast.Name(name), operator, operand) if not isinstance(self.scope.get(name), Known):
                old, new = self._name(name), self.expression(ast.BinOp(ast.Name(name, ast.Load()), operator, operand))
                if not isinstance(new, Items):
                    code = f"{self.constant(_in_dtype_of)}({new.code}, {old.code})"
                    new = self.emit("type_as", code, new, detail=Overwrites(old.code))
                self.scope[name] = new
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "scatter_" | "masked_fill_" as method)) as call):
                old, given = self._name(name), self._arguments(call)
                code = f"{old.code}.{method[:-1]}({given.code})"
                self.scope[name] = self.emit(method[:-1], code, old, *given.values, detail=Overwrites(old.code))
            case _:
                super()._statement(node)

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target, value:
            case ast.Tuple(targets), _Result():
                value = Items.of([self._first_of(value), *(self._attention_weights() for _ in targets[1:])])
            case ast.Subscript(ast.Name(name), key), Items() if self._name(name).code in self.mappings:
                receiver = f"lambda *values: {self._name(name).code}.__setitem__({self.expression(key).code}, values)"
                return self._export(value.items, receiver, is_read=True)
        return super()._assign(target, value)

    def folded(self, text: str, operands: list[Value]) -> Value | None:
        match text, operands:
            case "{0} + {1}", [Items() as first, Items() as second]:
                return Items.of(first.items + second.items)
            case "{0}[{1}]", [_Result() as result, Known(value=0, source=None)]:
                return self._first_of(result)
            case "{0}[{1}]" | "{0}[{1}:]", [_Result(), Known(value=1, source=None)]:
                return Items.of([self._attention_weights()]) if ":" in text else self._attention_weights()
            case "{0}[{1}:]", [Items() as items, Known(value=int(start), source=None)]:
                return Items.of(items.items[start:])
        return None

    def _first_of(self, result: _Result) -> Value:
        result.call.returns_tuple = True
        return Value(result.code)

    def _attention_weights(self) -> Value:
        """What a mixer returns besides its hidden states. It is not computed, so the block may only pass it on."""
        return self.emit("attention_weights", "None")

    def read_call(self, node: ast.Call) -> Value:
        base = getattr(self.scope.get(getattr(getattr(node.func, "value", None), "id", "")), "code", None)
        method = getattr(node.func, "attr", None)
        if base in self._keywords and method == "get" and isinstance(name := node.args[0], ast.Constant):
            return self._keywords[base].get(name.value) or self.expression((*node.args, ast.Constant(None))[1])  # type: ignore[arg-type]
        if base in self._shared and method == "to" and [getattr(a, "attr", "") for a in node.args] == ["device"]:
            return Value(base)  # All that a program reads is checked to be on one device.
        if base in self.caches and method == "update" and len((given := self._arguments(node)).positional) > 1:
            # An empty cache returns the keys and values that it is given, so it can be filled after the block.
            rest = Arguments([Value("k"), Value("v"), *given.positional[2:]], given.keywords)
            self._export(given.positional[:2], f"lambda k, v: {base}.update({rest.code})", is_read=False)
            return Items.of(given.positional[:2])
        return super().read_call(node)

    def understand(self, callee: Known, arguments: Arguments) -> Value:
        function, given = callee.value, arguments.positional
        if function is isinstance and arguments.are(2) and given[0].code in self.caches and isinstance(given[1], Known):
            return literal(issubclass(self.caches[given[0].code], self.pin(given[1])))
        if function is isinstance and arguments.are(2) and getattr(given[1], "value", None) is tuple:
            is_tuple = isinstance(given[0], Items)
            if is_tuple or given[0].code in self._tensors:
                return literal(is_tuple and bool(self.pin(given[1])))  # type: ignore[arg-type]
        if function is float and arguments.are(1) and is_data(given[0]):
            return self.evaluate("{0}({1})", callee, given[0]) or super().understand(callee, arguments)  # type: ignore[arg-type]
        if libraries.picks_attention(function) and arguments.are(2) and all(isinstance(v, Known) for v in given):
            found = self.evaluate("{0}({1}, {2})", callee, *given)  # type: ignore[arg-type]
            if found is None or attentions.kind_of(self.pin(found)) is None:
                self.guard(f"{given[0].again} == {given[0].value!r}", "its attention has changed")  # type: ignore[attr-defined]
                raise Refused(f"its attention is {given[0].value!r}, which is not known to follow its mask")  # type: ignore[attr-defined]
            return found  # type: ignore[return-value]
        if (kind := attentions.kind_of(function)) is not None:
            return self._attention(self.pin(callee), kind, arguments)
        if getattr(function, "__module__", None) == mixers.__name__:
            return self._mixers_part(callee, arguments)
        try:
            return super().understand(callee, arguments)
        except Unreadable:
            if callee not in self._refused or function is not libraries.function_behind(function):
                raise
        return self.inline(callee, arguments)  # A rotation that no kernel serves.

    def _attention(self, function: FunctionType, kind: MaskKind, arguments: Arguments) -> Value:
        understood, unknown = attentions.keywords_of(function, kind)
        self.guard(f"{self.constant(attentions.kind_of)}({self.constant(function)}) is {self.constant(kind)}", "")
        scope = self._bind(function, arguments)
        module, q, k, v, mask = list(scope.values())[:5]
        given = {name: value for name, value in (scope | arguments.keywords).items() if not self._is_off(value, name)}
        if "**" in arguments.code or unknown.intersection(given) or not isinstance(module, Known):
            raise Unreadable("is given a keyword that changes what it computes")
        given = {name: value for name, value in given.items() if name in understood}
        if kind is MaskKind.EAGER:
            if (form := attentions.eager_form(function)) is None or "scaling" not in given:
                raise Unreadable("is not an attention that a kernel computes")
            given |= {"s_aux": self.read_attribute(module, "sinks")} if form.has_sinks else {}
            given |= {} if form.caps else {"softcap": _NONE}
        call = attentions.call_of(kind, module.code, mask.code, {n: v.code for n, v in given.items()}, self.constant)
        self._state("masking", call.masking)
        y = self.emit("attention", " ".join([q.code, k.code, v.code, *filter(None, call[1:])]), q, k, v, detail=call)
        return Items.of([y, _NONE if kind in (MaskKind.SDPA, MaskKind.FLASH) else self._attention_weights()])

    def _is_off(self, value: Value, name: str) -> bool:
        is_off = isinstance(value, Known) and (value.value is None or (value.value is False and name != "is_causal"))
        return is_off and not self.pin(value)  # type: ignore[arg-type]

    def _mixers_part(self, callee: Known, arguments: Arguments) -> Value:
        given: Any = arguments.positional
        if callee.value is mixers.convolved:
            detail = Convolution((given[1].code, given[2].code), self.pin(given[3]))
            return self.emit("conv", arguments.code, given[0], detail=detail)
        if callee.value is mixers.delta_rule:
            return self.emit("delta_rule", arguments.code, *given[:3], detail=Heads(*map(self.pin, given[3:])))
        if callee.value is not mixers.decay_gates:
            return self.inline(callee, arguments)
        names = self.variable(), self.variable()
        self.add(Node("decay_gates", names, arguments.code, (*given[:2],), detail=[v.code for v in given[2:]]))
        return Items.of(map(Value, names))

    def call_module(self, module: Known, arguments: Arguments) -> Value:
        if module.path not in self._unread:
            with contextlib.suppress(Unreadable), self.attempt() as nodes:
                result = self._recorded(module, self._read_child(module, arguments))
                if not all(node.pure for node in nodes):
                    raise Unreadable
                return result
        return self._as_it_is(module, arguments)

    def _read_child(self, module: Known, arguments: Arguments) -> Value:
        child = module.value
        if experts.may_be_one(child):
            form = self.pin(Known("", experts.form_of(child), f"{self.constant(experts.form_of)}({module.again})"))
            if form is None or not arguments.are(3):
                raise Unreadable
            code = f"{module.code}({arguments.code})"
            return self.emit("experts", code, *arguments.positional, detail=ExpertsCall(module, form))
        if mixers.may_be_one(child):
            return self._restated(module, arguments)
        try:
            return super().call_module(module, arguments)
        except Unreadable:
            if not (norms.may_be_one(child) and self.is_unhindered(module)):
                raise
        forward = type(child).forward  # That of a norm which no kernel serves.
        own = Arguments([module, *arguments.positional], arguments.keywords)
        return self.inline(Known(self.constant(forward), forward, path=module.path), own)

    def _restated(self, module: Known, arguments: Arguments) -> Value:
        found = self.pin(Known("", mixers.find(module.value), f"{self.constant(mixers.find)}({module.again})"))
        if found is None or not self.is_unhindered(module) or "**" in arguments.code:
            raise Unreadable
        own = Arguments([module, *arguments.positional], arguments.keywords)
        scope = self._bind(undecorated(type(module.value).forward), own)
        x, given = list(scope.values())[1], scope | arguments.keywords
        mask, bounds, numbers = (given.get(name, _NONE).code for name in ("attention_mask", "cu_seq_lens_q", "seq_idx"))
        kind = self.constant(MaskKind.RECURRENT)
        self._state("masking", f"{self.constant(Masking)}({kind}, {mask}, cu_seqlens={bounds}, seq_idx={numbers})")
        self._without_cache(arguments)
        if not found.ignores_left_padding:
            self._state("right_padding")
        forward = Known(self.constant(found.forward), found.forward, path=module.path)
        return self.inline(forward, Arguments([module, x], {}))

    def _recorded(self, module: Known, result: Value) -> Value:
        """The hook that collects a router's logits is called after the block."""
        test = f"{self.constant(libraries.recorded_items)}({module.again})"
        self.guard(f"{test} == {(items := libraries.recorded_items(module.value))}", "router logits are now asked for")
        if len(set(items)) > 1:
            raise Unreadable
        if items:
            logits = result.items[items[0]] if isinstance(result, Items) else result
            self._export([logits], f"lambda logits: {self.constant(_record)}({module.code}, logits)", is_read=True)
        return result

    def _without_cache(self, arguments: Arguments) -> Arguments:
        if any(value.code in self.caches for value in arguments.values):
            self._state("uncached")
        positional = [_NONE if value.code in self.caches else value for value in arguments.positional]
        return Arguments(positional, {k: _NONE if v.code in self.caches else v for k, v in arguments.keywords.items()})

    def _as_it_is(self, module: Known, arguments: Arguments) -> Value:
        child, is_own = module.value, bool(module.path) and "." not in module.path
        is_by_token = bool(module.path) and children.works_by_token(child)
        if not (is_own or is_by_token):
            raise Unreadable
        for test in (type, children.why_unknown, children.obstacles, children.widths, children.learning_paths):
            found = self.constant(test(child))
            self.guard(f"{self.constant(test)}({module.again}) == {found}", f"{module.path} has changed")
        reason = children.why_unknown(child)
        if reason is None and not (is_by_token or libraries.is_from_transformers(child)):
            reason = " runs code that is in no fused step, and might mix tokens"
        if self.caches and libraries.shares_keys_through_its_cache(child):
            reason = " shares keys with other blocks through the cache"
        if reason is not None or "*" in arguments.code:
            self.obstacle = f"{module.path}{reason}" if reason else self.obstacle
            raise Unreadable
        arguments = self._without_cache(arguments)
        variables = [value for value in arguments.values if not isinstance(value, (Known, Items))]
        call = ChildCall(module, arguments, not is_by_token, len(variables) < len(arguments.values))
        return _Result(self.emit("child", f"{module.code}({arguments.code})", *variables, detail=call).code, call)
