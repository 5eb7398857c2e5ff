"""What the rules need to know about a whole model."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass
class Survey:
    """One `patch` call. Modules are decided children first, and `outcomes` holds those decided so far."""

    precision: str | None
    quantize_small: bool
    skipped: dict[nn.Module, str]
    # None if the model has no repeated blocks, and is perhaps a single one.
    in_blocks: set[nn.Module] | None
    experts: set[nn.Module]
    adapters: set[nn.Module]
    outcomes: dict[nn.Module, Any] = field(default_factory=dict)
    # Probes' results, which spare identical modules their own.
    findings: dict[Any, Any] = field(default_factory=dict)


def modules_in_blocks(model: nn.Module) -> set[nn.Module] | None:
    """All modules inside repeated blocks: composite members of a list, or repeated ones of a sequence."""
    found: set[nn.Module] = set()
    for container in model.modules():
        if isinstance(container, (nn.ModuleList, nn.Sequential)):
            blocks = [child for child in container if child is not None and child._modules]
            counts = Counter(map(type, blocks))
            for block in blocks:
                if isinstance(container, nn.ModuleList) or counts[type(block)] > 1:
                    found.update(block.modules())
    return found or None


def modules_in_experts(model: nn.Module) -> set[nn.Module]:
    return {module for name, module in model.named_modules() if "experts" in name.split(".")}


def modules_in_adapters(model: nn.Module) -> set[nn.Module]:
    return {module for name, module in model.named_modules() if ".lora_" in f".{name}"}
