"""Redirecting the steps of a `forward` that can be fused to a `Flow`, and leaving all the rest as it is.

    h = residual + self.drop(h)         h = flow.add(residual, h, "norm", ("mlp", 0), (None, "drop"))
    residual = h                        residual = h
    h = self.mlp(self.norm(h))          h = self.mlp(flow.norm("norm", h, ("mlp", 0)))

Each of the flow's methods falls back on the step as it was written, so a pattern only has to be worth trying.
"""

import ast
import copy
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from fusewire.ops.products import MOST_WEIGHTS
from fusewire.patching import dataflow as flows

# The keyword by which a rewritten function takes its flow.
FLOW = "_fusewire_flow"
# The names of the patterns that other rules look for.
ADD_NORM, PROJECTIONS, FEEDS_READER, ROPE = "add + norm", "projections", "norm feeds its reader", "rope"


def _flow_call(method: str, *arguments: Any) -> ast.Call:
    values = [value if isinstance(value, ast.expr) else ast.Constant(value) for value in arguments]
    return ast.Call(ast.Attribute(ast.Name(FLOW, ast.Load()), method, ast.Load()), values, [])


class Rewrite(ast.NodeTransformer):
    """`roles` gives each child's, or global function's, part: "norm", "dropout", "linear", "gate" or "rotation".

    Afterwards `fused` names the patterns found, `readers` the calls that alone read a norm's result, and
    `siblings` the layers that share an input.
    """

    def __init__(self, function: ast.FunctionDef, roles: Mapping[str, str]) -> None:
        self.fused: list[str] = []
        self.readers: set[tuple[str, flows.Slot]] = set()
        self.siblings: list[tuple[Any, ...]] = []
        self._roles = roles
        self._edits: dict[ast.AST, Callable[[Any], ast.AST]] = {}
        self._plan(function.body, [])
        function.body = [self.visit(statement) for statement in function.body]
        function.args.kwonlyargs.append(ast.arg(FLOW))
        function.args.kw_defaults.append(None)

    def visit(self, node: ast.AST) -> Any:
        node, edit = self.generic_visit(node), self._edits.get(node)
        return node if edit is None else ast.copy_location(edit(node), node)

    def _with(self, role: str) -> Collection[str]:
        return [name for name, found in self._roles.items() if found == role]

    def _plan(self, statements: list[ast.stmt], afterwards: list[ast.stmt]) -> None:
        for index, statement in enumerate(statements):
            rest = statements[index:] + afterwards
            if isinstance(statement, ast.If):
                self._plan(statement.body, rest[1:])
                self._plan(statement.orelse, rest[1:])
            elif isinstance(statement, flows.SIMPLE):
                for call in flows.calls(statement):
                    if flows.only_argument(call, self._with("norm")) is not None:
                        self._plan_norm(call, statements[:index], rest)
                    elif flows.name_of(call.func) in self._with("rotation"):
                        self._plan_rotation(call)
                self._plan_gates(statement)
        self._plan_layers(statements)

    def _plan_norm(self, call: ast.Call, before: list[ast.stmt], rest: list[ast.stmt]) -> None:
        name, reader = flows.callee(call), flows.only_receiver(call, rest)
        add, place, conditions = _add_before(call, before, rest)
        if add is not None:
            statements = before + rest
            dropouts = self._plan_dropouts(add, statements[place - 1] if place else None, statements[place:])
            # Where a branch will run first, the sum may never reach this norm as it is.
            ahead = functools.reduce(_unless, conditions, ast.Constant(name))
            self._edits[add] = lambda node: _flow_call("add", node.left, node.right, ahead, reader, dropouts)
            self.fused.append(ADD_NORM)
        elif reader is not None:
            self.fused.append(FEEDS_READER)
        else:
            return
        self._edits[call] = lambda node: _flow_call("norm", name, node.args[0], reader)
        self.readers |= {reader} if reader else set()

    def _plan_dropouts(self, add: ast.BinOp, previous: ast.stmt | None, rest: list[ast.stmt]) -> tuple[str | None, ...]:
        """For each operand, the dropout that the add takes over."""
        for side, (operand, other) in enumerate(itertools.permutations((add.left, add.right))):
            call: Any = operand
            name = flows.name_of(operand)
            if name is not None and previous is not None and flows.assigned(previous) == name:
                first = next(flows.calls(rest[0]), None)
                runs_first = first is None or (first.args and first.args[0] is add)
                call = (
                    getattr(previous, "value", None)
                    if runs_first and flows.later_reads(name, rest) == [operand]
                    else None
                )
            if flows.name_of(other) and call and flows.only_argument(call, self._with("dropout")) is not None:
                self._edits[call] = lambda node: node.args[0]
                return (None, flows.callee(call)) if side else (flows.callee(call), None)
        return None, None

    def _plan_rotation(self, call: ast.Call) -> None:
        if len(call.args) == 4 and not call.keywords and not any(isinstance(a, ast.Starred) for a in call.args):
            self._edits[call] = lambda node: _flow_call("rope", flows.name_of(node.func), node.func, *node.args)
            self.fused.append(ROPE)

    def _plan_gates(self, statement: ast.stmt) -> None:
        for node in ast.walk(statement):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
                # The activation runs after both operands, which nothing can tell if the other is a name or a layer's.
                for side, (operand, other) in enumerate(itertools.permutations((node.left, node.right))):
                    harmless = side or flows.name_of(other) or flows.only_argument(other, self._with("linear"))
                    if harmless and flows.only_argument(operand, self._with("gate")) is not None:
                        self._edits[node] = _gate_on_the_right if side else _gate_on_the_left
                        self.fused.append("gated activation")
                        break

    def _plan_layers(self, statements: list[ast.stmt]) -> None:
        found = [
            (index, call)
            for index, statement in enumerate(statements)
            for call in (flows.calls(statement) if isinstance(statement, flows.SIMPLE) else ())
            if flows.only_argument(call, self._with("linear")) is not None
        ]
        while found:
            size = next(n for n in range(MOST_WEIGHTS, 0, -1) if n == 1 or _are_siblings(found[:n], statements))
            group, found = [call for _, call in found[:size]], found[size:]
            names = tuple(map(flows.callee, group))
            if len(group) > 1:
                self.fused.append(PROJECTIONS)
                self.siblings.append(names)
            # The first call runs them all, and the others collect their results.
            for call, layers in zip(group, (names, *zip(names[1:], strict=True)), strict=True):
                self._edits[call] = functools.partial(_projection, layers)


def _add_before(call: ast.Call, before: list[ast.stmt], rest: list[ast.stmt]) -> tuple[Any, int, list[ast.expr]]:
    """The addition whose sum this norm takes, its statement's place, and the conditions of the branches between."""
    argument, name = call.args[0], flows.name_of(call.args[0])
    if _is_add(argument):
        return argument, len(before), []
    conditions: list[ast.expr] = []
    for place in reversed(range(len(before))) if name and next(flows.calls(rest[0])) is call else ():
        earlier = before[place]
        target, value = flows.assigned(earlier), getattr(earlier, "value", None)
        if isinstance(earlier, ast.If) and not earlier.orelse and not any(flows.calls(earlier.test)):
            conditions.append(earlier.test)
        elif target is None or any(flows.reads(condition, target) for condition in conditions):
            break
        elif target == name and _is_add(value):
            # The fused sum's gradient lacks the norm's share, which a hook on it would notice.
            aliases = [flows.assigned(statement) for statement in before[place:]]
            is_private = all(flows.stays_inside(alias, rest) for alias in aliases if alias)
            return (value, place, conditions) if is_private else (None, 0, [])
        elif target == name or flows.name_of(value) is None:
            break
    return None, 0, []


def _is_add(node: ast.AST | None) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)


def _unless(value: ast.expr, condition: ast.expr) -> Any:
    return ast.IfExp(copy.deepcopy(condition), ast.Constant(None), value)


def _projection(layers: tuple[str | None, ...], node: Any) -> ast.Call:
    return _flow_call("project", layers, node.args[0])


def _gate_on_the_left(node: Any) -> ast.Call:
    return _flow_call("gate", flows.callee(node.left), node.left.args[0], node.right)


def _gate_on_the_right(node: Any) -> ast.Call:
    return _flow_call("gate_after", node.left, flows.callee(node.right), node.right.args[0])


def _are_siblings(group: Sequence[tuple[int, ast.Call]], statements: list[ast.stmt]) -> bool:
    """Different layers on one name, in adjacent statements that do nothing else with it, and nothing in place."""
    name, places = flows.name_of(group[0][1].args[0]), [index for index, _ in group]
    if name is None or len({flows.callee(call) for _, call in group}) < len(group):
        return False
    span = statements[places[0] : places[-1] + 1]
    return (
        len(span) == len(set(places))
        and not any(getattr(call.func, "attr", "").endswith("_") for s in span for call in flows.calls(s))
        and not any(flows.binds(statement, name) for statement in span[:-1])
        and {use for statement in span for use in flows.reads(statement, name)} == {call.args[0] for _, call in group}
    )
