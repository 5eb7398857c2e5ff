"""The rule for MLPs: a method over two or three linear layers and parts without parameters, proved by a probe."""

from types import FunctionType
from typing import Any

from torch import Tensor, nn

from fusewire.ops.mlp import gated_mlp, plain_mlp
from fusewire.ops.sharing import sharing_inputs
from fusewire.patching import forks, fusion, layers, linears, mlp_wiring, probe
from fusewire.patching.fusion import Fusion, LeaveAlone, one_tensor_obstacle
from fusewire.patching.mlp_wiring import Parts, Wiring
from fusewire.patching.norms import NormFusion
from fusewire.patching.source import undecorated
from fusewire.patching.survey import Survey

_LABELS = {"silu": "silu_mlp", "gated silu": "swiglu_mlp"}


class MlpFusion(Fusion):
    # By part, with the module itself under the empty name.
    settings: tuple[tuple[str, probe.Settings], ...] = ()

    def __init__(
        self, method: str, parts: Parts, wiring: Wiring, ranks: tuple[int, ...], precision: str | None
    ) -> None:
        self.method = method
        self.wiring = wiring
        self.ranks = ranks
        self.precision = precision
        self.classes = {name: type(part) for name, part in parts.items()}
        kind = wiring.kind if wiring.second is None else f"gated {wiring.kind}"
        self.label = _LABELS.get(kind, "gelu_mlp" if wiring.second is None else "geglu_mlp")
        self.label += f" ({precision})" * bool(precision) + " + norm" * bool(wiring.norm)

    def _parts(self, module: nn.Module) -> Parts:
        parts: dict[str, Any] = {"": module}
        for name in self.classes:
            parent, _, child = name.rpartition(".")
            parts[name] = None if parts[parent] is None else parts[parent]._modules.get(child)
        return parts

    def obstacle(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if (reason := one_tensor_obstacle(args, kwargs, self.ranks)) is not None:
            return reason
        if layers.global_hooks():
            return "a global module hook must see its children"
        if isinstance(module, nn.Sequential) and len(module) != len(self.classes):
            return "its children have changed"
        parts, wiring = self._parts(module), self.wiring
        for name, expected in self.classes.items():
            if name == wiring.dropout and wiring.norm is None:  # It is called as usual.
                continue
            if (reason := layers.child_obstacle(name, parts[name], expected)) is not None:
                return reason
            if expected is nn.Dropout and name != wiring.dropout and parts[name].training and parts[name].p > 0:
                return f"{name} drops inside it"
        for name, confirmed in self.settings:
            if (reason := probe.change(parts[name], confirmed)) is not None:
                return reason
        products = [parts[name] for name in (*wiring.inputs, wiring.last)]
        if wiring.second is not None and any(layers.tensor_of(layer, "bias") is not None for layer in products):
            return "a gated MLP with biases has no kernel"
        if wiring.norm is not None:
            norm = fusion.state(parts[wiring.norm])
            if not isinstance(norm, NormFusion) or norm.obstacle(parts[wiring.norm], args, {}) is not None:
                return f"{wiring.norm} is not fused"
        return layers.product_obstacle(args[0], *products)

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        x, parts, wiring = args[0], self._parts(module), self.wiring
        dropout = None if wiring.dropout is None else parts[wiring.dropout]
        if wiring.norm is None:
            y = self._mlp(module, parts, x)
            return y if dropout is None else dropout(y)
        with sharing_inputs():
            y, x = self._mlp(module, parts, forks.cast(x)), forks.follow(x)
        norm: Any = fusion.state(parts[wiring.norm])
        return norm.apply(parts[wiring.norm], y, x, dropout.p if dropout is not None and dropout.training else 0.0)[0]

    def _mlp(self, module: nn.Module, parts: Parts, x: Tensor) -> Tensor:
        first, first_bias, second, last, last_bias = self.wiring.tensors(parts)
        precision = self.precision if module.training else None
        if second is None:
            return plain_mlp(self.wiring.kind, x, first, first_bias, last, last_bias, precision)
        return gated_mlp(self.wiring.kind, x, first, second, last, precision)


def match(module: nn.Module, survey: Survey) -> Fusion | None:
    parts = {name: child for name, child in module._modules.items() if child is not None}
    if layers.has_tensors(module) or any(part._modules for part in parts.values()):
        return None
    return _match(module, "forward", parts, None, survey)


def match_method(module: nn.Module, survey: Survey) -> Fusion | None:
    """An MLP that is a method of its block, as in `nn.TransformerEncoderLayer` and BERT."""
    forward = undecorated(type(module).forward)
    for method in forward.__code__.co_names if module._modules and isinstance(forward, FunctionType) else ():
        function = getattr(type(module), method, None)
        if method == "forward" or not isinstance(function, FunctionType):
            continue
        children = {name: module._modules.get(name) for name in function.__code__.co_names}
        parts = {
            path: part
            for name, child in children.items()
            for path, part in (() if child is None else child.named_modules(prefix=name, remove_duplicate=False))
        }
        norms = [name for name, part in parts.items() if type(part) is nn.LayerNorm]
        found = _match(module, method, parts, norms[0] if norms else None, survey)
        if found is not None:
            return found
    return None


def _match(module: nn.Module, method: str, parts: Parts, norm: str | None, survey: Survey) -> Fusion | None:
    products = {name: part for name, part in parts.items() if layers.is_linear(part)}
    if len(products) not in (2, 3) or module in survey.experts:
        return None
    if any(layers.has_tensors(part) for name, part in parts.items() if name not in (*products, norm)):
        return None
    wirings = list(mlp_wiring.candidates(parts, norm))
    if not wirings or not probe.takes_one_argument(module, method):
        return None
    if any(part in survey.skipped for part in parts.values()) and module not in survey.skipped:
        raise LeaveAlone("one of its layers is skipped")

    key = (method, *probe.identity(module), *((name, *probe.identity(part)) for name, part in parts.items()))
    if key not in survey.findings:
        with probe.isolated():
            survey.findings[key] = mlp_wiring.find(module, method, parts, wirings)
    if survey.findings[key] is False:
        return None
    if survey.findings[key] is True:
        raise LeaveAlone(f"its {method} matched neither a GELU nor a SwiGLU MLP on a test input")
    wiring, ranks = survey.findings[key]
    if wiring.second is not None and any(layer.bias is not None for layer in products.values()):
        raise LeaveAlone("a gated MLP with biases has no kernel")
    quantized = all(linears.why_not_quantized(layer, survey) is None for layer in products.values())
    found = MlpFusion(method, parts, wiring, ranks, survey.precision if quantized else None)
    # A block's other settings have nothing to do with its MLP.
    own = probe.settings(module, None if method == "forward" else getattr(type(module), method).__code__.co_names)
    others = {
        name: part for name, part in parts.items() if name not in (*products, norm) and type(part) is not nn.Dropout
    }
    found.settings = ("", own), *((name, probe.settings(part)) for name, part in others.items())
    return found
