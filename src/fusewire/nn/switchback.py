"""The 8-bit linear module."""

from typing import Any

import torch
from torch import Tensor, nn

from fusewire.kernels.operands import FULL_SCALE, QuantizedTensor
from fusewire.ops.linear import prepare_weight, switchback
from fusewire.quant import recipe


class SwitchBackLinear(nn.Linear):
    """`torch.nn.Linear` whose products run in 8 bits. Its parameters and state dict stay in their own dtype.

    `vector_wise_quantization` gives the weight a scale per row of each product, in place of one in all.
    `mem_efficient` saves the 8-bit input for backward, in place of the 16-bit one.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        vector_wise_quantization: bool = False,
        mem_efficient: bool = False,
        *,
        precision: str | None = "int8",
    ) -> None:
        recipe.check_name(precision)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.vector_wise_quantization = vector_wise_quantization
        self.mem_efficient = mem_efficient
        self.precision = precision
        self._prepared: QuantizedTensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        options = self.vector_wise_quantization, self.mem_efficient, self._prepared
        return switchback(input, self.weight, self.bias, self.precision, *options)

    def prepare_for_eval(self) -> None:
        """Enter evaluation mode and keep the quantised weight, until `train()`, a load or a move."""
        self.eval()
        if self.precision is not None:
            self._prepared = prepare_weight(self.weight, self.precision, self.vector_wise_quantization)

    def train(self, mode: bool = True) -> "SwitchBackLinear":
        if mode:
            self._prepared = None
        return super().train(mode)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._prepared = None
        # After `prepare_for_eval`, bitsandbytes' layer has saved only int8 values and their largest magnitudes.
        names = f"{prefix}W_int8", f"{prefix}state_W"
        if f"{prefix}weight" not in state_dict and all(name in state_dict for name in names):
            values, limits = map(state_dict.pop, names)
            step = limits.float().reshape(-1, 1) / FULL_SCALE[torch.int8]
            state_dict[f"{prefix}weight"] = (values * step).to(self.weight.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> "SwitchBackLinear":
        self._prepared = None
        return super()._apply(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, precision={self.precision!r}"
