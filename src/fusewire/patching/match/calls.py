"""Reading calls: a callee is read in place where that shows more, and else is called as it was written."""

import ast
import builtins
import functools
import inspect
import math
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fusewire.patching.match import libraries
from fusewire.patching.match.graph import BY_TOKEN, Items, Known, Node, Unreadable, Value, literal, walk
from fusewire.patching.match.reader import LocalFunction, Reader
from fusewire.patching.match.recording import describe, is_data
from fusewire.patching.match.source import assigned_attributes, definition_of

_DEEPEST = 12
_FUNCTIONS = {
    id(function): name
    for library in (torch, F, torch.linalg, builtins, math)
    for name in BY_TOKEN
    if callable(function := getattr(library, name, None)) and not isinstance(function, type)
}
# The nodes for which it is worth reading a callee that also has effects.
FUSABLE = ("linear_module", "norm_module", "rope", "recurrence")


class Arguments(NamedTuple):
    """A positional value whose code starts with a star stands for several. So does a keyword that starts with one."""

    positional: list[Value]
    keywords: dict[str, Value]

    @property
    def values(self) -> list[Value]:
        return [*self.positional, *self.keywords.values()]

    @property
    def code(self) -> str:
        keywords = [f"{'**' if name[0] == '*' else name + '='}{value.code}" for name, value in self.keywords.items()]
        return ", ".join([*(value.code for value in self.positional), *keywords])

    def are(self, count: int) -> bool:
        """Whether they are just this many positional ones."""
        return not self.keywords and len(self.positional) == count and "*" not in self.code


class CallReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        # Keywords that a decorator would have renamed, if it had run.
        self.renamed_keywords: set[str] = set()

    def read_call(self, node: ast.Call) -> Value:
        if not isinstance(node.func, ast.Attribute):
            self.called = node.func
            return self.call(self.expression(node.func), self._arguments(node))
        base, name = self.expression(node.func.value), node.func.attr
        callee = self.attribute(base, name) if isinstance(base, Known) else None
        if callee is not None or (isinstance(base, Known) and not isinstance(base.value, torch.Tensor)):
            return self.call(callee or self.read_attribute(base, name), self._arguments(node))
        base, arguments = self.same_shape(base) if name in ("size", "dim") else base, self._arguments(node)
        code = f"{base.code}.{name}({arguments.code})"
        if name in self.pure_names and "out" not in arguments.keywords:
            return self.emit(name, code, base, *arguments.values)
        return self.emit("call", code, pure=False, detail=[base.code] if name.endswith("_") else [])

    def _arguments(self, node: ast.Call) -> Arguments:
        positional: list[Value] = []
        for argument in node.args:
            if not isinstance(argument, ast.Starred):
                positional.append(self.expression(argument))
            elif isinstance(value := self.expression(argument.value), Items):
                positional += value.items
            else:
                positional.append(Value(f"*{value.code}"))
        keywords = {k.arg or f"*{index}": self.expression(k.value) for index, k in enumerate(node.keywords)}
        return Arguments(positional, keywords)

    def call(self, callee: Value, arguments: Arguments) -> Value:
        if isinstance(callee, LocalFunction) and arguments.are(len(arguments.positional)):
            return self.call_local(callee, arguments.positional)
        if isinstance(callee, Known) and not self.may_have_changed(callee):
            try:
                with self.attempt() as nodes:
                    result = self.understand(callee, arguments)
                    if not all(node.pure for node in nodes) and not any(node.op in FUSABLE for node in walk(nodes)):
                        raise Unreadable("has nothing to fuse")
                return result
            except Unreadable:
                self.leave(callee)
        function = getattr(callee, "value", None)
        in_place = getattr(function, "inplace", False) is True or getattr(function, "__name__", "").endswith("_")
        changes = in_place or arguments.keywords.keys() & {"inplace", "out"}
        changed = [value.code for value in arguments.values] if changes else []
        self.touch(*arguments.positional[:1] if function in (setattr, delattr) else ())
        return self.emit("call", f"{callee.code}({arguments.code})", pure=False, detail=changed)

    def leave(self, callee: Known) -> None:
        """What follows from calling something as it was written."""
        if callee.receiver is not None and libraries.changes_its_module(callee.value):
            self.touch(callee.receiver)

    def understand(self, callee: Known, arguments: Arguments) -> Value:
        """The call as nodes. Raises `Unreadable` if it must stay a call."""
        function = callee.value
        if isinstance(function, nn.Module):
            return self.call_module(callee, arguments)
        if isinstance(function, MethodType):
            if callee.receiver is None or not libraries.may_read_method(function):
                raise Unreadable("is a library's method")
            unbound = Known(f"{callee.code}.__func__", function.__func__, f"{callee.again}.__func__", path=callee.path)
            return self.inline(unbound, Arguments([callee.receiver, *arguments.positional], arguments.keywords))
        if type(function) is functools.partial and not function.args:
            steps = {name: f".keywords[{name!r}]" for name in function.keywords}
            parts: dict[str, Value] = {
                name: self.fetch(callee.code + step, callee.again + step, function.keywords[name], callee.stable)
                for name, step in steps.items()
            }
            self.guard(
                f"[*{callee.again}.keywords, *{callee.again}.args] == {list(parts)!r}",
                f"{describe(callee)} has changed",
            )
            inner = Known(f"{callee.code}.func", function.func, f"{callee.again}.func")
            return self.understand(inner, Arguments(arguments.positional, parts | arguments.keywords))
        if libraries.is_attention_processor(function):
            kind = type(function)
            test = f"{self.constant(type)}({callee.again}).__call__ is {self.constant(kind.__call__)}"
            self.guard(test, f"{describe(callee)} has been replaced")
            unbound = Known(self.constant(kind.__call__), kind.__call__, path=callee.path)
            return self.inline(unbound, Arguments([callee, *arguments.positional], arguments.keywords))
        if any(function is builtin for builtin in (super, getattr, hasattr)):
            return self._look_up(function, arguments)
        if function is F.dropout:
            return self._dropout(callee, arguments)
        if _FUNCTIONS.get(id(function)) in self.pure_names:
            return self._pure_function(callee, arguments)
        if libraries.is_chunking(function) and len(arguments.positional) > 3 and not arguments.keywords:
            method, chunk, _, *tensors = arguments.positional
            if isinstance(chunk, Known) and chunk.value == 0 and self.pin(callee) and self.pin(chunk) == 0:
                return self.call(method, Arguments(tensors, {}))
        if not libraries.may_read_function(function):
            raise Unreadable("is not plain Python")
        return self.inline(callee, arguments)

    def call_module(self, module: Known, arguments: Arguments) -> Value:
        raise Unreadable("calls a module")

    def _pure_function(self, callee: Known, arguments: Arguments) -> Value:
        name, values = _FUNCTIONS[id(self.pin(callee))], arguments.values
        in_place = arguments.keywords.get("inplace", values[1] if name in ("silu", "relu") and values[1:] else None)
        if "out" in arguments.keywords or (in_place is not None and self.decide(in_place) is not False):
            raise Unreadable("works in place")
        is_known = all(is_data(v) or (name == "isinstance" and isinstance(v, Known)) for v in values)
        if is_known and values and not arguments.keywords and callee.value.__module__ in ("math", "builtins"):
            template = f"{self.constant(callee.value)}({', '.join(f'{{{i}}}' for i in range(len(values)))})"
            if (found := self.evaluate(template, *values)) is not None:  # type: ignore[arg-type]
                return found
        return self.emit(name, f"{self.constant(callee.value)}({arguments.code})", *values)

    def _look_up(self, function: Any, arguments: Arguments) -> Value:
        first, second, *default = (*arguments.positional, None, None)[: max(len(arguments.positional), 2)]
        if arguments.keywords or not isinstance(first, Known) or not isinstance(second, Known):
            raise Unreadable("looks up a name that is not known")
        if function is super:
            code, source = (
                f"{self.constant(super)}({a}, {b})" for a, b in ((first.code, second.code), (first.again, second.again))
            )
            return self.fetch(code, source, super(first.value, second.value), True, path=second.path, receiver=second)
        name = self.pin(second)
        if name in self.volatile or not (
            libraries.holds_settings(first.value) and isinstance(name, str) and name.isidentifier()
        ):
            raise Unreadable("looks up an attribute that may change")
        if function is getattr and not default:
            return self.read_attribute(first, name)
        present: Any = self.evaluate(f"{self.constant(hasattr)}({{0}}, {name!r})", first)
        if function is hasattr:
            return present
        if (outcome := self.decide(present)) is None:
            raise Unreadable("looks up an attribute that may change")
        return self.read_attribute(first, name) if outcome else default[0]  # type: ignore[return-value]

    def _dropout(self, callee: Known, arguments: Arguments) -> Value:
        x, p, training, in_place = self._bind(self.pin(callee), arguments).values()
        if isinstance(p, Known) and isinstance(training, Known):
            drops = self.evaluate("{0} and {1} != 0", training, p)
            if drops is not None and self.decide(drops) is False:
                return x
        if self.decide(in_place) is not False:
            raise Unreadable("works in place")
        return self.emit("dropout", f"{self.constant(F.dropout)}({x.code}, {p.code}, {training.code})", x, p, training)

    def inline(self, callee: Known, arguments: Arguments) -> Value:
        """Read a function's body in place of its call."""
        function, owner = self.pin(callee), callee.path
        while (inner := self._past_decorator(function, arguments)) is not None:
            function = inner
        if function in self.stack or len(self.stack) > _DEEPEST:
            raise Unreadable("calls itself")
        return self.read_body(function, self._bind(function, arguments), owner or self.owner)

    def read_body(self, function: FunctionType, scope: dict[str, Value], owner: str) -> Value:
        tree = definition_of(function)
        if any(isinstance(value, LocalFunction) for value in scope.values()):
            raise Unreadable("is handed a function")
        self.guard(
            f"{self.constant(libraries.has_code)}({self.constant(function)}, {self.constant(function.__code__)})",
            f"the code of {function.__qualname__} has changed",
            required=False,
        )
        kind: Any = type(getattr(next(iter(scope.values()), None), "value", None))
        self.volatile |= assigned_attributes(function, kind)
        outer = getattr(self, "function", None), getattr(self, "scope", None), self.stack, self.owner
        self.function, self.scope, self.stack, self.owner = function, scope, (*self.stack, function), owner
        try:
            return self.statements([*tree.body, ast.Return(None)]) or literal(None)
        finally:
            self.function, self.scope, self.stack, self.owner = outer  # type: ignore[assignment]

    def _past_decorator(self, function: Any, arguments: Arguments) -> FunctionType | None:
        """The function inside a library's wrapper that will do nothing in this call."""
        keyword = libraries.renamed_keyword(function)
        if keyword is not None and keyword not in arguments.keywords:
            self.renamed_keywords.add(keyword)
            for name, value in arguments.keywords.items():
                if name[0] == "*":
                    self.check(f"{keyword!r} not in {value.code}", f"the keyword {keyword} has been added")
            return function.__wrapped__
        module = arguments.positional[0] if arguments.positional else None
        if (
            libraries.switches_kernels(function)
            and isinstance(module, Known)
            and libraries.uses_own_functions(module.value)
        ):
            self.guard(
                f"{self.constant(libraries.uses_own_functions)}({module.again})", "a hub kernel has been switched on"
            )
            return function.__wrapped__
        return None

    def _bind(self, function: FunctionType, arguments: Arguments) -> dict[str, Value]:
        """The callee's parameters. Those that an unknown `**kwargs` might give are bound when the code runs."""
        signature = inspect.signature(function, follow_wrapped=False)
        parameters = signature.parameters
        named = {k: v for k, v in arguments.keywords.items() if k[0] != "*"}
        unknown = {k: v for k, v in arguments.keywords.items() if k[0] == "*"}
        try:
            bound = (signature.bind_partial if unknown else signature.bind)(*arguments.positional, **named).arguments
        except TypeError as error:
            raise Unreadable("is called with other arguments") from error
        if any(value.code[0] == "*" for value in arguments.positional):
            raise Unreadable("is called with an unknown number of arguments")
        scope: dict[str, Value] = {}
        late: list[str] = []
        heads, extra = late.copy(), unknown
        for name, parameter in parameters.items():
            default = None if parameter.default is parameter.empty else self.constant(parameter.default)
            if parameter.kind is parameter.VAR_POSITIONAL:
                scope[name] = Items.of(bound.get(name, ()))
            elif parameter.kind is parameter.VAR_KEYWORD:
                extra = bound.get(name, {}) | unknown
                late, heads = [*late, name], [*heads, f"**{name}"]
            elif name in bound:
                scope[name] = bound[name]
            elif unknown:
                late, heads = [*late, name], [*heads, name if default is None else f"{name}={default}"]
            else:
                is_fixed = not isinstance(parameter.default, (list, dict, set))
                scope[name] = Known(default, parameter.default) if is_fixed else Value(default)  # type: ignore[arg-type]
        if late or unknown:
            head = ", ".join(["*"] * bool(heads and heads[0][0] != "*") + heads)
            binder = eval(f"lambda {head}: [{', '.join(late)}]", self.constants)
            names = tuple(self.variable() for _ in late)
            self.add(
                Node("bind", names, f"[{', '.join(names)}] = {self.constant(binder)}({Arguments([], extra).code})")
            )
            scope |= dict(zip(late, map(Value, names), strict=True))
        return {name: scope[name] for name in parameters}
