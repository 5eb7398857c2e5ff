"""Every operator keeps the tolerance rule, whatever the shape, layout and dtype."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fusewire.bench import accuracy
from tests.support.contract import (
    LAYOUTS,
    SHAPE,
    assert_same_bits,
    assert_within_tolerance,
    every_dtype,
    every_exact_spec,
    every_spec,
    grads_for,
    is_quantized,
    is_sampled,
    laid_out,
)


def has_delta_rule_kernels(keys):
    return keys.dtype is not torch.float32 or 8 <= keys.shape[-1] <= 64


@every_spec
@every_dtype
@pytest.mark.parametrize("shape", [SHAPE, (40, 768)], ids=str)
@pytest.mark.slow(
    when=lambda spec, shape, interpreted: (
        interpreted and shape != SHAPE and (is_quantized(spec) or not is_sampled(spec))
    )
)
@pytest.mark.slow(when=lambda spec, dtype, interpreted: interpreted and dtype is torch.float32 and is_quantized(spec))
def test_ordinary_shapes(spec, dtype, shape, backend):
    backend.require(dtype)
    assert_within_tolerance(spec, spec.build(shape, dtype, backend.device), backend)


@every_spec
@pytest.mark.parametrize(
    "shape", [(200, 1), (700, 3), (130, 7), (19, 769), (5, 16384), (3, 50257), (2, 131072)], ids=str
)
@pytest.mark.slow(when=lambda spec, shape, interpreted: shape[1] in (16384, 131072) and (interpreted or spec.products))
@pytest.mark.slow(
    when=lambda spec, shape, interpreted: (
        shape[1] == 50257 and not is_sampled(spec) and (interpreted or is_quantized(spec) or spec.name == "moe_mlp")
    )
)
@pytest.mark.slow(when=lambda spec, shape, interpreted: interpreted and spec.products and shape[0] > 130)
@pytest.mark.slow(
    when=lambda spec, shape, interpreted: interpreted and shape[0] in (130, 200, 700) and not is_sampled(spec)
)
@pytest.mark.slow(when=lambda spec, shape, interpreted: interpreted and shape[1] == 769 and not is_sampled(spec))
def test_any_width(spec, shape, backend):
    is_recurrent = spec.name == "gated_delta_rule"
    if (spec.products or is_recurrent) and backend.interpreted and shape[1] > 1000:
        pytest.skip("too many tiles for the interpreter")
    inputs = spec.build(shape, torch.float32, backend.device)
    if is_recurrent:
        backend.has_kernels &= has_delta_rule_kernels(inputs["k"])
    assert_within_tolerance(spec, inputs, backend)


@every_spec
@pytest.mark.parametrize("shape", [(40,), (1, 40)], ids=str)
def test_one_row(spec, shape, backend):
    if spec.name.endswith(".channels"):
        shape = (1, 40, 1)
    assert_within_tolerance(spec, spec.build(shape, torch.float32, backend.device), backend)


@every_spec
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow(when=lambda spec, interpreted: interpreted and spec.products and not is_sampled(spec))
def test_any_strides(spec, layout, backend):
    inputs = spec.build(SHAPE, torch.float16, backend.device)
    # The aligned call comes first, so that its launch is the cached one.
    grads = grads_for(spec, inputs)
    accuracy.evaluate(spec.fused, inputs, grads)
    inputs = {name: laid_out(tensor, layout) for name, tensor in inputs.items()}
    assert_within_tolerance(spec, inputs, backend, [laid_out(grad, layout) for grad in grads])


@every_spec
@pytest.mark.slow(when=lambda spec, interpreted: interpreted and (spec.products or not is_sampled(spec)))
@given(data=st.data())
def test_random_shapes_and_strides(spec, backend, data):
    middle = data.draw(st.lists(st.integers(4, 7), min_size=1, max_size=2))
    shape = (data.draw(st.integers(1, 3)), *middle, data.draw(st.integers(4, 200)))
    dtype = data.draw(st.sampled_from([torch.float32, torch.float16] + [torch.bfloat16] * (not backend.interpreted)))
    layouts = st.sampled_from(list(LAYOUTS))
    inputs = {name: laid_out(t, data.draw(layouts)) for name, t in spec.build(shape, dtype, backend.device).items()}
    if spec.name == "gated_delta_rule":
        backend.has_kernels = backend.name == "triton" and has_delta_rule_kernels(inputs["k"])
    torch.manual_seed(0)
    grads = [laid_out(grad, data.draw(layouts)) for grad in grads_for(spec, inputs)]
    assert_within_tolerance(spec, inputs, backend, grads)


@every_spec
def test_gradient_of_a_sum_has_stride_zero(spec, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)
    grads = [grad.new_ones(()).expand_as(grad) for grad in grads_for(spec, inputs)]
    assert_within_tolerance(spec, inputs, backend, grads)


@every_spec
def test_optional_inputs_may_be_absent(spec, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)
    optional = [name for name, given in spec.inputs(SHAPE).items() if given.optional]
    for absent in [[name] for name in optional] + [optional]:
        assert_within_tolerance(spec, {name: t for name, t in inputs.items() if name not in absent}, backend)


@every_spec
@pytest.mark.parametrize("shape", [(0, 8, 16), (2, 0, 16), (2, 8, 0)], ids=str)
def test_empty_tensors(spec, shape, backend):
    inputs = spec.build(shape, torch.float32, backend.device)
    grads = grads_for(spec, inputs)
    found, expected = accuracy.evaluate(spec.fused, inputs, grads), accuracy.evaluate(spec.eager, inputs, grads)
    assert {key: value.shape for key, value in found.items()} == {key: value.shape for key, value in expected.items()}
    for name in spec.parameters:
        assert not found[f"d {name}"].any() or (spec.products and shape[-1] == 0)
    if spec.products:
        torch.testing.assert_close(found["output 0"], expected["output 0"])


@every_spec
@pytest.mark.slow(when=lambda spec, interpreted: interpreted and not is_sampled(spec))
@pytest.mark.slow(when=lambda backend: backend == "reference")
def test_same_bits_on_every_run(spec, backend):
    inputs = spec.build((12 if backend.interpreted else 3000, 8, 64), torch.float32, backend.device)
    grads = grads_for(spec, inputs)
    assert_same_bits(accuracy.evaluate(spec.fused, inputs, grads), accuracy.evaluate(spec.fused, inputs, grads))


@every_spec
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_values_stay_in_their_row_and_reach_the_scaler(spec, value, backend):
    inputs = spec.build(SHAPE, torch.float16, backend.device)
    grads = grads_for(spec, inputs)
    (grads[0].flatten(2) if grads[0].ndim > 3 else grads[0])[(1, 2, 3)[: grads[0].ndim]] = value
    gradient = accuracy.evaluate(spec.fused, inputs, grads)[f"d {next(iter(inputs))}"]
    next(iter(inputs.values())).data.flatten(2)[1, 2, 3] = value
    output = accuracy.evaluate(spec.fused, inputs, None)["output 0"]
    if output.ndim == 0:  # A sum over all the rows.
        assert not gradient.isfinite().any()
        assert not output.isfinite()
        return
    for found in (gradient, output):
        assert found.isfinite().flatten(1).all(1).tolist() == [True, False, True]


@every_exact_spec
@pytest.mark.slow(when=lambda spec: spec.name == "moe_mlp")
def test_float64_takes_the_reference(spec):
    inputs = spec.build((2, 3, 5), torch.float64, "cuda" if torch.cuda.is_available() else "cpu")
    assert torch.autograd.gradcheck(
        lambda *values: spec.fused(**dict(zip(inputs, values, strict=True))), tuple(inputs.values())
    )
    torch.testing.assert_close(spec.fused(**inputs), spec.eager(**inputs), rtol=1e-12, atol=1e-12)


@every_spec
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.float16])
def test_float32_parameters_under_autocast(spec, input_dtype, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)
    for name in inputs.keys() - spec.parameters:
        inputs[name] = inputs[name].detach().to(input_dtype).requires_grad_()
    with torch.autocast(backend.device, torch.float16):
        grads = grads_for(spec, inputs)
        with backend.proves_kernels_ran(2):
            found = accuracy.evaluate(spec.fused, inputs, grads)
        plain = accuracy.evaluate(spec.eager, inputs, grads)
        assert accuracy.judge_for(spec, inputs, grads).assess(found)[1] == []
    for name, tensor in inputs.items():
        assert found[f"d {name}"].dtype == tensor.dtype
    # torch has no PolyNorm of its own, and autocast runs the formula's `pow` in float32.
    assert found["output 0"].dtype == (input_dtype if spec.name.startswith("poly") else plain["output 0"].dtype)
