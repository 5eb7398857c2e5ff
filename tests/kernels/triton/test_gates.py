"""The decay gates and the gated norm keep the tolerance rule, as kernels and as references."""

import pytest
import torch
import torch.nn.functional as F

from fusewire import kernels as backends
from fusewire.bench import accuracy
from fusewire.bench.spec import Input, as_tuple, build
from tests.support.contract import every_dtype, laid_out

EPS = 1e-6
# The cpu back end has the reference's functions.
pytestmark = pytest.mark.slow(when=lambda backend: backend not in ("reference", "triton"))


def decay_gates(a, b, a_log, dt_bias):
    """As in transformers' Qwen3.5."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return -a_log.to(wide).exp() * F.softplus(a.to(wide) + dt_bias), b.sigmoid()


def gated_norm(activation):
    def formula(x, gate, weight):
        wide = torch.promote_types(x.dtype, torch.float32)
        normed = F.rms_norm(x.to(wide), x.shape[-1:], weight.to(wide), EPS)
        return (normed * getattr(F, activation)(gate.to(wide))).to(x.dtype)

    return formula


def assert_within_tolerance(formula, inputs, parameters, layout, run):
    """`run(grads, needs)` gives the outputs and a gradient or None for each input."""
    plain_outputs = as_tuple(formula(**inputs))
    grads = [laid_out(torch.randn_like(output), layout) for output in plain_outputs]
    needs = [tensor.requires_grad for tensor in inputs.values()]
    with torch.no_grad():
        outputs, gradients = run(grads, needs)
    assert [gradient is not None for gradient in gradients] == needs
    found = {f"output {index}": output for index, output in enumerate(as_tuple(outputs))}
    found |= {f"d {name}": gradient for name, gradient in zip(inputs, gradients, strict=True) if gradient is not None}
    plain = accuracy.evaluate(formula, inputs, grads)
    assert {key: value.dtype for key, value in found.items()} == {key: value.dtype for key, value in plain.items()}
    assert all(value.is_contiguous() for value in found.values())
    exact = accuracy.truth(formula, inputs, grads, parameters)
    assert accuracy.Judge(exact, plain, accuracy.cancelling(inputs, grads, parameters)).assess(found)[1] == []


def prepared(described, backend, dtype, layout, frozen):
    backend.require(dtype)
    inputs = build(described, dtype, backend.device)
    return {name: laid_out(tensor, layout).requires_grad_(name not in frozen) for name, tensor in inputs.items()}


def assert_ran(backend, name, folds):
    expected = [f"{name}_forward", f"{name}_backward"] + ["_fold"] * folds
    assert backend.name != "triton" or list(dict.fromkeys(backend.triton_kernels)) == expected


def check_decay_gates(backend, shape, dtype=torch.float32, layout="contiguous", frozen=(), mean=0.0, scale=2.0):
    rows = Input(shape, mean=mean, scale=scale)
    described = {"a": rows, "b": rows, "a_log": Input(shape[1:]), "dt_bias": Input(shape[1:])}
    inputs, loaded = prepared(described, backend, dtype, layout, frozen), backends.load(backend.name)
    a, b, *parameters = inputs.values()

    def run(grads, needs):
        return loaded.decay_gates_fwd(a, b, *parameters), loaded.decay_gates_bwd(a, b, *grads, *parameters, needs)

    assert_within_tolerance(decay_gates, inputs, {"a_log", "dt_bias"}, layout, run)
    assert_ran(backend, "decay_gates", folds=not {"a_log", "dt_bias"} <= set(frozen))


def check_gated_norm(backend, shape, dtype=torch.float32, layout="contiguous", frozen=(), activation="silu", scale=2.0):
    described = {"x": Input(shape), "gate": Input(shape, scale=scale), "weight": Input(shape[2:], mean=1.0, scale=0.3)}
    inputs, loaded = prepared(described, backend, dtype, layout, frozen), backends.load(backend.name)
    x, gate, weight = inputs.values()

    def run(grads, needs):
        y = loaded.gated_norm_fwd(x, gate, weight, EPS, activation, dtype)
        return y, loaded.gated_norm_bwd(x, *grads, gate, weight, EPS, activation, needs)

    assert_within_tolerance(gated_norm(activation), inputs, {"weight"}, layout, run)
    assert_ran(backend, "gated_norm", folds="weight" not in frozen)


@every_dtype
def test_ordinary_shapes(dtype, backend):
    check_decay_gates(backend, (150, 32), dtype)
    backend.launches.clear()
    check_gated_norm(backend, (5, 4, 128), dtype)


@pytest.mark.parametrize("heads", [1, 3, 48, 769])
def test_decay_gates_of_any_width(heads, backend):
    check_decay_gates(backend, (9, heads))


@pytest.mark.parametrize("shape", [(50, 3, 1), (9, 3, 7), (3, 1, 769), (2, 1, 5000)], ids=str)
def test_a_gated_norm_of_any_width(shape, backend):
    check_gated_norm(backend, shape, activation="sigmoid")


@pytest.mark.parametrize("layout", ["transposed", "padded", "offset", "expanded"])
def test_any_strides(layout, backend):
    check_decay_gates(backend, (9, 8), torch.float16, layout)
    backend.launches.clear()
    check_gated_norm(backend, (3, 2, 16), torch.float16, layout)


@pytest.mark.parametrize("frozen", [("a_log", "dt_bias", "weight"), ("a", "a_log", "x"), ("b", "dt_bias", "gate")])
def test_only_the_gradients_that_are_needed(frozen, backend):
    check_decay_gates(backend, (20, 32), frozen=frozen)
    backend.launches.clear()
    check_gated_norm(backend, (5, 4, 128), frozen=frozen)


@pytest.mark.parametrize(("mean", "scale"), [(0.0, 1e4), (-15.0, 1.0)])
def test_decay_gates_far_from_zero(mean, scale, backend):
    check_decay_gates(backend, (9, 32), mean=mean, scale=scale)


def test_a_norm_with_gates_far_from_zero(backend):
    check_gated_norm(backend, (3, 2, 64), scale=1e4)


def test_no_tokens(backend):
    loaded, empty = backends.load(backend.name), torch.zeros(0, 4, 4, device=backend.device)
    rows, weight = empty[:, 0], empty.new_ones(4)
    assert [gate.shape for gate in loaded.decay_gates_fwd(rows, rows, weight, weight)] == [rows.shape] * 2
    assert loaded.gated_norm_fwd(empty, empty, weight, EPS, "silu", empty.dtype).shape == empty.shape
    gates = loaded.decay_gates_bwd(rows, rows, rows, rows, weight, weight, [True] * 4)
    norm = loaded.gated_norm_bwd(empty, empty, empty, weight, EPS, "silu", [True] * 3)
    assert [gradient.tolist() for gradient in (gates.a_log, gates.dt_bias, norm.weight)] == [[0.0] * 4] * 3
