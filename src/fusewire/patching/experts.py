"""The fusion on a layer of experts. Its router keeps its own code."""

from typing import Any

import torch
from torch import Tensor, nn

from fusewire.kernels.experts import Gate
from fusewire.ops.moe import mixture
from fusewire.patching import quantizing
from fusewire.patching.match import experts, layers
from fusewire.patching.planned import MOST_NEW_PLANS
from fusewire.patching.state import Fusion, State
from fusewire.plan.experts_step import routed
from fusewire.runtime import backends, second_pass
from fusewire.runtime.guards import is_plain, needs_formula
from fusewire.runtime.internals import checkpoints_selectively

_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")


def match(module: nn.Module, own: State) -> None:
    finding = experts.find(module)
    if isinstance(finding.gate, str):
        own.left = finding.gate
    else:
        own.fusions["forward"], own.apart = ExpertsFusion(finding), "is a layer of experts"
        quantizing.decide_experts(module, own)


class ExpertsFusion(Fusion):
    label = "moe_mlp"

    def __init__(self, finding: experts.Finding | None) -> None:
        self._finding = finding
        self._changes = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_finding": None, "last_step": 0}

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExpertsFusion":
        return ExpertsFusion(self._finding)

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *[kwargs[name] for name in _ARGUMENTS[len(args) :] if name in kwargs])
        found = self._fused(module, given) if len(given) == len(args) + len(kwargs) else "it was given other keywords"
        self.note_call(found if isinstance(found, str) else None)
        return type(module).forward(module, *args, **kwargs) if isinstance(found, str) else found

    def _fused(self, module: Any, given: tuple[Any, ...]) -> Tensor | str:
        if self._finding is None or not self._finding.fits(module):
            if torch.compiler.is_compiling() or self._changes > MOST_NEW_PLANS:
                return "it has changed since it was read"
            self._finding, self._changes = experts.find(module), self._changes + 1
        _, gate, is_dense = self._finding
        if isinstance(gate, str):
            return gate
        if len(given) != (1 if is_dense else 3):
            return "it was given other arguments than its tokens and their experts"
        if second_pass.as_before(self, needs_formula() or checkpoints_selectively() or layers.why_watched()):
            return "a transform, a checkpoint's policy or a hook is watching its operations"
        # By name, since PEFT's LoRA makes them properties for the length of this call.
        weights = [module.gate_up_proj, module.down_proj]
        weights += [module.gate_up_proj_bias, module.down_proj_bias] if not is_dense and module.has_bias else []
        x = given[0]
        if not all(map(is_plain, (*given, *weights))) or {x.dtype, weights[0].dtype} - backends.KERNEL_DTYPES:
            return "no kernel takes its tensors"
        first, second = (w.mT if is_dense or module.is_transposed else w for w in weights[:2])
        if x.ndim != 2 or first.ndim != 3 or second.shape != (len(first), x.shape[1], first.shape[1] // 2):
            return "its input is not a matrix, or its experts change its width"
        choices = len(x) // max(len(first), 1) if is_dense else given[1].numel()
        is_worth_it = choices // max(len(first), 1) >= quantizing.least_expert_rows(module)
        precision = layers.precision_of(module) if is_worth_it else None
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self.avoided_8_bits = precision != layers.precision_of(module)
        if is_dense:
            return _on_chosen_rows(x, first, second, gate, precision)
        return routed(given, [first, second, *weights[2:]], gate, precision)


def _on_chosen_rows(x: Tensor, first: Tensor, second: Tensor, gate: Gate, precision: str | None) -> Tensor:
    """Each expert has an equal share of the rows. One of zeros has zeros as its result and its gradient."""
    count, _, width = first.shape
    rows = x.reshape(count, -1, width)
    index = torch.arange(count, device=x.device)[:, None, None].where(rows.any(2, keepdim=True), -1)
    weight = torch.ones_like(index, dtype=x.dtype)
    return mixture(rows, index, weight, first, second, gate=gate, precision=precision).flatten(0, 1)
