"""Building one `Program` from its nodes, with the code that fetches its arguments."""

from collections.abc import Collection, Iterable
from typing import Any

from fusewire.patching.match.graph import Node, Value
from fusewire.patching.match.layers import tensor_of
from fusewire.patching.match.modules import Layer
from fusewire.patching.match.patterns import common_owner
from fusewire.patching.match.recording import Recording
from fusewire.plan.block_plan import Fused
from fusewire.plan.light_steps import AddStep, DropoutStep, GateStep, SplitStep, ViewStep
from fusewire.plan.modulation_step import ModulationStep
from fusewire.plan.norm_step import NormStep
from fusewire.plan.product_step import LayerPlaces, ProductStep
from fusewire.plan.program import Program
from fusewire.plan.rope_step import RopeStep
from fusewire.plan.step import Step

_MLP_LABELS = {("silu", 2): "silu_mlp", ("silu", 3): "swiglu_mlp"}

_JOINED_LABELS = {"norm": "add + norm", "gate": "gated activation", "modulation": "modulated norm"}


class ProgramBuilder:
    """`results` are the variables that later code reads. `saved` are those that an earlier norm has saved.

    The variable `first` becomes the program's first input. By default that is the first one to be read.
    """

    def __init__(
        self, recording: Recording, node: Node, results: list[str], saved: Collection[str], first: str | None = None
    ) -> None:
        self._recording, self._nodes, self._changed = recording, node.parts, node.detail
        self._results, self._saved, self._count = results, saved, 1
        self._registers: dict[str, int] = {}
        self._copies: dict[str, int] = {}
        # The code for each argument. By their registers: the tensors that the forward has at hand, and the weights.
        self.variables: dict[int, str] = {}
        self.weights: dict[int, str] = {}
        self.scalars, self.modules = ["None"], ["None"]
        self.steps: list[Step] = []
        if first is not None:
            self._input(Value(first))
        for part in node.parts:
            self.steps += self._steps(part)
        self._join_adds(self.steps)
        self._kept = {register for step in self.steps for register in step.kept}
        # What is changed in place is handed over, or taken, as a copy.
        self.copied = [name for name, r in self._registers.items() if name in self._changed and r in self._kept]
        for name in self.copied:
            if self._registers[name] in self.variables:
                self.variables[self._registers[name]] += ".clone()"

    def program(self, is_block: bool) -> Program:
        """A block may run its forward again, for which it holds all its inputs but the first."""
        inputs, results = [*self.variables, *self.weights], [self._registers[name] for name in self._results]
        # A second derivative passes through what a segment saves, so that must be an output of its node too.
        hidden = [] if is_block else sorted(self._kept - {0, *inputs, *results})
        held = inputs[1:] if is_block else list(self.weights)
        return Program(self.steps, self._count, inputs, held, results + hidden, len(results))

    def _join_adds(self, steps: list[Step]) -> None:
        """Tell each MLP of the add that alone reads its output."""
        results = {self._registers[name] for name in self._results}
        for mlp in (step for step in steps if isinstance(step, ProductStep) and step.kind is not None):
            (y,) = mlp.outputs
            readers = [step for step in steps for register in step.inputs if register == y]
            if y not in results and len(readers) == 1 and isinstance(readers[0], AddStep):
                mlp.residual, mlp.total = next(term for term in readers[0].inputs if term != y), readers[0].outputs[0]

    def _register(self, name: str | None = None) -> int:
        self._count += 1
        if name is not None:
            self._registers[name] = self._count - 1
        return self._count - 1

    def _registers_for(self, things: Iterable[object]) -> tuple[int, ...]:
        return tuple(self._register() for _ in things)

    def _fetched(self, code: str | None) -> int:
        if code is None:
            return 0
        self.weights[register := self._register()] = code
        return register

    def _input(self, value: Value) -> int:
        if value.code not in self._registers:
            self.variables[self._register(value.code)] = value.code
        return self._registers[value.code]

    def _scalar(self, code: str | None) -> int:
        if code is not None and code not in self.scalars:
            self.scalars.append(code)
        return 0 if code is None else self.scalars.index(code)

    def _norm_module(self, detail: Any) -> tuple[int, int, int]:
        """Its place among the modules, and the registers of its weight and bias."""
        (module, formula), fetch = detail, self._recording.constant(tensor_of)
        self.modules.append(module.code)
        weight, bias = (
            self._fetched(name and f"{fetch}({module.code}, {name!r})") for name in (formula.weight, formula.bias)
        )
        return len(self.modules) - 1, weight, bias

    def _steps(self, node: Node) -> list[Step]:
        if node.op != "gated_norm":
            return [self._step(node)]
        (x, gate), normalized = map(self._input, node.args), self._register()
        module, weight, bias = self._norm_module(node.detail)
        return [
            NormStep(node.detail[1], module, x, weight, bias, normalized, self._register()),
            GateStep(None, 0, (gate, 0, 0, normalized), (self._register(node.targets[0]),)),
        ]

    def _step(self, node: Node) -> Step:
        if node.op == "norm":
            return self._norm(node)
        if node.op in ("view", "reshape", "transpose"):
            sizes = self._scalar(f"({''.join(f'{size.code}, ' for size in node.args[1:])})")
            return ViewStep(node.op == "transpose", self._input(node.args[0]), self._register(node.targets[0]), sizes)
        if node.op == "dropout":
            x, p, training = node.args
            probability = self._scalar(f"{p.code} if {training.code} else 0.0")
            return DropoutStep(probability, (self._input(x),), (self._register(node.targets[0]),), (self._register(),))
        inputs, outputs = tuple(map(self._input, node.args)), tuple(map(self._register, node.targets))
        if node.op == "split":
            return SplitStep(node.detail, inputs, outputs)
        if node.op == "products":
            return self._products(node, inputs[0], outputs)
        if node.op == "modulation":
            module, weight, bias = self._norm_module(node.detail)
            return ModulationStep(node.detail[1], module, (weight, bias), inputs, outputs)
        if node.op == "gate":
            module, weight, bias = self._norm_module(node.detail) if node.detail else (0, 0, 0)
            return GateStep(node.detail and node.detail[1], module, (inputs[0], weight, bias, (*inputs, 0)[1]), outputs)
        return RopeStep(node.detail, inputs, outputs) if node.op == "rope" else AddStep(inputs, outputs)

    def _products(self, node: Node, x: int, outputs: tuple[int, ...]) -> ProductStep:
        kind, layers = node.detail
        places = [self._places(layers[0])]
        for layer in layers[1:]:
            places.append(self._places(layer) if layer.half is None else places[0]._replace(half=layer.half))
        copies, (cast, seeds) = self._copies.get(node.args[0].code, 0), self._registers_for(range(2))
        return ProductStep(kind, x, places, outputs, copies, cast, seeds, self._registers_for(layers))

    def _places(self, layer: Layer) -> LayerPlaces:
        tensors, scales = tuple(map(self._fetched, layer.tensors)), tuple(map(self._fetched, layer.scales))
        scalars = map(self._scalar, (layer.storage, layer.precision, layer.lora_scale, layer.lora_dropout))
        return LayerPlaces(tensors, scales, *scalars, half=layer.half)  # type: ignore[call-arg,misc]

    def _takes_any_dtype(self, node: Node) -> bool:
        """Whether its input may come in the autocast dtype. A 4-bit layer would pass that on to whoever reads it."""
        is_seen = any(name in self._results for name in node.targets)
        return node.op == "products" and not (is_seen and any(layer.scales for layer in node.detail[1]))

    def _norm(self, node: Node) -> NormStep:
        (x, *rest), (y, *total) = node.args, node.targets
        first = self._input(x)
        module, weight, bias = self._norm_module(node.detail)
        self._copies[y] = self._register()
        options: dict[str, Any] = {}
        readers = [other for other in self._nodes if y in other.reads()]
        if products := next((other for other in readers if other.op == "products"), None):
            options["feeds"] = self._scalar(products.detail[1][0].precision)
            options["only_feeds"] = y not in self._results and all(map(self._takes_any_dtype, readers))
        if rest:
            options |= {"residual": self._input(rest[0]), "total": self._register(total[0])}
            options["carried"] = (self._register(),)
            options["residual_is_saved"] = rest[0].code in self._saved and rest[0].code not in self._changed
            options["dropout"] = self._scalar(f"{rest[1].code} if {rest[2].code} else 0.0" if rest[1:] else None)
        else:
            later = self._nodes[self._nodes.index(node) + 1 :]
            is_added = any(
                other.op in ("add", "norm") and len(other.args) > 1 and x.code in other.reads() for other in later
            )
            options["is_forked"] = not node.detail[1].axis and (
                is_added or (x.code in self._results and first in self.variables)
            )
        return NormStep(node.detail[1], module, first, weight, bias, self._register(y), self._copies[y], **options)


def described(node: Node, segment: int) -> Fused:
    """A step as a report names it. Its label is empty if it only joins its neighbours."""
    owner = common_owner(node.parts or [node])
    if node.op == "products":
        kind, layers = node.detail
        label = "projections" * (len(layers) > 1)
        if kind is not None:
            label = _MLP_LABELS.get((kind, len(layers)), "gelu_mlp" if len(layers) == 2 else "geglu_mlp")
        label = ", ".join(filter(None, (label, "LoRA" * any(layer.lora_scale for layer in layers))))
        label += ", 4-bit" * bool(label and any(layer.scales for layer in layers))
        return Fused(label, owner, tuple(layer.module.path for layer in layers), segment)
    if node.op not in ("norm", "gate", "gated_norm", "modulation"):
        return Fused("rope" * (node.op == "rope"), owner, (), segment)
    members = (node.detail[0].path,) if node.detail else ()
    if len(node.args) == 1 or node.op == "gated_norm":
        return Fused(node.detail[1].label, node.detail[0].path, members, segment)
    return Fused(_JOINED_LABELS[node.op], owner, members, segment)
