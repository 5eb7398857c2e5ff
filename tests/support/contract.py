"""Helpers for tests that run over every operator."""

import pytest
import torch

from fusewire.bench import accuracy
from fusewire.bench.catalog import all_specs
from fusewire.bench.spec import as_tuple

# Skewed routing differs only in its speed. Experts in 8 bits have kernels of their own on a GPU only.
_REPEATS = ("moe_mlp.skewed", "moe_mlp.fp8", *("moe_mlp.int8", "moe_mlp.fp8-all") * (not torch.cuda.is_available()))
# The delta rule's own tests pack sequences in more ways than its benchmark does.
_REPEATS += ("gated_delta_rule.packed",)
SPECS = {name: spec for name, spec in all_specs().items() if name not in _REPEATS}
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SHAPE = (3, 8, 40)
_SAMPLED = ("layer_norm", "poly_norm.gated", "gelu_mlp", "swiglu_mlp.int8", "rope", "linear_cross_entropy")

every_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
_EXACT = {name: spec for name, spec in SPECS.items() if spec.emulation is None}
_QUANTIZED = {name: spec for name, spec in SPECS.items() if spec.emulation is not None}
every_exact_spec = pytest.mark.parametrize("spec", _EXACT.values(), ids=_EXACT)
every_quantized_spec = pytest.mark.parametrize("spec", _QUANTIZED.values(), ids=_QUANTIZED)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])


def is_sampled(spec):
    """Whether this operator stands for its family in the costly tests. The others' cases there are marked slow."""
    return spec.name in _SAMPLED


def is_quantized(spec):
    return spec.emulation is not None


def grads_for(spec, inputs):
    """Random incoming gradients, in the dtypes of our outputs."""
    with torch.no_grad():
        return [torch.randn(out.shape, device=out.device).to(out.dtype) for out in as_tuple(spec.fused(**inputs))]


def assert_within_tolerance(spec, inputs, backend, grads=None, fused=None):
    """The tolerance rule for outputs and gradients. Returns our results."""
    grads = grads_for(spec, inputs) if grads is None else grads
    # A weight's gradient alone may need nothing but torch's product.
    differentiated = any(t.requires_grad and not (spec.products and n in spec.parameters) for n, t in inputs.items())
    with backend.proves_kernels_ran(at_least=1 + differentiated):
        results = accuracy.evaluate(fused or spec.fused, inputs, grads)
    assert accuracy.judge_for(spec, inputs, grads).assess(results)[1] == []
    return results


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for key in expected:
        torch.testing.assert_close(
            found[key], expected[key], rtol=0, atol=0, msg=lambda text, key=key: f"{key}: {text}"
        )


def _transposed(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def _sliced(tensor):
    wide = tensor.new_full((*tensor.shape[:-1], 2 * tensor.shape[-1] + 1), torch.nan)
    return wide[..., 1::2].copy_(tensor)


def _padded(tensor):
    wide = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + 3), torch.nan)
    return wide[..., :-3].copy_(tensor)


def _offset(tensor):
    return tensor.new_full((tensor.numel() + 2,), torch.nan)[1:-1].view(tensor.shape).copy_(tensor)


def _negated(tensor):
    return torch._neg_view(-tensor)


def _expanded(tensor):
    return tensor[:1].expand_as(tensor)


LAYOUTS = {
    "contiguous": torch.clone,
    "transposed": _transposed,
    "sliced": _sliced,
    "padded": _padded,
    "offset": _offset,
    "expanded": _expanded,
    "negated": _negated,
}


def laid_out(tensor, layout):
    """A leaf in this memory layout. Any gaps hold NaN, so that a stray read shows."""
    return LAYOUTS[layout if tensor.ndim else "contiguous"](tensor.detach()).requires_grad_(tensor.requires_grad)
