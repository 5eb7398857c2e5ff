"""What a rewritten `forward` calls. Each step is fused if it can be, and else runs as it was written."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fusewire.ops.feeding import Feeding
from fusewire.ops.poly_norm import poly_norm_as
from fusewire.ops.projections import project
from fusewire.ops.rope import rope
from fusewire.ops.swiglu import swiglu
from fusewire.patching import adapters, forks, fusion, layers, probe, rotations
from fusewire.patching.norms import NormFusion
from fusewire.quant.recipe import RECIPES
from fusewire.runtime import autocast
from fusewire.runtime.tensors import promoted

if TYPE_CHECKING:
    from fusewire.patching.blocks import BlockFusion

Reader = tuple[str, int | str] | None


class Flow:
    """One call of one module."""

    def __init__(self, block: "BlockFusion", module: nn.Module) -> None:
        self._block = block
        self._module = module
        # A sum, the name of the norm that has been applied to it in advance, and the result.
        self._normalized: tuple[Tensor, str, Tensor] | None = None
        self._forked_input: Tensor | None = None
        self._forked: Tensor | None = None
        self._projected: dict[str, tuple[Tensor, int | None, Tensor]] = {}

    def add(
        self, left: Any, right: Any, norm: str | None, reader: Reader, dropouts: tuple[str | None, str | None]
    ) -> Any:
        """`left + right`, each after its dropout, in the pass of the norm that comes next."""
        left, right = self._follow(left), self._follow(right)
        fused = self._norm_for(norm, left) if norm is not None and self._are_alike(left, right) else None
        dropout, probability = dropouts[0] or dropouts[1], 0.0
        if dropout is not None:
            child = None if fused is None else self._plain(dropout)
            if child is not None:
                probability = child.p if child.training else 0.0
            elif dropouts[0]:
                left = self._call(dropout, left)
            else:
                right = self._call(dropout, right)
        if fused is None or norm is None or not self._are_alike(left, right):
            return left + right
        branch, stream = (right, left) if dropouts[1] else (left, right)
        # A fork's tensor is one that a norm has saved.
        wide = left if left.dtype is torch.float32 else right
        keeps_terms = wide is self._forked and left.dtype is not right.dtype and not probability
        dtype, feeding = self._feeding(reader, left, False, keeps_terms)
        y, total = fused.apply(self._module._modules[norm], branch, stream, probability, dtype, feeding)  # type: ignore[arg-type]
        self._normalized = total, norm, y
        return total

    def norm(self, name: str, x: Any, reader: Reader) -> Any:
        ahead, self._normalized = self._normalized, None
        if ahead is not None and ahead[0] is x and ahead[1] == name:
            return ahead[2]
        fused = self._norm_for(name, x)
        if fused is None:
            return self._call(name, x)
        dtype, feeding = self._feeding(reader, x, fork=x.requires_grad)
        y, alias = fused.apply(self._module._modules[name], x, None, 0.0, dtype, feeding)  # type: ignore[arg-type]
        if alias is not None:
            forks.offer("norm", x, alias)
            self._forked_input, self._forked = x, alias
        return y

    def project(self, names: tuple[str, ...], x: Any) -> Any:
        """The result of the first of these layers. The others' are worked out with it, and kept for their calls."""
        ahead = self._projected.pop(names[0], None)
        if ahead is not None and ahead[0] is x and ahead[1] == layers.version_of(x):
            return ahead[2]
        children = [self._module._modules.get(name) for name in names]
        if len(names) == 1 and not adapters.is_lora(children[0]):
            return self._call(names[0], x)
        reason, found, precision = adapters.as_layers(names, children, x)
        if reason is not None:
            self._note(reason)
            return self._call(names[0], x)
        results = project(forks.cast(x), found, precision)
        self._projected.update({n: (x, layers.version_of(x), y) for n, y in zip(names[1:], results[1:], strict=True)})
        return results[0]

    def gate(self, name: str, a: Any, b: Any) -> Any:
        """`activation(a) * b`."""
        child = self._plain(name) if self._are_alike(a, b) and a.dtype is b.dtype else None
        fused = None if child is None else fusion.state(child)
        if child is not None and name in self._block.silus and probe.change(child, self._block.silus[name]) is None:
            return swiglu(a, b)
        if isinstance(fused, NormFusion) and fused.obstacle(child, (a,), {}) is None:  # type: ignore[arg-type]
            dtype = promoted(fused.dtype(child, a), b.dtype)  # type: ignore[arg-type]
            return poly_norm_as(dtype, a, *fused.formula.arguments(child), b)  # type: ignore[arg-type]
        return self._call(name, a) * b

    def gate_after(self, b: Any, name: str, a: Any) -> Any:
        return self.gate(name, a, b)

    def rope(self, name: str, function: Any, q: Any, k: Any, cos: Any, sin: Any) -> Any:
        reason = rotations.obstacle(self._block.rotations[name], function, q, k, cos, sin)
        if reason is None:
            return rope(q, k, cos, sin)
        self._note(reason)
        return function(q, k, cos, sin)

    def _follow(self, x: Any) -> Any:
        """The compiler cannot trace the memory that `forks` has. It refuses a change in place of a forked tensor."""
        if not torch.compiler.is_compiling():
            return forks.follow(x)
        return self._forked if self._forked is not None and x is self._forked_input else x

    def _call(self, name: str, x: Any) -> Any:
        return getattr(self._module, name)(x)

    def _note(self, reason: str) -> None:
        if not torch.compiler.is_compiling():
            self._block.stepped_aside = reason

    def _are_alike(self, a: Any, b: Any) -> bool:
        tensors = isinstance(a, Tensor) and isinstance(b, Tensor) and layers.tensor_obstacle(a, b) is None
        promotes_plainly = tensors and (a.dtype is b.dtype or torch.float32 in (a.dtype, b.dtype))
        return promotes_plainly and not b.is_nested and a.shape == b.shape and a.device == b.device

    def _plain(self, name: str) -> Any:
        """The child, if its own call may be skipped."""
        child = self._module._modules.get(name)
        reason = layers.child_obstacle(name, child, self._block.classes[name])
        if reason is None:
            return child
        self._note(reason)
        return None

    def _norm_for(self, name: str, x: Any) -> NormFusion | None:
        child = self._plain(name)
        fused = None if child is None else fusion.state(child)
        if not isinstance(fused, NormFusion):
            return None
        reason = fused.obstacle(child, (x,), {})
        if not torch.compiler.is_compiling():
            fused.stepped_aside = reason
        return fused if reason is None else None

    def _feeding(
        self, reader: Reader, x: Tensor, fork: bool, keeps_terms: bool = False
    ) -> tuple[torch.dtype | None, Feeding | None]:
        """The dtype that a norm may write because only products read it, and what else its kernel should do."""
        dtype, precision, known = autocast.active_dtype(x), None, self._block.readers.get(reader)  # type: ignore[arg-type]
        if known is not None and reader is not None and (dtype is not None or self._block.feeds_8_bits):
            are_products, precision = adapters.only_products_read(self._module._modules.get(reader[0]), *known)
            dtype = dtype if are_products else None
        elif known is None:
            dtype = None
        if torch.compiler.is_compiling():
            # There an alias that no add follows would cost a gradient of zeros.
            wanted = fork and self._block.adds and torch.is_grad_enabled()
            return dtype, Feeding(True, None) if wanted else None
        wanted = fork or keeps_terms or precision is not None
        return dtype, Feeding(fork, RECIPES[precision].fprop, keeps_terms) if wanted else None
