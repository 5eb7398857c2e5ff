"""Questions about where a value goes in a method's syntax tree. Where the answer is unsure, it is no."""

import ast
from collections.abc import Collection, Iterator, Sequence

SIMPLE = (ast.Assign, ast.AnnAssign, ast.Return, ast.Expr)
_HIDDEN_FLOW = (
    ast.Lambda,
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    ast.NamedExpr,
    ast.Global,
    ast.Nonlocal,
)
_INTROSPECTION = ("locals", "vars", "eval", "exec")
# What may be asked of a tensor without depending on its dtype.
_SHAPE_QUESTIONS = ("shape", "size", "ndim", "dim", "device")

# A call's argument: by position or by keyword.
Slot = int | str


def is_transparent(function: ast.FunctionDef) -> bool:
    """Whether names are read and bound only where they stand, and `self` is the module throughout."""
    if [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)][:1] != ["self"]:
        return False
    for node in (node for statement in function.body for node in ast.walk(statement)):
        if isinstance(node, _HIDDEN_FLOW):
            return False
        if isinstance(node, ast.Name) and (node.id in _INTROSPECTION or (node.id == "self" and not _reads(node))):
            return False
    return True


def _reads(name: ast.Name) -> bool:
    return not isinstance(name.ctx, ast.Store)


def callee(node: ast.AST) -> str | None:
    """The name in a call of `self.name(...)`."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and name_of(node.func.value) == "self":
        return node.func.attr
    return None


def name_of(node: ast.AST | None) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def only_argument(node: ast.AST, children: Collection[str]) -> ast.expr | None:
    """The argument in a call of `self.child(argument)`."""
    if isinstance(node, ast.Call) and callee(node) in children and len(node.args) == 1 and not node.keywords:
        return None if isinstance(node.args[0], ast.Starred) else node.args[0]
    return None


def calls(node: ast.AST) -> Iterator[ast.Call]:
    """In the order in which they run. Comprehensions have names of their own, and are passed over."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
            yield from calls(child)
    if isinstance(node, ast.Call):
        yield node


def reads(node: ast.AST, name: str) -> list[ast.AST]:
    updated = [found.target for found in ast.walk(node) if isinstance(found, ast.AugAssign)]
    names = [found for found in ast.walk(node) if isinstance(found, ast.Name) and found.id == name]
    return [found for found in names if _reads(found) or found in updated]


def binds(statement: ast.stmt, name: str) -> bool:
    """Whether the statement is sure to give the name a new value."""
    if not isinstance(statement, SIMPLE) or getattr(statement, "value", None) is None:
        return False
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
    return any(name_of(part) == name for target in targets for part in getattr(target, "elts", [target]))


def assigned(statement: ast.stmt) -> str | None:
    """The name in `name = value`."""
    return name_of(statement.targets[0]) if isinstance(statement, ast.Assign) and len(statement.targets) == 1 else None


def later_reads(name: str, statements: Sequence[ast.stmt]) -> list[ast.AST]:
    """Every read of the name that may see the value which it has before these statements."""
    found = []
    for statement in statements:
        found += reads(statement, name)
        if binds(statement, name) or isinstance(statement, ast.Return):
            break
    return found


def stays_inside(name: str, statements: Sequence[ast.stmt]) -> bool:
    """Whether the value only meets arithmetic and the module's own calls, so that nobody can ask for its gradient."""
    users = {child: node for root in statements for node in ast.walk(root) for child in ast.iter_child_nodes(node)}
    for use in later_reads(name, statements):
        user = users[use]
        user = users[user] if isinstance(user, ast.keyword) else user
        if not (isinstance(user, ast.BinOp) or callee(user) or getattr(user, "attr", None) in _SHAPE_QUESTIONS):
            return False
    return True


def receiver(value: ast.AST, statement: ast.stmt) -> tuple[str, Slot] | None:
    """The child or method that takes this very node as an argument, and where."""
    for call in calls(statement):
        name = callee(call)
        if name is not None and not any(isinstance(argument, ast.Starred) for argument in call.args):
            slots: list[tuple[Slot | None, ast.expr]] = [
                *enumerate(call.args),
                *((k.arg, k.value) for k in call.keywords),
            ]
            for slot, argument in slots:
                if argument is value and slot is not None:
                    return name, slot
    return None


def only_receiver(value: ast.expr, statements: Sequence[ast.stmt]) -> tuple[str, Slot] | None:
    """The one call that gets `value`, a part of the first statement, directly or by a name in the next."""
    name = assigned(statements[0])
    if name is None or getattr(statements[0], "value", None) is not value:
        return receiver(value, statements[0])
    uses = later_reads(name, statements[1:])
    return receiver(uses[0], statements[1]) if len(uses) == 1 and isinstance(statements[1], SIMPLE) else None


def layers_reading(function: ast.FunctionDef, slot: Slot, layers: Collection[str]) -> tuple[str, ...]:
    """The `layers` that a parameter goes to, if it goes nowhere else."""
    parameters = [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)][1:]
    name = slot if isinstance(slot, str) else parameters[slot] if slot < len(parameters) else None
    if name not in parameters or not is_transparent(function):
        return ()
    users = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
    found = []
    for use in later_reads(name, function.body):
        user = users[use]
        if only_argument(user, layers) is use:
            found.append(callee(user) or "")
        elif not (isinstance(user, ast.Attribute) and user.attr in _SHAPE_QUESTIONS):
            return ()
    return tuple(dict.fromkeys(found))
