"""The rules for 8-bit linear layers, and for the parents whose layers share an input."""

from typing import Any

from torch import Tensor, nn

from fusewire.ops.linear import linear
from fusewire.ops.sharing import call_sharing
from fusewire.patching import layers
from fusewire.patching.fusion import Fusion, LeaveAlone, has_foreign_forward, one_tensor_obstacle
from fusewire.patching.rewrite import ADD_NORM, PROJECTIONS
from fusewire.patching.survey import Survey

# 8 bits save time in proportion to inputs × outputs, and quantising costs inputs + outputs.
# GPT-2's 768 to 3072 falls just short: on an H100 it breaks even.
_LEAST_RATIO = 625


class LinearFusion(Fusion):
    def __init__(self, precision: str) -> None:
        self.precision = precision
        self.label = f"linear ({precision})"

    def obstacle(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if not module.training:
            return "8 bits apply in training mode only"
        return one_tensor_obstacle(args, kwargs) or layers.product_obstacle(args[0], module)

    def run(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        return linear(args[0], layers.weight_of(module), module.bias, precision=self.precision)


class SharingFusion(Fusion):
    label = "its layers share their input"

    def obstacle(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        return None

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return call_sharing(type(module).forward, module, args, kwargs)


def why_not_quantized(layer: nn.Module, survey: Survey, sibling_outputs: int = 0) -> str | None:
    outputs, inputs = layers.weight_of(layer).shape
    outputs = max(outputs, sibling_outputs)
    if layer in survey.adapters:
        return "adapters stay in 16 bits"
    if layer in survey.experts:
        return "mixture-of-experts layers stay in 16 bits"
    if survey.in_blocks is not None and layer not in survey.in_blocks:
        return "it is outside the repeated blocks, so it stays in 16 bits"
    if not survey.quantize_small and inputs * outputs < _LEAST_RATIO * (inputs + outputs):
        return f"{inputs} to {outputs} features is too small to gain from 8 bits, so it stays in 16"
    return None


def match_layer(module: nn.Module, survey: Survey) -> Fusion | None:
    if survey.precision is None or not layers.is_linear(module):
        return None
    if type(module).__name__ == "NonDynamicallyQuantizableLinear":
        raise LeaveAlone("its parent reads its weight without calling it")
    reason = why_not_quantized(module, survey)
    if reason is None and survey.in_blocks is None:
        reason = "the model has no repeated blocks, so only its MLPs are put in 8 bits"
    if reason is not None:
        raise LeaveAlone(reason)
    return LinearFusion(survey.precision)


def quantize_together(siblings: list[nn.Module], survey: Survey) -> None:
    """Layers that share an input pay for quantising it once, so they gain or not as one layer of all their outputs."""
    outputs = sum(layers.weight_of(layer).shape[0] for layer in siblings)
    if survey.precision is None or survey.in_blocks is None or any(map(has_foreign_forward, siblings)):
        return
    if not any(layer in survey.skipped or why_not_quantized(layer, survey, outputs) for layer in siblings):
        survey.outcomes.update({layer: LinearFusion(survey.precision) for layer in siblings})


def match_parent(module: nn.Module, survey: Survey) -> Fusion | None:
    """A module whose children read one tensor: three 8-bit layers, or BERT's projections and its residual add."""
    outcomes = {child: survey.outcomes.get(child) for child in module.children()}
    widths = [layers.weight_of(child).shape[1] for child, found in outcomes.items() if isinstance(found, LinearFusion)]
    labels = [found.label for found in outcomes.values() if isinstance(found, Fusion)]
    shares = (len(widths) >= 3 and len(set(widths)) < len(widths)) or {PROJECTIONS, ADD_NORM} <= set(labels)
    return SharingFusion() if shares and type(module).forward is not nn.Module.forward else None
