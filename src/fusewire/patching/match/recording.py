"""What a reading has written down so far: its nodes, and the guards under which they are what the module does."""

import contextlib
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fusewire.patching.match.graph import Known, Node, Unreadable, Value
from fusewire.patching.match.libraries import function_behind, holds_settings
from fusewire.runtime import second_pass

_MOST_NODES = 4000
_LITERALS = (type(None), bool, int, str)
_FIXED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, torch.dtype)
_DATA = (*_LITERALS, float, tuple, list, dict, set, frozenset, torch.Size, torch.dtype, type)
_ABSENT = object()
# torch's names that a fused node has too.
_RENAMED = {"norm": "vector_norm"}
_FITS = """
def fits(m0):
    try:
        return bool({})
    except (AttributeError, LookupError, TypeError):
        return False
"""


def is_data(value: Value) -> bool:
    """Whether operators on this value can be worked out while reading, without running anyone's code."""
    return isinstance(value, Known) and type(value.value) in _DATA


def changed_during_forward(what: str) -> None:
    if second_pass.is_running():  # It repeats the first, whatever has changed since.
        return
    raise RuntimeError(
        f"{what} in the middle of a forward that fusewire had planned before it began:"
        " name that block in fusewire.patch(model, skip=...)"
    )


class Recording:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        # Expressions in `m0` that must be true on entry, each with what it means if it is not.
        self.guards: dict[str, str] = {}
        # The globals of the generated code. They hold no module and no tensor.
        self.constants: dict[str, Any] = {}
        # By module, why something in it is not fused.
        self.notes: dict[str, str] = {}
        self.owner = ""
        # Whether code has run that might have changed anything, and the guards that have been checked since.
        self.has_effects = False
        self.checked: set[str] = set()
        # Whether the attributes of modules and configs may still be taken to outlast such code.
        self.trusts_settings = True
        # The names of attributes that the code assigns, and the modules that it changes. Neither is ever assumed.
        self.volatile: set[str] = set()
        self.touched: set[nn.Module] = set()
        self.shaped_like: dict[str, Value] = {}
        # By its variable, each object that the code fetches.
        self.fetched: dict[str, Known] = {}
        self._numbers = itertools.count()

    def variable(self) -> str:
        return f"_v{next(self._numbers)}"

    def constant(self, value: object) -> str:
        if type(value) in _LITERALS:
            return repr(value)
        name = next((name for name, known in self.constants.items() if known is value), f"_c{len(self.constants)}")
        self.constants[name] = value
        return name

    def add(self, node: Node) -> None:
        if len(self.nodes) > _MOST_NODES:
            raise Unreadable("is too long")
        node.owner = self.owner
        self.nodes.append(node)
        if not node.pure:
            self.has_effects, self.checked = True, set()

    def emit(self, op: str, expression: str, *args: Value, pure: bool = True, detail: Any = None) -> Value:
        name = self.variable()
        self.add(Node(_RENAMED.get(op, op), (name,), f"{name} = {expression}", args, pure, detail=detail))
        return Value(name)

    def guard(self, test: str, failure: str, required: bool = True) -> None:
        """A guard that is not `required` only tells that another plan would fuse more."""
        self.guards.setdefault(test, failure)
        if required and self.has_effects and test not in self.checked:
            self.checked.add(test)
            self.check(test, failure)

    def check(self, test: str, failure: str) -> None:
        self.add(Node("check", (), f"if not ({test}): {self.constant(changed_during_forward)}({failure!r})"))

    def pin(self, known: Known) -> Any:
        """The value, which from now on is guarded."""
        value = known.value
        if known.source is not None:
            test = f"{known.source} {'is' if isinstance(value, (*_FIXED, bool, type(None))) else '=='}"
            self.guard(f"{test} {self.constant(value)}", f"{describe(known)} has changed")
        return value

    def may_have_changed(self, known: Known) -> bool:
        """Whether code that has run since the guards were checked may have replaced it."""
        is_fixed = known.source is None or isinstance(function_behind(known.value), _FIXED)
        return self.has_effects and not (known.stable and (self.trusts_settings or is_fixed))

    def decide(self, test: Value) -> bool | None:
        """The outcome of a test, now guarded, or None if it must wait until the code runs."""
        if not isinstance(test, Known) or isinstance(test.value, torch.Tensor) or self.may_have_changed(test):
            return None
        outcome = bool(test.value)
        if test.source is not None:
            self.guard(test.source if outcome else f"not {test.source}", f"{describe(test)} has changed")
        return outcome

    def fetch(self, code: str, source: str, value: object, stable: bool, **more: Any) -> Known:
        """Fetch an object at this point of the code, since something may replace it before it is used."""
        stable = (stable or isinstance(function_behind(value), _FIXED)) and not isinstance(value, (list, dict, set))
        known = Known(self.emit("fetch", code).code, value, source, stable, **more)
        self.fetched[known.code] = known
        return known

    def evaluate(self, template: str, *operands: Known, stable: bool = True) -> Known | None:
        """An expression over known operands, which stand in `template` as `{0}` and so on. None if it raises."""
        names = {f"_{index}": operand.value for index, operand in enumerate(operands)}
        try:
            value = eval(template.format(*names), {**self.constants, **names})
        except Exception:  # It may lie in a branch that is never taken.
            return None
        if type(value) in _LITERALS and all(operand.source is None for operand in operands):
            return Known(f"({value!r})", value)
        code, source = (template.format(*texts) for texts in zip(*[(o.code, o.again) for o in operands], strict=True))
        return self.fetch(code, f"({source})", value, stable and all(operand.stable for operand in operands))

    def attribute(self, base: Known, name: str) -> Known | None:
        """An attribute that can be read without running anyone's code, and that the forward does not assign."""
        owner = base.value
        is_module = isinstance(owner, nn.Module)
        if name in self.volatile or isinstance(owner, torch.Tensor) or (is_module and owner in self.touched):
            return None
        step, path, is_settings = f".{name}", base.path, holds_settings(owner)
        stored = inspect.getattr_static(owner, name, _ABSENT)
        if stored is _ABSENT and is_module and name in owner._modules:
            step, path = f"._modules[{name!r}]", f"{path}.{name}".lstrip(".")
        elif stored is _ABSENT:
            is_tensor = is_module and (name in owner._parameters or name in owner._buffers)
            if not (is_tensor or isinstance(owner, super) or (is_settings and not is_module and hasattr(owner, name))):
                return None
        elif hasattr(type(stored), "__get__") and not isinstance(stored, (types.FunctionType, staticmethod)):
            return None
        value = getattr(owner, name)
        receiver = base.receiver if isinstance(owner, super) else base
        if receiver is not None and getattr(value, "__self__", None) is not receiver.value:
            receiver = None
        return self.fetch(
            base.code + step, base.again + step, value, base.stable and is_settings, path=path, receiver=receiver
        )

    @contextlib.contextmanager
    def attempt(self) -> Iterator[list[Node]]:
        """Yields the list of the nodes that follow. `Unreadable` undoes them and their guards."""
        nodes, guards, checked, had_effects = self.nodes, dict(self.guards), set(self.checked), self.has_effects
        self.nodes = []
        try:
            yield self.nodes
            nodes += self.nodes
        except Unreadable:
            self.guards, self.checked, self.has_effects = guards, checked, had_effects
            raise
        finally:
            self.nodes = nodes

    def compiled_guards(self) -> Callable[[Any], bool]:
        tests = " and ".join(f"({test})" for test in self.guards) or "True"
        exec(compile(_FITS.format(tests), "<fusewire guards>", "exec"), self.constants)
        return self.constants.pop("fits")


def describe(known: Known) -> str:
    """A source in words: `m0._modules['act'].approximate` is "act.approximate"."""
    text = known.again.replace("._modules['", ".").replace("['", ".").replace("']", "")
    return ".".join(part for part in text.replace("m0.", "").split(".") if not part.startswith("_c"))
