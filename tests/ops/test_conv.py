"""What the contract leaves out of `fw.causal_conv1d`: any packing, the states, and other widths."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

import fusewire as fw
from fusewire.bench import accuracy
from fusewire.bench.spec import Input, build
from tests.support.contract import assert_same_bits, laid_out

# Empty sequences at both ends and in the middle, and some that are shorter than the state.
LENGTHS = (0, 1, 2, 0, 0, 19, 3, 0)


def bounds_of(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def inputs_for(lengths, width, device, dtype=torch.float32, channels=24):
    shapes = {
        "input": (1, sum(lengths), channels),
        "weight": (channels, width),
        "bias": (channels,),
        "initial_state": (len(lengths), width - 1, channels),
    }
    return build({name: Input(shape) for name, shape in shapes.items()}, dtype, device)


def formula(lengths, activation, input, weight, bias=None, initial_state=None):
    """Each sequence alone, after its state."""
    outputs, states = [], []
    for index, x in enumerate(input.flatten(0, 1).split(lengths)):
        before = x.new_zeros(weight.shape[1] - 1, x.shape[1]) if initial_state is None else initial_state[index]
        extended = torch.cat([before, x])
        outputs.append(sum(extended[tap : tap + len(x)] * column for tap, column in enumerate(weight.T)))
        states.append(extended[len(x) :])
    y = torch.cat(outputs).view(input.shape) + (0 if bias is None else bias)
    return F.silu(y) if activation else y, torch.stack(states)


def fused(cu_seqlens, activation="silu"):
    return functools.partial(fw.causal_conv1d, activation=activation, cu_seqlens=cu_seqlens, return_state=True)


def grads_like(function, inputs):
    with torch.no_grad():
        return [torch.randn_like(output) for output in function(**inputs)]


def assert_matches_the_formula(function, lengths, activation, inputs):
    plain = functools.partial(formula, lengths, activation)
    grads = grads_like(plain, inputs)
    wide = {name: tensor.detach().double().requires_grad_(tensor.requires_grad) for name, tensor in inputs.items()}
    exact, least = accuracy.evaluate(plain, wide, grads), accuracy.cancelling(inputs, grads, {"weight", "bias"})
    judge = accuracy.Judge(exact, accuracy.evaluate(plain, inputs, grads), least)
    assert judge.assess(accuracy.evaluate(function, inputs, grads))[1] == []


def assert_ran(backend, *names):
    assert backend.name != "triton" or set(names) <= set(backend.triton_kernels)


@pytest.mark.parametrize(("width", "activation"), [(4, "silu"), (1, None), (2, "silu"), (3, None), (9, "silu")])
@pytest.mark.slow(when=lambda width, interpreted: interpreted and width not in (1, 4))
def test_packed_sequences_with_states(width, activation, backend):
    inputs = inputs_for(LENGTHS, width, backend.device)
    assert_matches_the_formula(fused(bounds_of(LENGTHS, backend.device), activation), LENGTHS, activation, inputs)
    assert_ran(backend, "conv_forward", "conv_final_state", "conv_backward")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lengths", [(1, 64, 65), (0, 1, 2) * 50 + (40,)], ids=["long", "many"])
@pytest.mark.slow(when=lambda interpreted, dtype: interpreted or dtype is not torch.float32)
def test_sequences_across_spans(lengths, dtype, backend):
    backend.require(dtype)
    inputs = inputs_for(lengths, 4, backend.device, dtype, channels=1100)
    assert_matches_the_formula(fused(bounds_of(lengths, backend.device)), lengths, "silu", inputs)
    assert_ran(backend, "conv_forward", "conv_backward", "_fold")


@pytest.mark.parametrize("length", [0, 2, 9])
@pytest.mark.slow(when=lambda interpreted, length: interpreted and length == 9)
def test_a_batch_with_states(length, backend):
    inputs = inputs_for((length,) * 3, 4, backend.device)
    inputs["input"] = inputs["input"].detach().view(3, length, 24).requires_grad_()
    assert_matches_the_formula(fused(None), (length,) * 3, "silu", inputs)
    assert_ran(backend, *["conv_forward", "conv_final_state", "conv_backward"] * (length > 0))


@pytest.mark.parametrize("wanted", ["input", "weight", "bias", "initial_state"])
@pytest.mark.slow(when=lambda interpreted: interpreted)
def test_one_gradient_from_strided_tensors(wanted, backend):
    inputs = inputs_for(LENGTHS, 4, backend.device)
    inputs = {name: laid_out(tensor, "padded").requires_grad_(name == wanted) for name, tensor in inputs.items()}
    cu_seqlens = bounds_of(LENGTHS, backend.device).repeat_interleave(2)[::2]
    assert_matches_the_formula(fused(cu_seqlens), LENGTHS, "silu", inputs)
    assert_ran(backend, "conv_backward")
    assert backend.name != "triton" or ("_fold" in backend.triton_kernels) == (wanted in ("weight", "bias"))


def test_a_window_too_wide_for_the_registers(backend):
    inputs = inputs_for(LENGTHS, 17, backend.device)
    assert_matches_the_formula(fused(bounds_of(LENGTHS, backend.device)), LENGTHS, "silu", inputs)


@pytest.mark.slow(when=lambda interpreted: interpreted)
def test_a_sequence_may_come_in_parts(backend):
    x, weight, bias, _ = inputs_for((12,), 4, backend.device).values()
    outputs, state = [], None
    for part in x.split([5, 1, 1, 5], 1):
        y, state = fused(None)(part, weight, bias, initial_state=state)
        outputs.append(y)
    torch.testing.assert_close((torch.cat(outputs, 1), state), fused(None)(x, weight, bias))
    assert_ran(backend, "conv_forward", "conv_final_state")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.slow(when=lambda interpreted, value: interpreted and value == torch.inf)
def test_a_non_finite_value_stays_in_its_sequence(value, backend):
    lengths = (4, 2, 4)
    inputs, function = inputs_for(lengths, 4, backend.device), fused(bounds_of(lengths, backend.device))
    grads = grads_like(functools.partial(formula, lengths, "silu"), inputs)
    for tensor in (inputs["input"].data[0, 4:6], inputs["initial_state"].data[1], grads[0][0, 4:6], grads[1][1]):
        tensor.fill_(value)
    found = accuracy.evaluate(function, inputs, grads)
    for key in ("output 0", "d input"):
        assert found[key][0].isfinite().all(1).tolist() == [True] * 4 + [False] * 2 + [True] * 4
    for key in ("output 1", "d initial_state"):
        assert found[key].isfinite().flatten(1).all(1).tolist() == [True, False, True]
    assert_ran(backend, "conv_forward", "conv_backward")


@pytest.mark.slow(when=lambda interpreted: interpreted)
def test_silu_far_from_zero(backend):
    x = torch.tensor([[[-1e4, 1e4]]], device=backend.device, requires_grad=True)
    y = fw.causal_conv1d(x, x.new_ones(2, 4), activation="silu")
    assert y.tolist() == [[[0.0, 1e4]]]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[[0.0, 1.0]]]
    assert_ran(backend, "conv_forward", "conv_backward")


@pytest.mark.parametrize("bounds", [[0, 99], [3, 2, -5, 1], [-7, 2**31 - 1, 4]], ids=str)
@pytest.mark.slow(when=lambda interpreted, bounds: interpreted and len(bounds) != 3)
def test_wrong_bounds_read_nothing_outside_the_tensors(bounds, triton_backend):
    inputs = inputs_for((0,) * (len(bounds) - 1), 4, triton_backend.device)
    inputs["input"] = torch.randn(1, 6, 24, device=triton_backend.device, requires_grad=True)
    for name in ("input", "initial_state"):
        fenced = F.pad(inputs[name].detach().flatten(), (4096, 4096), value=torch.nan)
        inputs[name] = fenced[4096:-4096].view(inputs[name].shape).requires_grad_()
    y, state = fused(torch.tensor(bounds, dtype=torch.int32, device=triton_backend.device))(**inputs)
    gradients = torch.autograd.grad(y.sum() + state.sum(), list(inputs.values()))
    assert all(tensor.isfinite().all() for tensor in (y, state, *gradients))
    assert_ran(triton_backend, "conv_forward", "conv_final_state", "conv_backward")


def test_bounds_without_a_sequence_are_refused():
    with pytest.raises(ValueError, match="cu_seqlens must hold at least one start and the end"):
        fw.causal_conv1d(torch.randn(1, 6, 24), torch.randn(24, 4), cu_seqlens=torch.zeros(1, dtype=torch.int32))


@pytest.mark.slow(when=lambda interpreted: interpreted)
def test_states_compile_without_a_graph_break(kernels):
    torch.compiler.reset()
    compiler = "inductor" if kernels.device == "cuda" else "aot_eager"
    compiled = torch.compile(fused(bounds_of(LENGTHS, kernels.device)), fullgraph=True, backend=compiler)
    assert_matches_the_formula(compiled, LENGTHS, "silu", inputs_for(LENGTHS, 4, kernels.device))
    assert_ran(kernels, "conv_forward", "conv_final_state", "conv_backward")


@pytest.mark.gpu
def test_a_graph_is_replayed_with_other_bounds(triton_backend):
    inputs, cu_seqlens = inputs_for((100, 100, 100), 4, "cuda"), bounds_of((100, 100, 100), "cuda")
    function, graph, stream = fused(cu_seqlens), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    grads = grads_like(function, inputs)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        accuracy.evaluate(function, inputs, grads)
    with torch.cuda.graph(graph, stream=stream):
        replayed = accuracy.evaluate(function, inputs, grads)
    for lengths in ((1, 0, 299), (235, 65, 0)):
        cu_seqlens.copy_(bounds_of(lengths, "cuda"))
        graph.replay()
        assert_same_bits(replayed, accuracy.evaluate(function, inputs, grads))
    assert_ran(triton_backend, "conv_forward", "conv_backward")


@pytest.mark.parametrize(
    ("name", "error", "value"),
    [
        ("input", ValueError, torch.zeros(8)),
        ("weight", ValueError, torch.zeros(8, 1, 4)),
        ("weight", ValueError, torch.zeros(8, 0)),
        ("activation", ValueError, "relu"),
        ("cu_seqlens", TypeError, [0, 5]),
        ("cu_seqlens", TypeError, torch.tensor([0, 5])),
        ("cu_seqlens", ValueError, torch.zeros(0, dtype=torch.int32)),
        ("cu_seqlens", ValueError, torch.zeros(1, 2, dtype=torch.int32)),
        ("cu_seqlens", ValueError, torch.zeros(2, dtype=torch.int32, device="meta")),
        ("initial_state", ValueError, torch.zeros(1, 8, 3)),
        ("initial_state", TypeError, torch.zeros(1, 3, 8, dtype=torch.int32)),
    ],
)
def test_a_bad_argument_is_named(name, error, value):
    with pytest.raises(error, match=rf"^{name} must .*, got "):
        fw.causal_conv1d(**{"input": torch.zeros(1, 5, 8), "weight": torch.zeros(8, 4), name: value})


def test_packing_needs_a_batch_of_one_row():
    with pytest.raises(ValueError, match=r"^cu_seqlens must .* one row, got "):
        fw.causal_conv1d(torch.zeros(2, 5, 8), torch.zeros(8, 4), cu_seqlens=bounds_of((5, 5), "cpu"))
