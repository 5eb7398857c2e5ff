"""Proving that a module's loop over its blocks does nothing with one block's result but give it to the next."""

import ast
import functools
import sys
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from fusewire.patching.match.source import undecorated, verified_tree

# The modules whose frames lie between a loop and a block's fusion.
_CALLING = ("fusewire.", "torch.nn.modules.module", "transformers.modeling_layers")


class Loop(NamedTuple):
    code: CodeType
    lines: range
    # Takes the module, and gives the list of blocks, where the loop stops in it, and where it runs other code.
    extent: FunctionType

    def calls_all_in_a_row(self, owner: nn.Module, blocks: list[nn.Module]) -> bool:
        members, stop, breaks = self.extent(owner)
        are_all = type(members) is nn.ModuleList and list(members._modules.values())[:stop] == blocks
        return are_all and len(set(blocks)) == len(blocks) and not any(place in range(len(blocks)) for place in breaks)

    def is_calling(self) -> bool:
        """Whether the block that is running was called by this loop, and not by a hook or other code."""
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__", "").startswith(_CALLING):
            frame = frame.f_back
        return frame.f_code is self.code and frame.f_lineno in self.lines


def loop_of(owner: nn.Module) -> Loop | None:
    function = undecorated(type(owner).forward)
    return _loop_in(function, function.__code__) if isinstance(function, FunctionType) else None


@functools.lru_cache(maxsize=128)
def _loop_in(function: FunctionType, code: CodeType) -> Loop | None:
    tree = verified_tree(code, function.__globals__)
    for loop in (node for node in getattr(tree, "body", ()) if isinstance(node, ast.For)):
        index: ast.expr | None = None
        match loop.target, loop.iter:
            case ast.Tuple([index, target]), ast.Call(ast.Name("enumerate"), [blocks], []):
                pass
            case target, blocks:
                pass
        match blocks:
            case ast.Subscript(blocks, ast.Slice(None, stop, None)):
                pass
            case _:
                stop = None
        breaks = _breaks_in(loop.body[:-1], index, loop.body[-1])
        extent = ast.Tuple([blocks, stop or ast.Constant(None), ast.Tuple(breaks or [], ast.Load())], ast.Load())
        reads_only_the_module = _names_in(extent) == [code.co_varnames[0]] * len(_names_in(extent))
        is_plain = breaks is not None and _only_passes_on(loop.body[-1], target)
        if isinstance(blocks, ast.Attribute) and reads_only_the_module and is_plain:
            fetch = eval(f"lambda {code.co_varnames[0]}: {ast.unparse(extent)}")
            return Loop(code, range(loop.body[-1].lineno, (loop.end_lineno or 0) + 1), fetch)
    return None


def _breaks_in(statements: list[ast.stmt], index: ast.expr | None, call: ast.stmt) -> list[ast.expr] | None:
    """The numbers of the blocks before which these statements do more than pick arguments. None if it may be any."""
    breaks, own = [], {"()", *(name for target in getattr(call, "targets", ()) for name in _names_in(target))}
    fixed = own | {getattr(getattr(getattr(call, "value", None), "func", None), "id", ""), getattr(index, "id", "")}
    for statement in statements:
        match statement, index:
            case ast.If(ast.Compare(ast.Name(name), [ast.Eq()], [number]), _, []), ast.Name(counter) if name == counter:
                if any(isinstance(node, (ast.Break, ast.Continue, ast.Return)) for node in ast.walk(statement)):
                    return None
                breaks.append(number)
            case ast.Assign([ast.Name(name)], value), _ if name not in fixed and own.isdisjoint(_names_in(value)):
                pass
            case _:
                return None
    return breaks


def _only_passes_on(call: ast.stmt, target: ast.expr) -> bool:
    match call, target:
        case ast.Assign([ast.Name(result)], ast.Call(ast.Name(callee), [ast.Name(first), *rest], more)), ast.Name(
            block
        ):
            others = [name for argument in (*rest, *more) for name in _names_in(argument)]
            return callee == block and first == result and not {result, "()"}.intersection(others)
    return False


def _names_in(tree: ast.AST) -> list[str]:
    """With "()" for each call, which could do anything."""
    return [getattr(node, "id", "()") for node in ast.walk(tree) if isinstance(node, (ast.Name, ast.Call))]
