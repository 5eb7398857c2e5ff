"""Every operator behaves under autograd as one of torch's own."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fusewire as fw
from fusewire.bench import accuracy
from fusewire.bench.spec import as_tuple
from tests.support.contract import (
    SHAPE,
    assert_same_bits,
    assert_within_tolerance,
    every_exact_spec,
    every_quantized_spec,
    every_spec,
    grads_for,
    is_sampled,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Autograd takes the same route on every back end, so a sample of the operators is enough in the interpreter.
pytestmark = pytest.mark.slow(when=lambda spec, interpreted: interpreted and not is_sampled(spec))


def positional(function, inputs):
    return lambda *values: function(**dict(zip(inputs, values, strict=True)))


@every_spec
def test_backward_twice_overwrites_nothing(spec, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)
    grads = grads_for(spec, inputs)
    outputs = as_tuple(spec.fused(**inputs))
    watched = [*inputs.values(), *grads, *outputs]
    before = [tensor.detach().clone() for tensor in watched]
    first, second = (torch.autograd.grad(outputs, list(inputs.values()), grads, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, watched, before))


@every_spec
def test_output_feeds_two_branches(spec, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)

    def branching(function):
        # Addition hands the very same gradient tensor to both of its inputs.
        outputs = as_tuple(function(**inputs))
        loss = (outputs[0] + as_tuple(function(**inputs))[0]).sin().mean() + outputs[-1].cos().mean()
        return torch.autograd.grad(loss, list(inputs.values()))

    for found, expected in zip(branching(spec.fused), branching(spec.emulation or spec.eager), strict=True):
        assert accuracy.relative_error(found, expected) < (spec.error_bound / 3 or 1e-5)


@every_spec
def test_gradients_accumulate_over_two_steps(spec, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)
    grads = grads_for(spec, inputs)
    once = accuracy.evaluate(spec.fused, inputs, grads)
    for _ in range(2):
        torch.autograd.backward(spec.fused(**inputs), grads)
    for name, tensor in inputs.items():
        assert torch.equal(tensor.grad, 2 * once[f"d {name}"])


@every_spec
def test_output_changed_in_place(spec, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)
    grads = grads_for(spec, inputs)
    expected = accuracy.evaluate(spec.fused, inputs, grads)
    for index in range(len(grads)):
        outputs = as_tuple(spec.fused(**inputs))
        outputs[index].mul_(2)
        halved = [grad / 2 if i == index else grad for i, grad in enumerate(grads)]
        try:
            found = torch.autograd.grad(outputs, list(inputs.values()), halved)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
        else:
            torch.testing.assert_close(found, tuple(expected[f"d {name}"] for name in inputs))


@every_spec
def test_gradients_for_exactly_the_inputs_that_need_them(spec, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)
    for wanted in inputs:
        for name, tensor in inputs.items():
            tensor.requires_grad_(name == wanted)
        results = assert_within_tolerance(spec, inputs, backend)
        assert [key for key in results if key.startswith("d ")] == [f"d {wanted}"]


@every_spec
def test_frozen_parameters_cost_no_launch_and_no_product(spec, triton_backend):
    inputs = spec.build((24, 8, 64), torch.float16, triton_backend.device)
    trained = {name for name in spec.parameters if not spec.inputs(SHAPE)[name].fixed}
    grads = grads_for(spec, inputs)
    counts = []
    for frozen in (False, True):
        for name in trained:
            inputs[name].requires_grad_(not frozen)
        triton_backend.launches.clear()
        with torch.autograd.profiler.profile() as profile:
            torch.autograd.backward(spec.fused(**inputs), grads)
        products = sum(event.name[6:] in ("mm", "addmm", "addmm_", "_scaled_mm") for event in profile.function_events)
        # This kernel of an adapter does two products.
        products += 2 * triton_backend.triton_kernels.count("_second")
        counts.append((len(triton_backend.launches), products))
    if "moe" in spec.name:  # The experts' products are launches of our own.
        assert counts[0][0] - counts[1][0] >= spec.products
    else:
        assert counts[0][1] - counts[1][1] == spec.products
    assert sum(counts[1]) < sum(counts[0]) or not trained


@every_spec
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_saved_without_gradients(spec, mode, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)
    expected = accuracy.evaluate(spec.fused, inputs, None)
    saved = []
    with mode(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None), backend.proves_kernels_ran():
        outputs = as_tuple(spec.fused(**inputs))
    assert not saved
    assert not any(output.requires_grad for output in outputs)
    torch.testing.assert_close(outputs, tuple(expected.values()))


@every_spec
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(spec, reentrant, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)
    grads = grads_for(spec, inputs)
    expected = accuracy.evaluate(spec.fused, inputs, grads)
    torch.autograd.backward(
        checkpoint(positional(spec.fused, inputs), *inputs.values(), use_reentrant=reentrant), grads
    )
    assert_same_bits({name: t.grad for name, t in inputs.items()}, {name: expected[f"d {name}"] for name in inputs})


@every_spec
def test_backward_uses_the_back_end_of_forward(spec, kernels):
    inputs = spec.build(SHAPE, torch.float32, kernels.device)
    grads = grads_for(spec, inputs)
    outputs = spec.fused(**inputs)
    with fw.backend("reference"), kernels.proves_kernels_ran():
        torch.autograd.backward(outputs, grads)


@every_exact_spec
def test_double_backward(spec, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)
    grads = grads_for(spec, inputs)
    leaves = list(inputs.values())

    def penalty_gradients(function):
        first = torch.autograd.grad(function(**inputs), leaves, grads, create_graph=True)
        return torch.autograd.grad(sum(g.square().mean() for g in first), leaves, materialize_grads=True)

    found = penalty_gradients(spec.fused)
    assert found[0].any()
    torch.testing.assert_close(found, penalty_gradients(spec.eager), rtol=1e-3, atol=1e-3)


@every_exact_spec
def test_batched_gradients(spec, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)
    grads = [torch.stack([grad, grad.flip(0)]) for grad in grads_for(spec, inputs)]
    found, expected = (
        torch.autograd.grad(function(**inputs), list(inputs.values()), grads, is_grads_batched=True)
        for function in (spec.fused, spec.eager)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


@every_exact_spec
def test_torch_func_and_forward_mode(spec):
    inputs = {name: tensor.detach() for name, tensor in spec.build(SHAPE, torch.float32, DEVICE).items()}
    x, *others = inputs.values()
    tangent = torch.randn_like(x)

    def transforms(function):
        def first_output(x):
            return as_tuple(positional(function, inputs)(x, *others))[0]

        with forward_ad.dual_level():
            pushed = forward_ad.unpack_dual(first_output(forward_ad.make_dual(x, tangent))).tangent
        gradient = torch.func.grad(lambda x: first_output(x).sin().sum())(x)
        return pushed, gradient, torch.vmap(first_output)(torch.stack([x, tangent]))

    torch.testing.assert_close(transforms(spec.fused), transforms(spec.eager), rtol=1e-4, atol=1e-4)


@every_quantized_spec
def test_8_bits_refuse_what_they_cannot_differentiate(spec, backend):
    inputs = spec.build(SHAPE, torch.float32, backend.device)
    with pytest.raises(RuntimeError, match="neither double backward"):
        torch.autograd.grad(as_tuple(spec.fused(**inputs))[0].sum(), inputs["input"], create_graph=True)
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(lambda x: as_tuple(spec.fused(**inputs | {"input": x}))[0].sum())(inputs["input"])
