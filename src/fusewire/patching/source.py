"""A method's syntax tree, proved to be the code that runs, and a new function from an edited copy of it."""

import ast
import contextlib
import copy
import functools
import linecache
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any


class Source:
    """`tree` is the function's definition. Edit it, then `build`."""

    def __init__(self, function: FunctionType, statements: list[ast.stmt]) -> None:
        self._function = function
        self._module = ast.Module(copy.deepcopy(statements), [])
        self.tree: Any = next(_definitions(self._module, function.__code__), None)

    def compiled(self) -> CodeType | None:
        original = self._function.__code__
        module = compile(ast.fix_missing_locations(self._module), original.co_filename, "exec", dont_inherit=True)
        place = original.co_name, original.co_firstlineno
        return next((code for code in _nested(module) if (code.co_name, code.co_firstlineno) == place), None)

    def build(self) -> FunctionType:
        """The edited function. It keeps the original's globals, defaults and line numbers, and runs nothing else."""
        original, code = self._function, self.compiled()
        assert code is not None
        cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
        closure = tuple(cells[name] for name in code.co_freevars)
        function = FunctionType(code, original.__globals__, original.__name__, original.__defaults__, closure)
        function.__kwdefaults__ = original.__kwdefaults__
        return function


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


def source_of(function: object) -> Source | None:
    """Of the undecorated function. None if it is missing, or has changed since it was imported."""
    function = undecorated(function)
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        return None
    code = function.__code__
    body = _parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    owners = [node for node in body if node.lineno <= code.co_firstlineno <= (node.end_lineno or 0)]
    for owner in owners:
        _prune(owner := copy.copy(owner), code)
        imports = [node for node in body if isinstance(node, (ast.Import, ast.ImportFrom))]
        # Imports change how calls compile. A notebook compiles each statement without them.
        for statements in ([*imports, owner], [owner]):
            source = Source(function, statements)
            if source.tree is not None and _same(source.compiled(), code):
                return source
    return None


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
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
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
