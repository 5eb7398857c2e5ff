"""The reference back end: the formulas in plain PyTorch, which are the specification and the fallback."""

import functools

from torch import add

from fusewire.kernels.four_bit import expand
from fusewire.kernels.torch.abilities import (
    COMPILES,
    NORM_SUMS_TERMS,
    can_quantize,
    has_attention,
    has_epilogues,
    serves_lora_b,
)
from fusewire.kernels.torch.casts import cast_all, cast_then_pass
from fusewire.kernels.torch.conv import conv_bwd, conv_fwd
from fusewire.kernels.torch.decay_gates import decay_gates_bwd, decay_gates_fwd
from fusewire.kernels.torch.decoding import decode_attention, decode_conv, decode_delta_rule, thin_products
from fusewire.kernels.torch.delta_rule import delta_rule_bwd, delta_rule_fwd
from fusewire.kernels.torch.dropout import dropout_add, dropped_dgrad, dropped_fprop, dropped_wgrad
from fusewire.kernels.torch.experts import (
    combine_rows,
    gate_bwd,
    gate_fwd,
    grouped_outer,
    grouped_outer8,
    grouped_product,
    grouped_product8,
    spread_rows,
)
from fusewire.kernels.torch.gated_norm import gated_norm_bwd, gated_norm_fwd
from fusewire.kernels.torch.gather import gather_rows
from fusewire.kernels.torch.linear import (
    activate,
    activate_backward,
    dact_product,
    dequantize,
    gate_and_keep,
    kept_gate_backward,
    linear_activation,
    outer_product,
    product,
    quantize_tensor,
    requantize,
)
from fusewire.kernels.torch.loss import scaled, softmax
from fusewire.kernels.torch.multi_tensor import adamw, clip, measure, update_scale, zero_if
from fusewire.kernels.torch.norm import modulated_norm_bwd, modulated_norm_fwd, norm_bwd, norm_fwd
from fusewire.kernels.torch.poly_norm import poly_norm_bwd, poly_norm_fwd
from fusewire.kernels.torch.rope import rope_bwd, rope_fwd

NAME = "reference"
cast_gradient = functools.partial(cast_then_pass, activate_backward)
