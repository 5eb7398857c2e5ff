"""Building a whole block's program, which has some kinds of step that a segment does not."""

import operator

from fusewire.patching import quantizing
from fusewire.patching.match import children, layers
from fusewire.patching.match.blocks import ChildCall
from fusewire.patching.match.calls import Arguments
from fusewire.patching.match.graph import Node, Value
from fusewire.patching.match.recording import Recording
from fusewire.patching.match.token_axes import axis_of, rows_of
from fusewire.patching.match.tokens import TokenProof
from fusewire.patching.rewrite.segments import ProgramBuilder
from fusewire.plan.attention_step import AttentionStep
from fusewire.plan.code_step import CodeStep
from fusewire.plan.experts_step import ExpertsStep
from fusewire.plan.module_step import Child, ModuleStep
from fusewire.plan.recurrent_steps import ConvStep, DecayGatesStep, DeltaRuleStep, GatedNormStep
from fusewire.plan.rows import Rows
from fusewire.plan.step import CalledChild, Step

_OWN = ("attention", "code", "child", "experts", "conv", "decay_gates", "delta_rule")


class BlockBuilder(ProgramBuilder):
    """`passes_on` says whether the block returns what its children give besides their hidden states."""

    def __init__(
        self, recording: Recording, proof: TokenProof, nodes: list[Node], results: list[str], passes_on: bool
    ) -> None:
        self._proof, self._passes_on = proof, passes_on
        # The code for the call of each child that runs its own, and for all else that those are given.
        self.children: list[str] = []
        self.children_arguments: list[str] = []
        normalized = {node.args[0].code for node in nodes if node.op == "norm" and len(node.args) == 1}
        super().__init__(
            recording, Node("segment", (), "", detail=set(), parts=nodes), results, normalized, proof.hidden
        )

    def expected_rows(self) -> dict[int, Rows]:
        """By register, the shapes that the proof has worked with."""
        values = {register: self._proof.values.get(name) for name, register in self._registers.items()}
        return {r: rows_of(x) for r, x in values.items() if r not in self.variables and axis_of(x) is not None}  # type: ignore[arg-type]

    def _steps(self, node: Node) -> list[Step]:
        if node.op not in _OWN and not self._is_gated_rms_norm(node):
            return super()._steps(node)
        tokens = [value for value in node.args if node.op != "child" or value.code in self._proof.computed]
        inputs, outputs, detail = tuple(map(self._input, tokens)), tuple(map(self._register, node.targets)), node.detail
        match node.op:
            case "attention":
                inputs += (self._fetched(detail.sinks),) if detail.sinks else ()
                places = self._scalar(detail.dropout), self._scalar(detail.scale), self._register()
                results, cap = self._registers_for(range(4)), self._scalar(detail.soft_cap)
                return [AttentionStep(inputs, outputs, *places, results, cap)]
            case "code":
                return [CodeStep(detail.code, (*inputs, *map(self._fetched, detail.weights)), outputs)]
            case "conv":
                return [ConvStep(detail.activation, (*inputs, *map(self._fetched, detail.weights)), outputs)]
            case "decay_gates":
                return [DecayGatesStep((*inputs, *map(self._fetched, detail)), outputs)]
            case "delta_rule":
                return [DeltaRuleStep(detail, inputs, outputs)]
            case "gated_norm":
                module, weight, _ = self._norm_module(detail)
                return [GatedNormStep(detail[1], module, (*inputs, weight), outputs)]
            case "experts":
                layer, constant = detail.module.code, self._recording.constant
                weights = [self._fetched(f"{layer}.{name}") for name in detail.form.weights]
                precision, rows = (
                    f"{constant(f)}({layer})" for f in (layers.precision_of, quantizing.least_expert_rows)
                )
                scalars = self._scalar(precision), self._scalar(rows)
                return [ExpertsStep(detail.form.experts, (*inputs, *weights), outputs, *scalars)]
        return [self._child(detail, tokens, node.targets[0], inputs, outputs)]

    def _is_gated_rms_norm(self, node: Node) -> bool:
        if node.op != "gated_norm":
            return False
        x = self._proof.values[node.args[0].code]
        return node.detail[1].is_plain_rms and (x.ndim, axis_of(x)) == (4, 1)

    def _child(
        self, call: ChildCall, tokens: list[Value], result: str, inputs: tuple[int, ...], outputs: tuple[int, ...]
    ) -> ModuleStep:
        constant, module, paths = self._recording.constant, call.module, children.learning_paths(call.module.value)
        weights = [self._fetched(f"{constant(operator.attrgetter(path))}({module.code})") for path in paths]
        own = {value.code: Value(f"given[{place}]") for place, value in enumerate(tokens)}
        arguments = Arguments(
            [own.get(value.code, value) for value in call.arguments.positional],
            {name: own.get(value.code, value) for name, value in call.arguments.keywords.items()},
        )
        self.children.append(f"{constant(CalledChild)}({module.code}, lambda *given: {module.code}({arguments.code}))")
        self.children_arguments += [value.code for value in call.arguments.values if value.code not in own]
        *rows, output = (rows_of(self._proof.values[name]) for name in (*(value.code for value in tokens), result))
        is_reshaped = all(node.op in ("view", "reshape") for node in self._proof.order if result in node.reads())
        flags = call.mixes_tokens, call.returns_tuple, self._passes_on, is_reshaped and result not in self._results
        child = Child(module.path, tuple(paths), tuple(rows), output, *flags)
        return ModuleStep(child, len(self.children) - 1, (*inputs, *weights), outputs, self._register())
