"""The gated delta rule against the plain recurrence in float64: packed sequences, states and hard inputs."""

import functools
import itertools

import pytest
import torch

import fusewire as fw
from fusewire import kernels as back_ends
from fusewire.bench import accuracy
from fusewire.bench.specs.delta_rule import recurrence
from fusewire.runtime import devices
from tests.support import backends
from tests.support.contract import assert_same_bits

# Sequences of 1, 64 and 65 tokens, with empty ones first, between and last.
RAGGED = (0, 0, 1, 65, 65, 130, 130)
KERNELS = {
    "solve_chunks",
    "carry_state",
    "carry_gradient",
    "pair_gradients",
    "chunk_query_gradient",
    "key_and_gate_gradients",
}

# The cpu back end runs the reference's two passes.
pytestmark = pytest.mark.parametrize(
    "backend", [name for name in backends.AVAILABLE if name not in backends.NATIVE], indirect=True
)
slow_if_interpreted = pytest.mark.slow(when=lambda interpreted: interpreted)


def random_inputs(bounds, dtype, device, heads=(1, 2), widths=(24, 20), decay=0.1, state=False):
    (key_heads, value_heads), (key_width, width), length = heads, widths, bounds[-1]
    inputs = {
        "q": torch.randn(1, length, key_heads, key_width),
        "k": torch.randn(1, length, key_heads, key_width) + 0.5,
        "v": torch.randn(1, length, value_heads, width),
        "g": -decay * torch.rand(1, length, value_heads),
        "beta": torch.rand(1, length, value_heads),
    }
    if state:
        inputs["initial_state"] = torch.randn(len(bounds) - 1, value_heads, key_width, width)
    return {name: tensor.to(device, dtype).requires_grad_() for name, tensor in inputs.items()}


def as_tensor(bounds, device):
    return torch.tensor(bounds, dtype=torch.int32, device=device)


def fused(bounds, normalize_qk=True, **inputs):
    """`g` is passed in float32, as models do. The state is rounded, since the tolerance goes by a result's dtype."""
    inputs["g"] = inputs["g"].float()
    cu_seqlens, has_state = (
        torch.as_tensor(bounds, dtype=torch.int32, device=inputs["v"].device),
        "initial_state" in inputs,
    )
    results = fw.gated_delta_rule(**inputs, cu_seqlens=cu_seqlens, normalize_qk=normalize_qk, return_state=has_state)
    return (results[0], results[1].to(results[0].dtype)) if has_state else results


def plain(bounds, normalize_qk=True, initial_state=None, **inputs):
    outputs, states = [], []
    for index, (start, end) in enumerate(itertools.pairwise(bounds)):
        state = None if initial_state is None else initial_state[index : index + 1]
        output, state = recurrence(*[x[:, start:end] for x in inputs.values()], state, normalize_qk)
        outputs.append(output)
        states.append(state.to(output.dtype))
    return torch.cat(outputs, 1) if initial_state is None else (torch.cat(outputs, 1), torch.cat(states))


def grads_like(inputs):
    return [torch.randn_like(inputs[name]) for name in ("v", "initial_state") if name in inputs]


def assert_kernels_ran(backend, expected=KERNELS):
    is_served = backend.name == "triton" and devices.gpu(0).has_fast_dot
    assert set(backend.triton_kernels) == (expected if is_served else set())


def assert_is_the_recurrence(bounds, inputs, backend, normalize_qk=True, kernels=KERNELS, least=None):
    grads = grads_like(inputs)
    found = accuracy.evaluate(functools.partial(fused, bounds, normalize_qk), inputs, grads)
    assert_kernels_ran(backend, kernels)
    # The recurrence's thousands of small steps are quicker on the CPU.
    found, grads = {name: result.cpu() for name, result in found.items()}, [grad.cpu() for grad in grads]
    expected = [
        accuracy.evaluate(
            functools.partial(plain, bounds, normalize_qk),
            {name: tensor.detach().to("cpu", dtype).requires_grad_() for name, tensor in inputs.items()},
            grads,
        )
        for dtype in (torch.float64, inputs["v"].dtype)
    ]
    assert accuracy.Judge(*expected, least).assess(found)[1] == []


def narrow_dtype(backend):
    return torch.float16 if backend.interpreted else torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("decay", [0.0, 0.1, 30.0])
@pytest.mark.slow(when=lambda dtype, decay: (dtype, decay) != (torch.float32, 0.1))
def test_ragged_sequences_with_states(dtype, decay, backend):
    backend.require(dtype)
    inputs = random_inputs(RAGGED, dtype, backend.device, decay=decay, state=True)
    # Under a strong decay nearly all of g's gradient may be a lone token's sum over a state, which cancels.
    usual_sum = inputs["g"][0, [0, 129]].exp().max().item() * (24 * 20) ** 0.5
    assert_is_the_recurrence(RAGGED, inputs, backend, least={"d g": usual_sum} if decay > 1 else None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.slow(when=lambda dtype: dtype is not torch.float16)
def test_a_strong_decay_throughout_keeps_its_small_gradient(dtype, backend):
    backend.require(dtype)
    inputs = random_inputs(RAGGED, dtype, backend.device, decay=1.0)
    inputs["g"].data.sub_(5.0 if dtype is torch.float16 else 20.0)
    assert_is_the_recurrence(RAGGED, inputs, backend)


@pytest.mark.slow
@pytest.mark.parametrize("decay", [0.02, 30.0])
def test_the_heads_of_qwen(decay, backend):
    bounds, heads = (*RAGGED, 330), (16, 32) if backend.device == "cuda" else (1, 2)
    inputs = random_inputs(bounds, narrow_dtype(backend), backend.device, heads, (128, 128), decay)
    assert_is_the_recurrence(bounds, inputs, backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "widths"), [((2, 2), (64, 64)), ((1, 3), (96, 192)), ((2, 4), (128, 128)), ((1, 1), (7, 33))], ids=str
)
def test_other_heads(heads, widths, backend):
    inputs = random_inputs(RAGGED, narrow_dtype(backend), backend.device, heads, widths, state=True)
    assert_is_the_recurrence(RAGGED, inputs, backend)


@pytest.mark.parametrize("seed", range(12))
def test_very_narrow_keys_do_not_cancel(seed, backend):
    torch.manual_seed(seed)
    inputs = random_inputs((0, 200), torch.float32, backend.device, widths=(2, 1))
    assert_is_the_recurrence((0, 200), inputs, backend, kernels=set())


@pytest.mark.parametrize("reason", ["wide keys", "mixed dtypes"])
def test_the_reference_serves_where_the_kernels_cannot(reason, backend):
    inputs = random_inputs((0, 3, 9), torch.float16, backend.device, widths=(130 if reason == "wide keys" else 8, 8))
    if reason == "mixed dtypes":
        inputs["q"] = inputs["q"].detach().float().requires_grad_()
    assert_is_the_recurrence((0, 3, 9), inputs, backend, kernels=set())


@slow_if_interpreted
def test_without_normalising(backend):
    inputs = random_inputs((0, 70), torch.float16, backend.device)
    inputs["k"].data.mul_(0.15)
    assert_is_the_recurrence((0, 70), inputs, backend, normalize_qk=False)


@slow_if_interpreted
@pytest.mark.parametrize("case", ["alike keys", "zero rows", "resets", "beta up to 2", "no writes"])
def test_hard_inputs(case, backend):
    inputs = random_inputs((0, 100), torch.float16, backend.device, state=True)
    q, k, _, g, beta, _ = (tensor.data for tensor in inputs.values())
    if case == "alike keys":
        k.add_(2.0)
        g.zero_()
    elif case == "zero rows":
        q[:, 10:30] = k[:, 20:40] = 0.0
    elif case == "resets":
        g[:, 5::17], g[:, 70] = -1e4, -torch.inf
    elif case == "beta up to 2":
        beta.mul_(2)
    else:
        beta[:, 1::2] = 0.0
    assert_is_the_recurrence((0, 100), inputs, backend)


@pytest.mark.parametrize("name", ["q", "k", "v", "g", "beta", "initial_state", "the gradient"])
@pytest.mark.slow(when=lambda name, interpreted: interpreted and name != "k")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_stays_in_its_sequence(name, backend):
    bounds = (0, 5, 9, 12)
    inputs = random_inputs(bounds, torch.float16, backend.device, state=True)
    grads = grads_like(inputs)
    clean = accuracy.evaluate(functools.partial(fused, bounds), inputs, grads)
    inputs.get(name, grads[0]).data[1 if name == "initial_state" else (0, slice(5, 9))] = torch.nan
    spoilt = accuracy.evaluate(functools.partial(fused, bounds), inputs, grads)
    assert_kernels_ran(backend)
    assert spoilt["d k"][0, 5:9].isnan().any()
    for key in clean:
        others = [0, 2] if key in ("output 1", "d initial_state") else (0, [*range(5), *range(9, 12)])
        assert torch.equal(spoilt[key][others], clean[key][others]), key


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.slow(when=lambda keep, interpreted: interpreted and not keep)
def test_views_of_one_buffer_are_read_and_written_in_place(keep, backend):
    bounds, passes = (0, 3, 70), back_ends.load(backend.name)
    inputs = random_inputs(bounds, torch.float16, backend.device)
    (dy,) = grads_like(inputs)
    expected = accuracy.evaluate(functools.partial(fused, bounds), inputs, [dy])
    q, k, v, g, beta = (tensor.detach()[0] for tensor in inputs.values())

    def views(buffer):
        *parts, _ = buffer.split([24, 24, 40, 8], 1)
        return tuple(part.unflatten(1, x.shape[1:]) for part, x in zip(parts, (q, k, v), strict=True))

    mixed, dmixed = (q.new_full((70, 96), torch.nan) for _ in range(2))
    tensors = *map(torch.Tensor.copy_, views(mixed), (q, k, v)), g, beta, as_tensor(bounds, backend.device), None
    backend.launches.clear()
    output, _, kept = passes.delta_rule_fwd(*tensors, 24**-0.5, True, keep=keep)
    grads = passes.delta_rule_bwd(*tensors, dy[0], None, kept, 24**-0.5, True, into=views(dmixed))
    assert_kernels_ran(backend)
    found = output, *views(dmixed), grads.g, grads.beta
    torch.testing.assert_close(dict(zip(expected, (x[None] for x in found), strict=True)), expected)
    assert dmixed[:, -8:].isnan().all()
    assert all(96 in launch.constants for launch in backend.launches)


@slow_if_interpreted
def test_a_state_carries_a_sequence_on_and_may_be_all_that_is_used(backend):
    inputs = random_inputs((0, 20), torch.float32, backend.device)
    rule = functools.partial(fw.gated_delta_rule, normalize_qk=True, return_state=True, scale=0.5)
    whole, final = rule(**inputs)
    first, state = rule(**{name: x[:, :19] for name, x in inputs.items()})
    last, state = rule(**{name: x[:, 19:] for name, x in inputs.items()}, initial_state=state)
    torch.testing.assert_close((torch.cat([first, last], 1), state), (whole, final))
    torch.testing.assert_close(whole, plain((0, 20), **inputs) * 0.5 * 24**0.5)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), list(inputs.values())) for x in (state, final)))
    assert_kernels_ran(backend)


@pytest.mark.slow
def test_compiles_with_bounds_and_states(backend):
    torch.compiler.reset()
    inputs = random_inputs((0, 3, 9), torch.float16, backend.device, state=True)
    rule, grads = functools.partial(fused, as_tensor((0, 3, 9), backend.device)), grads_like(inputs)
    found = accuracy.evaluate(torch.compile(rule, fullgraph=True, backend="aot_eager"), inputs, grads)
    assert_kernels_ran(backend)
    torch.testing.assert_close(found, accuracy.evaluate(rule, inputs, grads))


@pytest.mark.gpu
@pytest.mark.needs("graphs")
def test_a_graph_is_replayed_with_other_bounds(backend):
    if backend.device != "cuda":
        pytest.skip("only the kernels run on the GPU")
    inputs = random_inputs(RAGGED, torch.bfloat16, "cuda", state=True)
    cu_seqlens, grads = as_tensor(RAGGED, "cuda"), grads_like(inputs)
    run = functools.partial(accuracy.evaluate, functools.partial(fused, cu_seqlens), inputs, grads)
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run()
    for bounds in ((0, 130, 130, 130, 130, 130, 130), (0, 1, 2, 3, 67, 129, 130), RAGGED):
        cu_seqlens.copy_(as_tensor(bounds, "cuda"))
        graph.replay()
        assert_same_bits(replayed, run())
    assert_kernels_ran(backend)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("q", torch.zeros(9, 2, 8), ValueError),
        ("v", torch.zeros(1, 9, 3, 8), ValueError),
        ("cu_seqlens", [0, 9], TypeError),
        ("cu_seqlens", torch.tensor([0, 9]), TypeError),
        ("cu_seqlens", torch.tensor([9], dtype=torch.int32), ValueError),
        ("cu_seqlens", torch.tensor([0, 9], dtype=torch.int32, device="meta"), ValueError),
        ("initial_state", torch.zeros(2, 4, 8, 8), ValueError),
        ("scale", torch.nan, ValueError),
    ],
)
def test_a_bad_argument_is_named(name, value, error, backend):
    inputs = random_inputs((0, 9), torch.float32, "cpu", (2, 4), (8, 8))
    with pytest.raises(error, match=rf"^{name} must .*, got "):
        fw.gated_delta_rule(**inputs | {name: value})


def test_bounds_go_with_one_row(backend):
    inputs = {name: torch.cat([x, x]) for name, x in random_inputs((0, 9), torch.float32, "cpu").items()}
    with pytest.raises(ValueError, match=r"^cu_seqlens must go with a batch of one row"):
        fused((0, 9, 18), **inputs)
