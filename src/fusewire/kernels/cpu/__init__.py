"""The cpu back end: the C++ in `csrc`, around torch's matrix products."""

import functools

from torch import add

from fusewire.kernels.cpu.activations import activate, activate_backward
from fusewire.kernels.cpu.dropout import dropout_add, dropped_dgrad, dropped_fprop, dropped_wgrad
from fusewire.kernels.cpu.experts import (
    combine_rows,
    gate_bwd,
    gate_fwd,
    grouped_outer,
    grouped_product,
    grouped_product8,
)
from fusewire.kernels.cpu.formats import dequantize, quantize_tensor, requantize, scaled
from fusewire.kernels.cpu.loss import softmax
from fusewire.kernels.cpu.multi_tensor import adamw, clip, measure, update_scale, zero_if
from fusewire.kernels.cpu.norm import modulated_norm_bwd, modulated_norm_fwd, norm_bwd, norm_fwd
from fusewire.kernels.cpu.poly_norm import poly_norm_bwd, poly_norm_fwd
from fusewire.kernels.cpu.products import dact_product, linear_activation, product
from fusewire.kernels.cpu.rope import rope_bwd, rope_fwd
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
from fusewire.kernels.torch.experts import grouped_outer8, spread_rows
from fusewire.kernels.torch.gated_norm import gated_norm_bwd, gated_norm_fwd
from fusewire.kernels.torch.gather import gather_rows
from fusewire.kernels.torch.linear import gate_and_keep, kept_gate_backward, outer_product

NAME = "cpu"
cast_gradient = functools.partial(cast_then_pass, activate_backward)
