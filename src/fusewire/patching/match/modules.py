"""Reading a module's forward, in which each linear layer, norm and rotation becomes one node."""

import inspect
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn
from torch.jit import ScriptModule

from fusewire.patching import state
from fusewire.patching.match import four_bit, layers, libraries, norms, recurrences, rotations, sharding
from fusewire.patching.match.calls import Arguments, CallReader
from fusewire.patching.match.graph import Items, Known, Node, Unreadable, Value, literal
from fusewire.patching.match.recording import describe


class Layer(NamedTuple):
    """A linear layer, as the code that fetches what its `LayerPlaces` name. None is nothing."""

    module: Known
    tensors: tuple[str | None, ...]
    scales: tuple[str, ...]
    storage: str
    precision: str
    lora_scale: str | None
    lora_dropout: str | None
    half: int | None = None


def _input_count(module: nn.Module) -> int:
    """If it is a linear layer or a norm."""
    return 1 + (norms.may_be_one(module) and norms.has_gate(module))


def _runs_foreign_code(module: nn.Module) -> bool:
    return sharding.has_users_hooks(module, libraries.recorded_kind) or state.has_foreign_forward(module)


class ModuleReader(CallReader):
    # Every hook is idle in a checkpoint's second pass, which must pick the same plan as the first.
    passes_idle_hooks = False
    norm_gates: tuple[str | None, ...] = (None, "silu")

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.root = Known("m0", module, "m0")
        self.is_hindered, self.leaf_inputs = False, 0
        # The outermost forward's parameters, by their variables.
        self.parameters: dict[str, str] = {}
        self._refused: dict[Known, rotations.Rotation] = {}

    def outermost(self) -> Any:
        """The forward, without those of its outer decorators that need not run."""
        forward = type(self.root.value).forward
        self.guard(f"{self.constant(type)}(m0).forward is {self.constant(forward)}", "its class's forward has changed")
        while (inner := self._past_decorator(forward, Arguments([self.root], {}))) is not None:
            forward = inner
        return forward

    def read_forward(self, function: Any, absent: Collection[str] = ()) -> None:
        """Read the outermost forward, up to the node that returns. The parameters that are `absent` are None."""
        first, *parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        if first.kind is first.VAR_POSITIONAL:
            raise Unreadable("does not name its module")
        scope: dict[str, Value] = {first.name: self.root}
        for name in (parameter.name for parameter in parameters):
            scope[name] = literal(None) if name in absent else self.emit("parameter", name)
            self.parameters[scope[name].code] = name
        inputs = [scope[parameter.name] for parameter in parameters[: _input_count(self.root.value)]]
        result = self._leaf(self.root, *inputs) if inputs else None
        self.leaf_inputs = 0 if result is None else len(inputs)
        result = result or self.read_body(function, scope, "")
        self.add(Node("return", (), f"return {result.code}", pure=False))

    def understand(self, callee: Known, arguments: Arguments) -> Value:
        function = libraries.function_behind(callee.value)
        if (ours := recurrences.substitute(function)) is not None:
            self._guard_function(callee, function)
            return self.emit("recurrence", f"{self.constant(ours)}({callee.code}, {arguments.code})", pure=False)
        if not (libraries.may_read_function(function) and rotations.is_named_so(function.__name__)):
            return super().understand(callee, arguments)
        tensors, settings = arguments.positional, arguments.keywords
        if any(isinstance(value, (Known, Items)) or value.code[0] == "*" for value in tensors) or not all(
            isinstance(value, Known) and type(value.value) is int for value in settings.values()
        ):
            self.notes.setdefault(
                self.owner, f"{function.__name__} takes other arguments than tensors and their tables"
            )
            raise Unreadable
        keywords = tuple((name, self.pin(value)) for name, value in settings.items())  # type: ignore[arg-type]
        rotation = rotations.find(function, len(tensors), keywords)
        if isinstance(rotation.form, str):
            self.notes.setdefault(self.owner, rotation.form)
            self._refused[callee] = rotation
            raise Unreadable
        self._guard_function(callee, function)
        self.guard(f"{self.constant(rotation.holds)}(None)", f"{describe(callee)} has been replaced")
        if rotation.parts:
            tensors = [*tensors[:-1], *[Value(f"{self.constant(part)}({tensors[-1].code})") for part in rotation.parts]]
        names = tuple(self.variable() for _ in tensors[:-2])
        code = f"{', '.join(names)} = {callee.code}({arguments.code})"
        self.add(Node("rope", names, code, tuple(tensors), detail=rotation.form))
        return Items.of(map(Value, names)) if names[1:] else Value(names[0])

    def _guard_function(self, callee: Known, function: Any) -> None:
        """The `kernels` package wraps a function in a module, of a class of its own."""
        test = f"{callee.again} is {self.constant(function)}" if function is callee.value else self._unhindered(callee)
        self.guard(test, f"{describe(callee)} has been replaced")

    def _unhindered(self, module: Known) -> str:
        kind = type(module.value)
        test, forward = self.constant(layers.is_unhindered), self.constant(kind.forward)
        return f"{test}({module.again}, {self.constant(kind)}, {forward}, {self.passes_idle_hooks})"

    def is_unhindered(self, module: Known) -> bool:
        """Whether its work may be done without calling it. If so, that is now guarded."""
        child, kind = module.value, type(module.value)
        if isinstance(child, ScriptModule):
            return False
        has_own_call = kind.__call__ is not nn.Module.__call__ or kind._call_impl is not nn.Module._call_impl
        if has_own_call or child in self.touched or layers.hindrance(child, self.passes_idle_hooks) is not None:
            return False
        self.guard(self._unhindered(module), f"{module.path} has been hooked or replaced")
        return True

    def call_module(self, module: Known, arguments: Arguments) -> Value:
        child, kind = module.value, type(module.value)
        if not self.is_unhindered(module):
            raise Unreadable
        if arguments.are(_input_count(child)) and (result := self._leaf(module, *arguments.positional)) is not None:
            return result
        if layers.is_lora(child) or layers.is_fusable(child) or norms.may_be_one(child):
            raise Unreadable
        forward = Known(self.constant(kind.forward), kind.forward, path=module.path)
        return self.inline(forward, Arguments([module, *arguments.positional], arguments.keywords))

    def leave(self, callee: Known) -> None:
        """A module that stays a call is guarded too, so that a block which could fuse more gets its own plan."""
        super().leave(callee)
        child, name = callee.value, callee.path
        if rotations.is_named_so(describe(callee)) and libraries.may_read_function(child):
            self.guard(f"{callee.again} is {self.constant(child)}", f"{describe(callee)} has changed", required=False)
        if callee in self._refused:  # What it calls may change too.
            self.guard(f"{self.constant(self._refused[callee].holds)}(None)", "a rotation has changed", required=False)
        if not isinstance(child, nn.Module) or isinstance(child, ScriptModule) or not name:
            return
        reason = layers.hindrance(child, self.passes_idle_hooks)
        test = f"{self.constant(type)}({callee.again}) is {self.constant(type(child))}"
        test += f" and {self.constant(type(child))}.forward is {self.constant(type(child).forward)}"
        self.guard(
            f"{test} and {self.constant(layers.hindrance)}({callee.again}, {self.passes_idle_hooks}) == {reason!r}",
            f"{name} has changed",
            required=False,
        )
        if reason is not None:  # The user's own code runs in this call, and may change any module or config.
            is_foreign = _runs_foreign_code(child)
            test = f"{self.constant(_runs_foreign_code)}({callee.again}) is {is_foreign}"
            self.guard(test, f"{name} has changed", required=False)
            self.trusts_settings &= not is_foreign
        if reason is None and layers.is_lora(child) and layers.adapter_of(child) is None:
            test = f"{self.constant(layers.why_pefts)}({callee.again}) == {layers.why_pefts(child)!r}"
            self.guard(test, f"{name} has changed", required=False)
            reason = f"runs PEFT's code, since {layers.why_pefts(child)}"
        elif reason is None and norms.may_be_one(child):
            self.guard(
                f"{self.constant(norms.find(child).fits)}({callee.again})", f"{name} has changed", required=False
            )
        if reason is not None and not reason.startswith("is a "):
            self.is_hindered = True
            self.notes.setdefault(self.owner, f"{name.removeprefix(self.owner).lstrip('.')} {reason}")

    def _leaf(self, module: Known, x: Value, *gate: Value) -> Value | None:
        """The one node for a call of a linear layer or a norm."""
        child, is_root = module.value, module is self.root
        # Where no kernel serves the call, a child still tries its own fusion.
        given = Arguments([x, *gate], {}).code
        code = f"{self.constant(type(child).forward)}(m0, {given})" if is_root else f"{module.code}.forward({given})"
        if layers.is_fusable(child):
            return self.emit("linear_module", code, x, detail=self._layer(module, module.code, None))
        if layers.is_lora(child) and not is_root and (adapter := layers.adapter_of(child)) is not None:
            test = f"{self.constant(layers.adapter_of)}({module.again}) == {adapter!r}"
            self.guard(test, f"{module.path}'s adapter has been merged, hooked or switched off")
            return self.emit(
                "linear_module",
                code,
                x,
                detail=self._layer(module, f"{module.code}._modules['base_layer']", adapter or None),
            )
        if not norms.may_be_one(child):
            return None
        fits, formula = norms.find(child)
        self.guard(f"{self.constant(fits)}({module.again})", f"a setting of {module.path or 'the norm'} has changed")
        if not isinstance(formula, str) and formula.gate not in self.norm_gates:
            formula = f"its {formula.gate} gate is fused only in a block that runs whole"
        if isinstance(formula, str):
            self.notes[module.path] = formula
            self.is_hindered |= sharding.hides_shapes(child)
            raise Unreadable
        y = self.emit("norm_module", code, x, *gate, detail=(module, formula))
        self.shaped_like[y.code] = self.same_shape(x)
        return y

    def _layer(self, module: Known, base: str, adapter: str | None) -> Layer:
        fetch = self.constant(layers.tensor_of)
        tensors: list[str | None] = [f"{fetch}({base}, 'weight')", f"{fetch}({base}, 'bias')"]
        for part in ("lora_A", "lora_B"):
            tensors.append(adapter and f"{fetch}({module.code}._modules[{part!r}]._modules[{adapter!r}], 'weight')")
        is_packed = four_bit.is_one(layers.base_of(module.value))
        return Layer(
            module,
            tuple(tensors),
            scales=tuple(f"{self.constant(four_bit.scales_of)}({base}, {part})" for part in range(4 * is_packed)),
            storage=f"{self.constant(four_bit.format_of if is_packed else layers.is_transposed)}({base})",
            precision=f"{self.constant(layers.precision_of)}({base})",
            lora_scale=adapter and f"{module.code}.scaling[{adapter!r}]",
            lora_dropout=adapter and f"{self.constant(layers.dropout_of)}({module.code}, {adapter!r})",
        )
