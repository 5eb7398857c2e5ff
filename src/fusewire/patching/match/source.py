"""A function's syntax tree, proved to be the code that runs, and its decorators around another function."""

import ast
import contextlib
import copy
import dis
import functools
import linecache
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from fusewire.patching.match.graph import Unreadable

# Each would notice that the function's variables have other names, or would read them later than the reader knows.
_REFUSED = (ast.Lambda, ast.ClassDef, ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal, ast.NamedExpr, ast.Match)
_IMPORTS = (ast.Import, ast.ImportFrom)
_INTROSPECTION = {"locals", "globals", "vars", "dir", "eval", "exec", "_getframe", "currentframe"}


def definition_of(function: object) -> ast.FunctionDef:
    """The tree, with private names and `super()` spelled out. Raises `Unreadable` if there is none to trust."""
    found = _definition(function, function.__code__) if isinstance(function, FunctionType) else "is not plain Python"
    if isinstance(found, str):
        raise Unreadable(found)
    return found


@functools.lru_cache(maxsize=1024)
def _definition(function: FunctionType, code: CodeType) -> ast.FunctionDef | str:
    tree = verified_tree(code, function.__globals__)
    if tree is None:
        return "has no source, or not the one that runs"
    nodes = [node for statement in tree.body for node in ast.walk(statement)]
    consumed = [part for node in nodes if isinstance(node, ast.Call) for part in node.args]
    consumed += [
        node.value for node in nodes if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple)
    ]
    for node in nodes:
        is_lazy = isinstance(node, ast.GeneratorExp) and node not in consumed
        if isinstance(node, _REFUSED + _IMPORTS) or is_lazy or (isinstance(node, ast.ExceptHandler) and node.name):
            return f"has a construct that is not read ({type(node).__name__}, line {node.lineno})"  # type: ignore[attr-defined]
    if names := _INTROSPECTION.intersection(code.co_names):
        return f"uses {min(names)}"
    for node in nodes:
        field = "id" if isinstance(node, ast.Name) else "attr"
        if (name := getattr(node, field, "")).startswith("__") and not name.endswith("__"):
            setattr(node, field, next((n for n in code.co_names + code.co_varnames if n.endswith(name)), name))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super" and not node.args:
            node.args = [ast.Name(name, ast.Load()) for name in ("__class__", code.co_varnames[0])]
    return tree


def verified_tree(code: CodeType, scope: dict[str, Any]) -> ast.FunctionDef | None:
    """The source of this code, if that compiles to it."""
    body = _parse("".join(linecache.getlines(code.co_filename, scope)))
    outside = [node for node in body if not isinstance(node, (ast.ClassDef, ast.FunctionDef))]
    imports = [node for statement in outside for node in ast.walk(statement) if isinstance(node, _IMPORTS)]
    for owner in [node for node in body if code.co_firstlineno <= (node.end_lineno or 0)][:1]:
        _prune(owner := copy.copy(owner), code)
        # Imports change how calls compile. A notebook compiles each statement without them.
        for statements in ([*imports, owner], [owner]):
            try:
                module = compile(ast.Module(statements, []), code.co_filename, "exec", dont_inherit=True)
            except SyntaxError:  # A cell may have a `__future__` import after others.
                continue
            if any(found.co_firstlineno == code.co_firstlineno and _same(found, code) for found in _nested(module)):
                trees = list(_definitions(owner, code))
                return copy.deepcopy(trees[0]) if len(trees) == 1 else None
    return None


@functools.lru_cache(maxsize=1024)
def assigned_attributes(function: FunctionType, owner: type) -> frozenset[str]:
    """The attributes that this function assigns, or that a method of the class does after its construction."""
    classes = [base for base in owner.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
    # `set_processor` is how a user of diffusers configures an attention layer.
    later = [(name, method) for base in classes for name, method in vars(base).items() if name != "set_processor"]
    methods = [undecorated(method) for name, method in later if "init" not in name]
    codes = [found.__code__ for found in (function, *methods) if isinstance(found, FunctionType)]
    stores = ("STORE_ATTR", "DELETE_ATTR")
    return frozenset(step.argval for code in codes for step in dis.get_instructions(code) if step.opname in stores)


def forwarded_call(function: FunctionType, bound: tuple[Any, ...] = ()) -> tuple[Any, ast.Call] | None:
    """For a wrapper that only returns one call: the callee, and the call. Its first arguments are `bound`."""
    code = function.__code__
    match getattr(_wrapper_tree(function, code), "body", None):
        case [ast.Return(ast.Call() as call)] if not any(isinstance(node, ast.Call) for node in ast.walk(call.func)):
            with contextlib.suppress(AttributeError, LookupError, NameError, ValueError):
                cells = zip(code.co_freevars, [cell.cell_contents for cell in function.__closure__ or ()], strict=True)
                names = dict(cells) | dict(zip(code.co_varnames, bound, strict=False))
                return eval(ast.unparse(call.func), function.__globals__, names), call
    return None


@functools.lru_cache(maxsize=64)
def _wrapper_tree(function: FunctionType, code: CodeType) -> ast.FunctionDef | None:
    return verified_tree(code, function.__globals__)


def undecorated(function: Any) -> Any:
    """The function inside any wrappers that `redecorated` can rebuild."""
    inner = getattr(function, "__wrapped__", None)
    return undecorated(inner) if inner is not None and _cells_holding(inner, function) else function


def redecorated(function: Any, replacement: Any) -> Any:
    """Copies of the function's wrappers, around `replacement`. The decorators themselves do not run again."""
    if undecorated(function) is function:
        return replacement
    holding, inner = _cells_holding(function.__wrapped__, function), redecorated(function.__wrapped__, replacement)
    closure = tuple(CellType(inner) if index in holding else cell for index, cell in enumerate(function.__closure__))
    wrapper = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, closure)
    wrapper.__kwdefaults__ = function.__kwdefaults__
    return wrapper


def _cells_holding(inner: object, wrapper: object) -> list[int]:
    found = []
    for index, cell in enumerate(wrapper.__closure__ or ()) if isinstance(wrapper, FunctionType) else ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            found += [index] * (cell.cell_contents is inner)
    return found


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(text).body
    except (SyntaxError, ValueError):
        return []


def _prune(owner: ast.stmt, code: CodeType) -> None:
    """A class's other methods would only take time to copy and compile."""
    if isinstance(owner, ast.ClassDef):
        owner.body = [node for node in owner.body if any(_definitions(node, code))] or owner.body


def _definitions(root: ast.AST, code: CodeType) -> Iterator[ast.FunctionDef]:
    for node in ast.walk(root):
        if isinstance(node, ast.Lambda) and (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno):
            if tuple(argument.arg for argument in node.args.args) == code.co_varnames[: code.co_argcount]:
                yield ast.FunctionDef(code.co_name, node.args, [ast.Return(node.body)], [])  # type: ignore[call-overload]
        elif isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno == code.co_firstlineno:
                yield node


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _same(found: Any, expected: Any) -> bool:
    if not isinstance(found, CodeType) or not isinstance(expected, CodeType):
        return type(found) is type(expected) and found == expected
    fields = ("co_code", "co_names", "co_varnames", "co_freevars", "co_argcount", "co_kwonlyargcount")
    return (
        all(getattr(found, field) == getattr(expected, field) for field in fields)
        and len(found.co_consts) == len(expected.co_consts)
        and all(map(_same, found.co_consts, expected.co_consts))
    )
