"""Reading Python: statements and expressions become nodes, and what is known in advance becomes guards.

Code that the reader does not follow, such as a `with` block or an unknown call, stays as it was written, in a node
that nothing is moved across. `calls.py` decides what a call becomes.
"""

import ast
import builtins
import copy
import dataclasses
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from torch import nn

from fusewire.patching.match import libraries
from fusewire.patching.match.graph import METADATA, PURE, Items, Known, Node, Present, Unreadable, Value, literal
from fusewire.patching.match.recording import Recording, is_data

# What a run of statements gives if it raises. Otherwise it gives what it returns, or None if it runs to its end.
RAISED = Value("None")
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow", ast.USub: "neg"}
_OPERATORS |= {ast.FloorDiv: "floordiv", ast.Not: "compare"}
_ITERATORS = (nn.Sequential.__iter__, nn.ModuleList.__iter__)


def _contains(statements: Sequence[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for statement in statements for node in ast.walk(statement))


def _may_change_in_place(node: ast.AST) -> bool:
    is_store = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
    return is_store or isinstance(node, ast.AugAssign) or getattr(node, "attr", "").endswith("_")


def _spliced(value: Value) -> ast.Name:
    """A value that has been read, for use in code that is kept as written."""
    name = ast.Name(value.code, ast.Load())
    name.is_read = True  # type: ignore[attr-defined]
    return name


class MaybeUnbound(Value):
    """A variable that a branch or a loop may have left without a value. It then holds `UNBOUND`."""


UNBOUND = object()


def _bound(value: object, name: str) -> object:
    if value is UNBOUND:
        raise UnboundLocalError(f"cannot access local variable {name!r} where it is not associated with a value")
    return value


class LocalFunction(Value):
    """A function defined inside the one being read. It is read wherever it is called, and cannot be handed on."""

    def __init__(self, tree: ast.FunctionDef) -> None:
        vars(self)["tree"] = tree

    @property
    def code(self) -> str:  # type: ignore[override]
        raise Unreadable("hands on a function that it defines")


class Reader(Recording):
    """`scope` maps the local names of `function`, which is being read, to their values."""

    function: Any
    scope: dict[str, Value]
    # The functions being read, from the outermost on.
    stack: tuple[FunctionType, ...] = ()
    # The expression before the brackets of the latest call.
    called: ast.expr | None = None
    # The methods and functions that are taken to have no effect.
    pure_names = PURE

    def read_call(self, node: ast.Call) -> Value:
        raise NotImplementedError

    def statements(self, body: Sequence[ast.stmt]) -> Value | None:
        for index, node in enumerate(body):
            if isinstance(node, ast.Return):
                return self.expression(node.value) if node.value else literal(None)
            if isinstance(node, ast.If):
                # Where a branch returns, each reads the rest of the function for itself.
                rest = body[index + 1 :] if _contains([node], ast.Return) else []
                then, otherwise = [*node.body, *rest], [*node.orelse, *rest]
                result = self._choose(self.expression(node.test), then, otherwise, self.statements)
                if rest or result is not None:
                    return result
            elif isinstance(node, ast.Raise):
                self._as_written(node, pure=True)
                return RAISED
            else:
                self._statement(node)
        return None

    def _statement(self, node: ast.stmt) -> None:
        if isinstance(node, (ast.Assign, ast.AnnAssign)):
            if node.value is not None:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                unpacks = len(targets) == 1 and isinstance(targets[0], ast.Tuple)
                value = self._unrolled(node.value) if unpacks else self.expression(node.value)
                for target in targets:
                    self._assign(target, value)
        elif isinstance(node, ast.Expr):
            result = self.expression(node.value)
            if self.nodes and self.nodes[-1].op in self.pure_names and self.nodes[-1].targets == (result.code,):
                # A call whose result is dropped is made for its effect: `meter.add(x)` is no tensor's method.
                self.add(dataclasses.replace(self.nodes.pop(), op="call", pure=False))
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            old, operand, name = self._name(node.target.id), self.expression(node.value), self.variable()
            update = ast.unparse(ast.AugAssign(ast.Name(name), node.op, ast.Name(operand.code)))
            self.add(Node("update", (name,), f"{name} = {old.code}; {update}", pure=False, detail=[old.code]))
            self.scope[node.target.id] = Value(name)
        elif isinstance(node, ast.For) and not _contains([node], ast.Return, ast.Break, ast.Continue, ast.Raise):
            iterable = self.expression(node.iter)
            items = None if node.orelse else self._items(iterable)
            if items is None:
                self._as_written(ast.For(node.target, _spliced(iterable), node.body, node.orelse, lineno=0))
            for item in items or ():
                self._assign(node.target, item)
                self.statements(node.body)
        elif isinstance(node, ast.FunctionDef) and not node.decorator_list:
            self.scope[node.name] = LocalFunction(node)
        elif not isinstance(node, ast.Pass):
            self._as_written(node, pure=isinstance(node, ast.Assert) and self._calls_only_metadata(node))

    def _unrolled(self, node: Any) -> Value:
        """A value that is unpacked at once, as in `q, k = (f(x) for x in (q, k))`."""
        loop = node.generators[0] if isinstance(node, (ast.GeneratorExp, ast.ListComp)) else None
        if (
            loop is None
            or loop.ifs
            or node.generators[1:]
            or not isinstance(loop.iter, (ast.Tuple, ast.List))
            or _contains([loop.iter], ast.Starred)
        ):
            return self.expression(node)
        outer, results = self.scope, []
        for item in list(map(self.expression, loop.iter.elts)):
            self.scope = dict(outer)
            self._assign(loop.target, item)
            results.append(self.expression(node.elt))
        self.scope = outer
        return Items.of(results)

    def _calls_only_metadata(self, node: ast.AST) -> bool:
        callees = [call.func for call in ast.walk(node) if isinstance(call, ast.Call)]
        return all(getattr(f, "attr", getattr(f, "id", "")) in (*METADATA, "len", "isinstance") for f in callees)

    def _items(self, value: Value) -> Sequence[Value] | None:
        if isinstance(value, Items):
            return value.items
        if not isinstance(value, Known) or getattr(type(value.value), "__iter__", None) not in _ITERATORS:
            return None
        names = list(value.value._modules)
        children = [child for name in names if (child := self.attribute(value, name)) is not None]
        if len(children) < len(names) or value.value in self.touched or not self.trusts_settings:
            return None
        self.guard(f"[*{value.again}._modules] == {names!r}", f"{value.path or 'it'} has other children")
        return children

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.scope[target.id] = value
        elif isinstance(target, (ast.Tuple, ast.List)) and not _contains(target.elts, ast.Starred):
            if not isinstance(value, Items) or len(value.items) != len(target.elts):
                names = tuple(self.variable() for _ in target.elts)
                self.add(Node("unpack", names, f"[{', '.join(names)}] = {value.code}", (value,)))
                value = Items.of(map(Value, names))
            for element, item in zip(target.elts, value.items, strict=True):
                self._assign(element, item)
        else:
            self._as_written(ast.Assign([target], _spliced(value), lineno=0))

    def _choose(self, test: Value, then: Any, otherwise: Any, read: Callable[[Any], Value | None]) -> Any:
        """Read the branch that a guard can vouch for. Failing that read both, and merge what they leave."""
        outcome = self.decide(test)
        if outcome is not None:
            return read(then if outcome else otherwise)
        outer, scope, checked, ends = self.nodes, self.scope, self.checked, []
        branches: tuple[list[Node], ...] = [], []
        for branch, code in zip(branches, (then, otherwise), strict=True):
            self.nodes, self.scope, self.checked = branch, dict(scope), set(checked)
            if (result := read(code)) is not RAISED:
                ends.append((branch, self.scope if result is None else {**self.scope, "return": result}))
        self.nodes, self.checked = outer, checked

        def merged(values: Sequence[Value]) -> Value:
            if all(value is values[0] for value in values):
                return values[0]
            if all(isinstance(v, Items) and len(v.items) == len(values[0].items) for v in values):  # type: ignore[attr-defined]
                return Items.of(map(merged, zip(*(v.items for v in values), strict=True)))  # type: ignore[attr-defined]
            name = self.variable()
            for (branch, _), value in zip(ends, values, strict=True):
                branch.append(Node("merge", (name,), f"{name} = {value.code}", (value,)))
            return (MaybeUnbound if any(isinstance(value, MaybeUnbound) for value in values) else Value)(name)

        unbound = MaybeUnbound(self.constant(UNBOUND))
        names = dict.fromkeys(name for _, scope in ends for name in scope)
        self.scope = {
            name: merged([scope.get(name, RAISED if name == "return" else unbound) for _, scope in ends])
            for name in names
        }
        pure = all(node.pure for branch in branches for node in branch)
        self.add(Node("if", (), test.code, (test,), pure, branches=branches))
        return self.scope.pop("return", None) if ends else RAISED

    def _as_written(self, node: Any, pure: bool = False) -> Value:
        """Keep a statement or an expression as it is, but for the names in it."""
        if _contains([node], ast.Return) and len(self.stack) > 1:
            raise Unreadable("returns from inside a loop or a with or try block")
        if _contains([node], ast.FunctionDef):
            raise Unreadable("defines a function inside a loop or a with or try block")
        node, is_expression = copy.deepcopy(node), isinstance(node, ast.expr)
        names = [name for name in ast.walk(node) if isinstance(name, ast.Name) and not hasattr(name, "is_read")]
        # Names that it assigns get new variables, which start with the old values.
        assigned = {name.id: self.variable() for name in names if not isinstance(name.ctx, ast.Load)}
        before = {name: self.scope.get(name) or MaybeUnbound(self.constant(UNBOUND)) for name in assigned}
        lines = [f"{variable} = {before[name].code}" for name, variable in assigned.items()]
        kinds = {name: MaybeUnbound if isinstance(old, MaybeUnbound) else Value for name, old in before.items()}
        after = {name: kinds[name](variable) for name, variable in assigned.items()}
        handled = [self.scope[name.id] for name in names if name.id in self.scope]
        for part in ast.walk(node):
            if isinstance(part, ast.Subscript) and not isinstance(part.ctx, ast.Load):
                # It may replace a module in a list.
                roots = [self.scope.get(name.id, RAISED) for name in ast.walk(part.value) if isinstance(name, ast.Name)]
                self.touch(*roots)
        for name in names:
            value = after.get(name.id) or self.scope.get(name.id)
            if value is None:
                name.id = self._name(name.id).code if self._is_local(name.id) else self._global(name.id)
            else:
                name.id = self._read(value, name.id) if isinstance(name.ctx, ast.Load) else value.code
        result = self.variable()
        lines.append(f"{result} = {ast.unparse(node)}" if is_expression else ast.unparse(node))
        op = "generator" if _contains([node], ast.GeneratorExp) else "code"
        changed = [value.code for value in handled] if any(map(_may_change_in_place, ast.walk(node))) else []
        self.add(Node(op, (*assigned.values(), *[result] * is_expression), "\n".join(lines), pure=pure, detail=changed))
        if not is_expression:  # A comprehension keeps its names to itself.
            self.scope |= after
        return Value(result)

    def touch(self, *values: Value) -> None:
        for value in values:
            if isinstance(value, Known) and isinstance(value.value, nn.Module):
                self.touched.update(value.value.modules())

    def _is_local(self, name: str) -> bool:
        code = self.function.__code__
        return name in self.scope or name in code.co_varnames or name in code.co_cellvars

    def _global(self, name: str) -> str:
        """Code that fetches a name of the function's closure, its module or the builtins."""
        code, function = self.function.__code__, self.function
        if name in code.co_freevars:
            cell = function.__closure__[code.co_freevars.index(name)]  # type: ignore[index]
            return self.constant(cell.cell_contents) if name == "__class__" else f"{self.constant(cell)}.cell_contents"
        if name not in function.__globals__ and hasattr(builtins, name):
            return self.constant(getattr(builtins, name))
        return f"{self.constant(function.__globals__)}[{name!r}]"

    def _read(self, value: Value, name: str) -> str:
        return f"{self.constant(_bound)}({value.code}, {name!r})" if isinstance(value, MaybeUnbound) else value.code

    def _name(self, name: str) -> Value:
        if isinstance(value := self.scope.get(name), MaybeUnbound):
            return self.emit("merge", self._read(value, name), value)
        if value is not None:
            return value
        if self._is_local(name):
            return Value(self.variable())  # Never assigned, so that reading it raises as it would have.
        code = self._global(name)
        try:
            found = eval(code, dict(self.constants))
        except (KeyError, ValueError):
            return self.emit("code", code, pure=False)
        return Known(code, found) if code.isidentifier() else self.fetch(code, code, found, stable=False)

    def expression(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Constant):
            return Known(
                f"({ast.unparse(node)})" if type(node.value) in (int, float) else ast.unparse(node), node.value
            )
        if isinstance(node, ast.Name):
            return self._name(node.id)
        if isinstance(node, ast.Attribute):
            return self.read_attribute(self.expression(node.value), node.attr)
        if isinstance(node, ast.Call):
            return self.read_call(node)
        if isinstance(node, ast.IfExp):
            return self._choose(self.expression(node.test), node.body, node.orelse, self.expression)
        if isinstance(node, ast.BoolOp):
            first, rest = self.expression(node.values[0]), node.values[1:]
            second = ast.BoolOp(node.op, rest) if len(rest) > 1 else rest[0]
            then, otherwise = (second, None) if isinstance(node.op, ast.And) else (None, second)
            return self._choose(
                first, then, otherwise, lambda operand: first if operand is None else self.expression(operand)
            )
        if isinstance(node, ast.Tuple) and not _contains(node.elts, ast.Starred):
            return Items.of(map(self.expression, node.elts))
        if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Subscript, ast.Tuple, ast.List)) or (
            isinstance(node, ast.Compare) and len(node.ops) == 1
        ):
            return self._operation(node)
        return self._as_written(node)

    def call_local(self, function: Any, values: Sequence[Value]) -> Value:
        arguments, outer = function.tree.args, (self.scope, self.stack)
        is_plain = not (arguments.vararg or arguments.kwarg or arguments.kwonlyargs or arguments.posonlyargs)
        if (
            not is_plain
            or len(values) != len(arguments.args)
            or function not in self.scope.values()
            or len(self.stack) > 16
        ):
            raise Unreadable("calls a function that it defines in a way that is not read")
        self.scope = self.scope | {argument.arg: value for argument, value in zip(arguments.args, values, strict=True)}
        self.stack = *self.stack, self.function
        result = self.statements([*function.tree.body, ast.Return(None)])
        self.scope, self.stack = outer
        return result or literal(None)

    def read_attribute(self, base: Value, name: str) -> Value:
        if isinstance(base, Known) and (found := self.attribute(base, name)) is not None:
            return found
        base = self.same_shape(base) if name in ("shape", "ndim", "device") else base
        return self.emit(name if name in METADATA else "code", f"{base.code}.{name}", base, pure=name in METADATA)

    def same_shape(self, value: Value) -> Value:
        """A norm's input in place of its result, so that asking for a shape does not part it from the next layer."""
        return self.shaped_like.get(value.code, value)

    def _operation(self, node: Any) -> Value:
        operands: list[Value] = []

        def template(part: Any, is_root: bool = False) -> Any:
            """The expression with `{0}` and so on in place of its operands, which are read from left to right."""
            if isinstance(part, list):
                return [template(each) for each in part]
            is_collection = isinstance(part, (ast.Tuple, ast.List)) and isinstance(node, (ast.Subscript, ast.Compare))
            if is_root or is_collection or isinstance(part, (ast.Slice, ast.Starred)):
                return type(part)(**{name: template(each) for name, each in ast.iter_fields(part)})
            if not isinstance(part, ast.expr):
                return part
            operands.append(self.expression(part))
            return ast.Name(f"{{{len(operands) - 1}}}")

        text = ast.unparse(template(node, is_root=True))
        is_identity = isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot))
        if isinstance(node, ast.Subscript) and text == "{0}[{1}]" and (item := self._item(node, *operands)) is not None:
            return item
        if (folded := self.folded(text, operands)) is not None:
            return folded
        if is_identity and isinstance(operands[0], Present) and operands[1].code == "None":
            return literal(isinstance(node.ops[0], ast.IsNot))
        are_known = all(isinstance(operand, Known) if is_identity else is_data(operand) for operand in operands)
        if operands and are_known and not isinstance(node, ast.List) and (found := self.evaluate(text, *operands)):  # type: ignore[arg-type]
            return found
        names = {ast.Subscript: "getitem", ast.Compare: "compare", ast.Tuple: "tuple", ast.List: "tuple"}
        op = names.get(type(node)) or _OPERATORS.get(type(node.op), "operator")
        return self.emit(op, text.format(*(operand.code for operand in operands)), *operands)

    def folded(self, text: str, operands: list[Value]) -> Value | None:
        """The value of an operator, with `{0}` and so on in `text`, if that needs no node."""
        return None

    def _item(self, node: ast.Subscript, base: Value, index: Value) -> Value | None:
        if isinstance(base, Known) and libraries.makes_activations(base.value) and is_data(index):
            is_only_called = node is self.called and not self.has_effects
            return self._activation(base, self.pin(index)) if is_only_called else None  # type: ignore[arg-type]
        if not isinstance(index, Known) or type(index.value) is not int or self.may_have_changed(index):
            return None
        items = self._items(base)
        return items[self.pin(index)] if items is not None and -len(items) <= index.value < len(items) else None

    def _activation(self, table: Known, name: Any) -> Value | None:
        """The forward of such a module as the table would make."""
        if name not in table.value:
            return None
        self.pin(Known("", table.value.get(name), f"{table.again}.get({name!r})"))
        module = Known(self.constant(made := table.value[name]), made)
        return Known(f"{module.code}.forward", made.forward, receiver=module)
