"""The Triton back end."""

from fusewire.kernels.cuda import serves as has_epilogues
from fusewire.kernels.triton.attention.launch import attention_bwd, attention_fwd, has_attention
from fusewire.kernels.triton.decoding.attention import decode_attention
from fusewire.kernels.triton.decoding.products import thin_products
from fusewire.kernels.triton.decoding.recurrences import decode_conv, decode_delta_rule
from fusewire.kernels.triton.delta_rule.launch import delta_rule_bwd, delta_rule_fwd
from fusewire.kernels.triton.gemm.adapters import (
    dropped_dgrad,
    dropped_fprop,
    dropped_wgrad,
    lora_b_backward,
    serves_lora_b,
)
from fusewire.kernels.triton.gemm.grouped import grouped_outer, grouped_outer8, grouped_product, grouped_product8
from fusewire.kernels.triton.gemm.products import dact_product, linear_activation, outer_product, product
from fusewire.kernels.triton.multi_tensor.launch import adamw, clip, measure, update_scale, zero_if
from fusewire.kernels.triton.quantize.casts import cast_all
from fusewire.kernels.triton.quantize.formats import dequantize, quantize_tensor, scaled
from fusewire.kernels.triton.quantize.four_bit import expand, requantize
from fusewire.kernels.triton.rowwise.activations import (
    activate,
    activate_backward,
    cast_gradient,
    gate_and_keep,
    kept_gate_backward,
)
from fusewire.kernels.triton.rowwise.add import add
from fusewire.kernels.triton.rowwise.conv import conv_bwd, conv_fwd
from fusewire.kernels.triton.rowwise.decay_gates import decay_gates_bwd, decay_gates_fwd
from fusewire.kernels.triton.rowwise.dropout import dropout_add
from fusewire.kernels.triton.rowwise.experts import combine_rows, gate_bwd, gate_fwd, spread_rows
from fusewire.kernels.triton.rowwise.gated_norm import gated_norm_bwd, gated_norm_fwd
from fusewire.kernels.triton.rowwise.gather import gather_rows
from fusewire.kernels.triton.rowwise.loss import softmax
from fusewire.kernels.triton.rowwise.modulation import modulated_norm_bwd, modulated_norm_fwd
from fusewire.kernels.triton.rowwise.norm import can_quantize, norm_bwd, norm_fwd
from fusewire.kernels.triton.rowwise.poly_norm import poly_norm_bwd, poly_norm_fwd
from fusewire.kernels.triton.rowwise.rope import rope_bwd, rope_fwd

NAME = "triton"
COMPILES = NORM_SUMS_TERMS = True
