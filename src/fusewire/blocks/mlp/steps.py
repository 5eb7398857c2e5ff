"""Forward and backward of an MLP, over a back end's toolkit.

`a` and `b` are the activation's inputs: the results of the first layer and, in a gated MLP, of the second.
Backward recomputes the activation from them, in the pass that reads them anyway. The ungated MLP keeps it where
that is faster: in 8 bits for "fp8-all", and in 16 bits, where there is no such pass. There `a` holds the
activation's slope and `b` its value. In "fp8-all" the gated MLP keeps `a` and `b` in fp8.

Float32 weights under autocast are cast where they are used, so no copy of them is kept for backward.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewire.ops.linear import layer
from fusewire.ops.linear.toolkit import Operand, Quantized, Toolkit
from fusewire.runtime.autocast import disabled
from fusewire.runtime.operator import Tensors
from fusewire.runtime.precisions import FORMATS, FP8
from fusewire.runtime.tensors import as_rows, in_dtype, widened, with_leading

_NOT_KEPT: Tensors = (None, None)


def forward(
    kit: Toolkit,
    input: Tensor,
    w_a: Tensor,
    bias_a: Tensor | None,
    w_b: Tensor | None,
    w_out: Tensor,
    bias_out: Tensor | None,
    kind: str,
    precision: str | None,
    needs: Sequence[bool],
) -> Tensors:
    """The result, then for backward: a, b, the 8-bit input and its limits, two more, and three weights' limits.

    The two are for "fp8-all": the 8-bit activation and its limits, or in a gated MLP the limits of `a` and `b`.
    """
    format, dtype = FORMATS[precision], input.dtype
    training, all_fp8 = any(needs), precision == "fp8-all"
    a: Tensor | None
    hidden: Any
    b = limit_a = limit_b = None
    x8 = kept = _NOT_KEPT
    with disabled(input):
        if format is None and w_b is None:
            value, a = kit.linear_activation(
                kind, as_rows(input), in_dtype(w_a, dtype), in_dtype(bias_a, dtype), training
            )
            hidden, b = Operand(value, None), value if needs[4] else None
        else:
            x: Any = layer.operand(kit, input, format)
            a, limit_a = layer.output(kit, x, w_a, bias_a, dtype)
            if w_b is not None:
                b, limit_b = layer.output(kit, x, w_b, None, dtype)
            if all_fp8 and (needs[1] or needs[3]):
                x8 = x.quantized.for_saving()
            del x
            if all_fp8 and training and b is not None:
                a8, b8, hidden8 = kit.gate_and_keep(kind, a, b)
                (a, b), kept = zip(a8.for_saving(), b8.for_saving(), strict=True)
                hidden = Operand(None, hidden8)
            else:
                hidden = kit.activate(kind, a, b, format)
                kept = hidden.quantized.for_saving() if all_fp8 and needs[4] else kept
        if not training:
            a = b = None
        y, limit_out = layer.output(kit, hidden, w_out, bias_out, dtype)
    return with_leading(y, input), a, b, *x8, *kept, limit_a, limit_b, limit_out


def backward(
    kit: Toolkit, dy: Tensor, saved: list[Any], kind: str, precision: str | None, needs: Sequence[bool], last_use: bool
) -> Tensors:
    """The gradients of `forward`'s tensors. Each large tensor is dropped after its last use: that sets the peak."""
    is_gated = saved[3] is not None
    if precision == "fp8-all" and is_gated:
        with disabled(dy):
            return _kept_gate_backward(kit, dy, saved, kind, needs, last_use)
    input, w_a, bias_a, w_b, w_out, bias_out, a, b, x8, x_limits, hidden8, hidden_limits, *limits = saved
    if last_use:
        saved.clear()
    format, dtype, all_fp8 = FORMATS[precision], dy.dtype, precision == "fp8-all"
    need_x, need_a, need_bias_a, need_b, need_out, need_bias_out = needs
    need_hidden, need_weights = any(needs[:4]), need_a or need_b
    has_slope = format is None and w_b is None
    recompute = need_out and hidden8 is None and not has_slope
    dw_out = None

    with disabled(dy):
        grad, _, dbias_out, _ = kit.activate_backward(
            "identity",
            as_rows(dy),
            None,
            None,
            format if need_hidden or (all_fp8 and need_out) else None,
            wide=not all_fp8,
            bias=bias_out if need_bias_out else None,
        )
        if need_out and not recompute:
            hidden = (
                Operand(b, None) if has_slope else Operand(None, Quantized.restored(hidden8, hidden_limits, format))
            )
            dw_out = layer.weight_gradient(kit, grad, hidden, w_out, dtype)
            del hidden, hidden8
            b = None if has_slope else b
        if not need_hidden:
            if recompute:
                dw_out = layer.weight_gradient(kit, grad, kit.activate(kind, a, b, None), w_out, dtype)
            return None, None, None, None, dw_out, dbias_out

        bias = bias_a if need_bias_a else None
        if has_slope:
            wide, dbias_a = kit.slope_product(grad.wide, in_dtype(w_out, dtype), a, bias, last_use)  # type: ignore[arg-type]
            da, db, value = Operand(wide, None), Operand(None, None), None
        else:
            dhidden = layer.input_gradient(kit, grad, w_out, limits[2], dtype)
            grad = Operand(grad.wide, None)
            da, db, dbias_a, value = kit.activate_backward(
                kind,
                dhidden,
                a,
                b,
                format if need_x or (all_fp8 and need_weights) else None,
                wide=format is None or (need_weights and not all_fp8),
                bias=bias,
                activation=recompute,
                overwrite_grad=True,
                overwrite_inputs=last_use,
            )
            del dhidden
        del a, b
        if recompute:
            dw_out = layer.weight_gradient(kit, grad, Operand(value, None), w_out, dtype)
        del value, grad

        x = None
        if need_weights:
            x = Operand(None, Quantized.restored(x8, x_limits, format)) if all_fp8 else Operand(as_rows(input), None)
        dx, dw_a, dw_b = _first_layers_backward(kit, dy, da, db, x, w_a, w_b, limits, needs)
    return dx, dw_a, dbias_a, dw_b, dw_out, dbias_out


def _first_layers_backward(
    kit: Toolkit,
    dy: Tensor,
    da: Operand,
    db: Operand,
    x: Any,
    w_a: Tensor,
    w_b: Any,
    limits: Sequence[Any],
    needs: Sequence[bool],
) -> Tensors:
    """The gradients of the input and of the weights that read it."""
    dx, dtype = None, dy.dtype
    if needs[0]:
        dx = layer.input_gradient(kit, da, w_a, limits[0], dtype)
        if w_b is not None:
            dx = layer.input_gradient(kit, db, w_b, limits[1], dtype, addend=dx)
        dx = with_leading(dx, dy)
    dw_a = layer.weight_gradient(kit, da, x, w_a, dtype) if needs[1] else None
    dw_b = layer.weight_gradient(kit, db, x, w_b, dtype) if needs[3] else None
    return dx, dw_a, dw_b


def _kept_gate_backward(
    kit: Toolkit, dy: Tensor, saved: list[Any], kind: str, needs: Sequence[bool], last_use: bool
) -> Tensors:
    """`backward` for a gated MLP in "fp8-all", which has no biases."""
    _, w_a, _, w_b, w_out, _, a, b, x8, x_limits, a_limits, b_limits, *limits = saved
    if last_use:
        saved.clear()
    need_x, need_a, _, need_b, need_out, _ = needs
    a, b, dtype = Quantized.restored(a, a_limits, FP8), Quantized.restored(b, b_limits, FP8), dy.dtype
    grad = kit.activate("identity", as_rows(dy), None, FP8)
    if not (need_x or need_a or need_b):
        a, b = (kit.dequantize(kept, w_out.shape[1], widened(dy)) for kept in (a, b))
        hidden = kit.activate(kind, a, b, FP8)
        return None, None, None, None, layer.weight_gradient(kit, grad, hidden, w_out, dtype), None

    dhidden = layer.input_gradient(kit, grad, w_out, limits[2], dtype)
    da, db, hidden = (Operand(None, found) for found in kit.kept_gate_backward(kind, dhidden, a, b, need_out))
    del dhidden, a, b
    dw_out = layer.weight_gradient(kit, grad, hidden, w_out, dtype) if need_out else None
    del hidden, grad
    x = Operand(None, Quantized.restored(x8, x_limits, FP8)) if need_a or need_b else None
    dx, dw_a, dw_b = _first_layers_backward(kit, dy, da, db, x, w_a, w_b, limits, needs)
    return dx, dw_a, None, dw_b, dw_out, None
