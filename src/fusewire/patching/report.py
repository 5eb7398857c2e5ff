"""What `explain` returns."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fusewire.patching import state, verdict
from fusewire.patching.decision import Refusal
from fusewire.patching.loss.fusions import LossFusion
from fusewire.patching.match import layers, norms, sharding
from fusewire.patching.planned import BlockFusion, PlanFusion
from fusewire.patching.stack import StackFusion
from fusewire.runtime import backends

_NO_STACK = Refusal("the patch covers no module with a transformers config and one list of repeated blocks")
_IDLE_STACK = Refusal("its blocks have not run in training mode, outside torch.compile and DataParallel")


@dataclass(frozen=True, repr=False)
class Report:
    """The first three fields map module names to a fusion's label or a reason.

    `last_step` says what "unpad", "graphs" and "recompute" did in the last forward pass in training mode.
    `verdict` has the lines that the printed report opens with.
    `last_evaluation` says what became of the "loss", "unpad" and "graphs" in the last call in evaluation mode.
    `last_generation` says how the last `generate` decoded its tokens.
    """

    fused: dict[str, str]
    left: dict[str, str]
    stepped_aside: dict[str, str]
    backends: dict[str, str]
    last_step: dict[str, str] = field(default_factory=dict)
    verdict: list[str] = field(default_factory=list)
    last_evaluation: dict[str, str] = field(default_factory=dict)
    last_generation: str | None = None

    def __repr__(self) -> str:
        if not self.fused and not self.left:
            return "Nothing is fused: fusewire.patch has not been applied to this model, or found nothing."
        lines = [*self.verdict, *[f"Generation: {self.last_generation}"] * (self.last_generation is not None)]
        lines += [*(f"On {device}: {backend}" for device, backend in self.backends.items()), ""]
        sections = (
            ("Fused", self.fused),
            ("Left alone", self.left),
            ("Stepped aside in the last step", self.stepped_aside),
        )
        for title, entries in sections:
            if entries:
                lines += [f"{title} ({len(entries)}):", *_grouped(entries)]
        if self.last_evaluation:
            lines += ["In the last evaluation:", *_grouped(self.last_evaluation)]
        return "\n".join(lines)


def _grouped(entries: dict[str, str]) -> list[str]:
    """One line for the modules that differ only in their layer numbers."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, text in entries.items():
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text].append(name)
    rows = [
        (f"{pattern} ×{len(names)}" if len(names) > 1 else names[0] or "(the model)", text)
        for (pattern, text), names in groups.items()
    ]
    width = max(len(name) for name, _ in rows)
    return [f"  {name:<{width}}  {text}" for name, text in rows]


def _below(name: str, path: str) -> str:
    return f"{name}.{path}".strip(".")


def report_on(model: nn.Module) -> Report:
    devices = sorted({parameter.device.type for parameter in model.parameters()} - {"meta"})
    described = {device: backends.describe(device) for device in devices}
    if (step := step_of(model)) is None:
        return Report({}, {}, {}, described)
    last = step.described(), verdict.lines(step), _last_evaluation(model), _last_generation(model)
    return Report(step.fused, step.left, step.stepped_aside, described, *last)


def _last_generation(model: nn.Module) -> str | None:
    fusions = (own.fusions.get("generate") for own in filter(None, map(state.of, model.modules())))
    return next(filter(None, (getattr(fusion, "outcome", None) for fusion in fusions)), None)


def _last_evaluation(model: nn.Module) -> dict[str, str]:
    """Of several stacks, it describes the last. A language model's comes after its vision tower's."""
    found: dict[str, str] = {}
    for own in filter(None, map(state.of, model.modules())):
        fusion = own.fusions.get("forward")
        if isinstance(fusion, LossFusion) and fusion.evaluation is not None:
            found["loss"] = fusion.evaluation
        elif isinstance(fusion, StackFusion) and fusion.evaluation is not None:
            found |= {option: fusion.evaluation.described()[option] for option in ("unpad", "graphs")}
    return found


def step_of(model: nn.Module) -> verdict.Step | None:
    """None if no part of the model is patched."""
    modules = {name: module for name, module in model.named_modules() if state.of(module) is not None}
    if not modules:
        return None
    states = {name: state.of(module) for name, module in modules.items()}
    fusions = {name: own.fusions["forward"] for name, own in states.items() if "forward" in own.fusions}
    last_step = max((fusion.last_step for fusion in fusions.values()), default=0)
    # The modules whose work is part of a step, and for each whose work was called for, why it was not fused then.
    members: set[nn.Module] = set()
    called: dict[str, str | None] = {}
    fused = {}
    for name, fusion in fusions.items():
        plan = fusion.current(modules[name]) if isinstance(fusion, PlanFusion) else None
        steps: Any = getattr(plan, "steps", ())
        refusals = fusion.refusals if fusion.last_step == last_step else None
        for step in steps:
            members.update(inner for path in step.members for inner in modules[name].get_submodule(path).modules())
            bases = [f"{path}.base_layer" for path in step.members]  # Where a member has an adapter.
            for path in (step.owner, *bases) if refusals is not None and None not in refusals else ():
                while path:  # The plan has stood in for each module on the way down.
                    called[_below(name, path)] = called.get(_below(name, path)) or refusals.get(step.segment)  # type: ignore[union-attr]
                    path = path.rpartition(".")[0]
        if refusals is not None:
            called[name] = next(filter(None, refusals.values()), None)
        if last_step and isinstance(fusion, BlockFusion) and fusion.whole_step == last_step:
            called |= dict.fromkeys(inner for inner, _ in modules[name].named_modules(prefix=name))
        if label := _label(modules[name], fusion, steps):
            fused[name] = label
            members.add(modules[name])

    stepped_aside = {}
    stacks = {name: each for name, each in fusions.items() if isinstance(each, StackFusion) and each.outcome}
    small = [stack for stack in stacks.values() if stack.outcome and stack.outcome.decision.avoids_8_bits]
    in_16_bits = {inner for stack in small for block in stack.blocks.modules for inner in block.modules()}
    in_16_bits |= {modules[name] for name, fusion in fusions.items() if fusion.avoided_8_bits}
    compiled = [
        name for name, module in model.named_modules() if module._compiled_call_impl or name.endswith("._orig_mod")
    ]
    for name in fused:
        is_compiled = any(f"{name}.".startswith(f"{outer}.") or not outer for outer in compiled)
        reason = getattr(fusions[name], "lost", None) or called.get(name)
        if reason is None and last_step and name not in called and not is_compiled:
            reason = fusions[name].unused
        if reason is None and last_step and states[name].precision and not modules[name].training:
            reason = "8 bits apply in training mode only"
        if reason is None and states[name].precision and modules[name] in in_16_bits:
            reason = "the batch had too few tokens to gain from 8 bits; quantize_small=True uses them anyway"
        if reason:
            stepped_aside[name] = reason
    for stack in stacks.values():
        if stack.outcome and stack.outcome.recurrences and not (stack.outcome.mixers or stack.outcome.refusals):
            members.update(m for block in stack.blocks.modules for m in block.modules() if type(m) is nn.Conv1d)
    left = {
        name: states[name].left or _why_left(module, states[name]) * (module not in members)
        for name, module in modules.items()
    }
    return verdict.Step(
        options=next(iter(states.values())).options,
        has_run=last_step > 0,
        stacks={name: stack.outcome for name, stack in stacks.items() if stack.outcome},
        why_no_stacks=_IDLE_STACK if any(isinstance(each, StackFusion) for each in fusions.values()) else _NO_STACK,
        fused=fused,
        left={name: why for name, why in left.items() if why},
        stepped_aside=stepped_aside,
        in_8_bits={name: stepped_aside.get(name) for name, own in states.items() if own.precision},
    )


def _label(module: nn.Module, fusion: state.Fusion, steps: Any) -> str:
    if (precision := state.of(module).precision) is not None:
        return f"{'linear' if isinstance(fusion, PlanFusion) else fusion.label} ({precision})"
    mlps = [step.members[0] for step in steps if not step.owner and "mlp" in step.label]
    precision = state.of(layers.base_of(module.get_submodule(mlps[0]))).precision if mlps else None
    return fusion.label.replace("_mlp", f"_mlp ({precision})") if precision else fusion.label


def _why_left(module: nn.Module, own: state.State) -> str:
    """For a module with a product or a norm that is in no fusion. Empty for any other."""
    is_layer = hasattr(module, "in_features") and not layers.is_lora(module)
    weights = [t for t in module._parameters.values() if t is not None and not nn.parameter.is_lazy(t)]
    matrices = [weight for weight in weights if len(sharding.shape_of(weight) or ()) > 1]
    if not (is_layer or norms.may_be_one(module) or (matrices and "embed" not in type(module).__name__.lower())):
        return ""
    if own.skipped:
        return f"skipped by the pattern {own.skipped!r}"
    if layers.is_linear(module):
        return "a linear layer with no neighbour to fuse with, so it runs torch's own product"
    if layers.is_fusable(module):
        return "a 4-bit layer with no adapter and no neighbour to fuse with, so it runs bitsandbytes' own product"
    if "expert" in f"{own.name} {type(module).__name__}".lower():
        return "only experts whose weights are stacked as gate_up_proj and down_proj are fused"
    return f"there is no fused kernel for a {type(module).__name__}"
