"""Proving that what comes after a language model's blocks treats each position on its own, and shows it to no one."""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from fusewire.patching import state
from fusewire.patching.match import children, layers, libraries, norms, sharding
from fusewire.patching.match.calls import Arguments, CallReader
from fusewire.patching.match.graph import CASTS, ELEMENTWISE, Known, Present, Unreadable, Value, walk
from fusewire.patching.match.source import undecorated, verified_tree

_BOOKKEEPING = {"bind", "fetch", "dtype", "merge", "if", "compare"}
_BY_POSITION = ELEMENTWISE | CASTS | _BOOKKEEPING | {"child", "dropout", "relu", "clamp"}
IsIdle = Callable[[Any], bool]


def why_not(model: nn.Module, owner: nn.Module, blocks: list[nn.Module], is_idle: IsIdle) -> str | None:
    """`owner` calls the blocks. Whatever wraps the model itself sees only its outputs."""
    module, name = model, ""
    while True:
        if not libraries.has_genuine_forward(type(module)) or not libraries.is_from_transformers(module):
            return f"the forward of {name or 'the model'} is not transformers' own, and might read the padded positions"
        if module is not model and (reason := _why_seen(module, is_idle)):
            return f"{name} {reason}"
        inner = next((key for key, child in module._modules.items() if _leads_to(child, owner, blocks[0])), None)
        if inner is None:
            return "the model does not hold these blocks"
        for key, child in module._modules.items():
            if child is not None and key != inner and _comes_after(undecorated(type(module).forward), inner, key):
                is_trusted = module is owner and _cannot_mix_tokens(child, owner)
                for reason in _reasons(f"{name}.{key}".lstrip("."), child, is_idle, is_trusted):
                    return reason
        if module is owner:
            seen = ((state.of(block).name, _why_seen(block, is_idle)) for block in blocks)
            return next((f"{name} {reason}" for name, reason in seen if reason), None)
        module, name = module._modules[inner], f"{name}.{inner}".lstrip(".")  # type: ignore[assignment]


def masks_router_logits(model: nn.Module) -> bool:
    function = undecorated(type(model).forward)
    return _masks_router_logits(function, function.__code__)


@functools.lru_cache(maxsize=128)
def _masks_router_logits(function: Any, code: Any) -> bool:
    """Whether this forward only returns them, tests for them, and gives them to transformers' masked auxiliary loss."""
    loss, harmless, reads = function.__globals__.get("load_balancing_loss_func"), list[ast.AST](), list[ast.AST]()
    for node in ast.walk(verified_tree(code, function.__globals__) or ast.Attribute(attr=libraries.ROUTER_LOGITS)):  # type: ignore[call-arg]
        match node:
            case ast.Attribute(attr=libraries.ROUTER_LOGITS):
                reads.append(node)
            case ast.keyword(libraries.ROUTER_LOGITS, value) | ast.Compare(value, [ast.Is() | ast.IsNot()]):
                harmless.append(value)
            case ast.Call(ast.Name("load_balancing_loss_func"), [logits, _, _, ast.Name("attention_mask")]):
                harmless += [logits] * getattr(loss, "__module__", "").startswith("transformers.")
    return bool(reads) and all(node in harmless for node in reads)


def _leads_to(child: Any, owner: nn.Module, block: nn.Module) -> bool:
    if child is None or child is owner:
        return child is owner
    members = [sharding.unwrapped(member) for member in child._modules.values() if member is not None]
    return block in members or (type(child) is not nn.ModuleList and any(_leads_to(m, owner, block) for m in members))


@functools.lru_cache(maxsize=1024)
def _comes_after(function: Any, inner: str, child: str) -> bool:
    """Whether this forward may call the child once it has begun on the blocks. Without a source, it may."""
    statements = getattr(verified_tree(function.__code__, function.__globals__), "body", [])
    names = [{node.attr for node in ast.walk(each) if isinstance(node, ast.Attribute)} for each in statements]
    start = next((place for place, each in enumerate(names) if inner in each), None)
    return start is None or any(child in each for each in names[start:])


def _why_seen(module: nn.Module, is_idle: IsIdle) -> str | None:
    if sharding.has_users_hooks(module, is_idle):
        return "has a hook, which would see zeros at the padded positions"
    if state.has_foreign_forward(module) and not libraries.only_places_tensors(module):
        return "has had its forward replaced, which would see zeros at the padded positions"
    return None


def _cannot_mix_tokens(child: nn.Module, owner: nn.Module) -> bool:
    """Given nothing but hidden states, it would have no way to remember earlier tokens while the model generates."""
    is_own = libraries.is_from_transformers(child) and libraries.has_genuine_forward(type(child)) and child._modules
    takes_one = bool(is_own) and len(inspect.signature(type(child).forward).parameters) == 2
    return takes_one and libraries.generates_with_a_cache(owner) and children.why_unknown(child) is None


def _reasons(name: str, module: nn.Module, is_idle: IsIdle, is_trusted: bool = False) -> Iterator[str]:
    if reason := _why_seen(module, is_idle):
        yield f"{name} {reason}"
    if not (is_trusted or _keeps_positions_apart(module)):
        yield f"{name} is a {type(module).__name__} that is not known to treat each position on its own"
    for key, child in module._modules.items():
        yield from () if child is None else _reasons(f"{name}.{key}", child, is_idle, is_trusted)


def _keeps_positions_apart(module: nn.Module) -> bool:
    """As far as its own code goes. Its children are judged on their own."""
    kind = type(module)
    if kind.forward is nn.Module.forward or layers.is_fusable(module) or isinstance(module, nn.Embedding):
        return True
    if kind.__module__.startswith("peft."):  # Adapters, and the wrapper that picks a trained copy of a module.
        return libraries.has_genuine_forward(kind)
    if norms.may_be_one(module) and not isinstance(formula := norms.find(module).formula, str):
        return formula.axis is None and len(formula.shape or [0]) == 1
    if isinstance(module, nn.LayerNorm) and libraries.is_from_transformers(module):
        return libraries.has_genuine_forward(kind) and len(module.normalized_shape) == 1
    known = _readings(kind.forward)
    if (found := next((answer for fits, answer in known if fits(module)), None)) is None:
        reader = _ShallowReader()
        try:
            root, forward = Known("m0", module, "m0"), Known(reader.constant(kind.forward), kind.forward)
            reader.inline(forward, Arguments([root, Present(reader.variable())], {}))
            found = all(node.op in _BY_POSITION for node in walk(reader.nodes))
        except Unreadable:
            found = False
        known[:] = (reader.compiled_guards(), found), *known[:15]
    return found


@functools.lru_cache(maxsize=256)
def _readings(forward: object) -> list[tuple[Callable[[nn.Module], bool], bool]]:
    return []


class _ShallowReader(CallReader):
    def call_module(self, module: Known, arguments: Arguments) -> Value:
        if not module.path:
            # transformers keeps some activations as global modules, which no walk over the model finds.
            if module.value._modules or layers.hindrance(module.value) is not None:
                raise Unreadable("calls a module that is not its child")
            self.guard(f"{self.constant(layers.hindrance)}({module.again}) is None", "an activation has been hooked")
            forward = type(module.value).forward
            own = Arguments([module, *arguments.positional], arguments.keywords)
            return self.inline(Known(self.constant(forward), forward), own)
        return self.emit("child", f"{module.code}({arguments.code})")
