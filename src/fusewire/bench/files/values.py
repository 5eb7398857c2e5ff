"""Sizes, shapes, dtypes and arithmetic, from text."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import torch

from fusewire.bench.errors import UsageError
from fusewire.bench.spec import Shape

MOST_EXPRESSION_LENGTH = 200
MOST_DIMENSIONS = 8
_MOST_VALUE = 1e30
_DTYPES = {
    torch.float32: ("float32", "fp32", "f32", "float", "single"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16", "f16", "half"),
}
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def shown(value: object) -> str:
    """A value for a message: quoted, and never long."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def dtype(value: object) -> torch.dtype:
    for found, names in _DTYPES.items():
        if isinstance(value, str) and value.strip().lower().removeprefix("torch.") in names:
            return found
    raise UsageError(f"a dtype must be float32, bfloat16 or float16, got {shown(value)}")


def size(value: object) -> int:
    """A positive whole number, also as a spreadsheet writes it: 1024.0, 1,024, 1 024 or 1.024E+03."""
    text = str(value).strip().removeprefix("'")
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise UsageError(f"the size {text} could be {text[:-4]} or {text[:-4]}000: write it with digits only")
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}([,. '’_\u202f])\d{3}(\1\d{3})*", text):
        text = re.sub(r"\D", "", text)
    if scientific := re.fullmatch(r"\d([.,]\d+)?e\+?\d{1,2}", text, re.IGNORECASE):
        exact = Decimal(text.replace(",", "."))
        # A spreadsheet shows 1024 as 1.02E+03. Where there are decimals, all of the size's digits must be among them.
        if scientific[1] and len(scientific[1]) <= exact.adjusted():
            raise UsageError(f"the size {text} may have been rounded: write it with digits only")
        text = f"{exact:f}"
    whole = re.fullmatch(r"\+?0*([1-9][0-9]{0,11})([.,]0+)?", text)
    if whole is None:
        raise UsageError(f"sizes must be positive whole numbers, got {shown(value)}")
    return int(whole[1])


def shape(value: object) -> Shape:
    """A list of sizes, or text such as 8x1024x4096 or (8, 1024, 4096)."""
    sizes = value
    if isinstance(value, str):
        text = value.strip().lower().strip("[]()")
        sizes = re.split(r"[x×*]" if re.search(r"[x×*]", text) else ",", text)
    if not isinstance(sizes, list) or not 2 <= len(sizes) <= MOST_DIMENSIONS:
        raise UsageError(f"a shape must have 2 to {MOST_DIMENSIONS} sizes, as in 8x1024x4096, got {shown(value)}")
    return tuple(map(size, sizes))


def number(value: object, variables: Mapping[str, Any]) -> float:
    """A number, or arithmetic on numbers and `variables`. It is parsed and worked out in floats, never run."""
    if isinstance(value, bool) or not isinstance(value, (int, float, str)):
        raise UsageError(f"expected a number or an arithmetic expression, got {shown(value)}")
    text = str(value).strip()
    if len(text) > MOST_EXPRESSION_LENGTH:
        raise UsageError(f"an expression is longer than the limit of {MOST_EXPRESSION_LENGTH} characters")
    try:
        return _value_of(ast.parse(text, mode="eval").body, variables)
    except SyntaxError:
        raise UsageError(f"{shown(value)} is not arithmetic") from None
    except (ArithmeticError, ValueError):
        raise UsageError(f"{shown(value)} has no finite value below the limit of {_MOST_VALUE:g}") from None


def _value_of(node: ast.expr, variables: Mapping[str, Any]) -> float:
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        value = float(node.value)  # type: ignore[arg-type]
    elif isinstance(node, ast.Name):
        if type(variables.get(node.id.lower())) not in (int, float):
            raise UsageError(f"{shown(node.id)} is not a number in vars")
        value = float(variables[node.id.lower()])
    elif isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        value = _OPERATORS[type(node.op)](_value_of(node.left, variables), _value_of(node.right, variables))
    elif isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
        value = _OPERATORS[type(node.op)](_value_of(node.operand, variables))
    else:
        raise SyntaxError
    if not abs(value) < _MOST_VALUE:
        raise OverflowError
    return value
