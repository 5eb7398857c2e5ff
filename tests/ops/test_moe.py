"""What is particular to a mixture of experts: its index, its gates and its 8 bits."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import fusewire as fw
from fusewire import kernels as all_kernels
from fusewire.bench import accuracy
from fusewire.bench.specs.linear import ERROR_BOUNDS
from fusewire.bench.specs.moe import eager_moe_mlp, emulated_moe_mlp
from fusewire.kernels.experts import Gate
from fusewire.ops.moe import mixture
from tests.support.contract import SPECS

TOKENS, WIDTH, EXPERTS = 10, 24, 6
ROUTINGS = {
    "an expert without a token": lambda index: index.masked_fill(index == 2, 5),
    "every token to one expert": lambda index: torch.full_like(index, 3),
    "another rank's experts": lambda index: index * 3 - 4,
    "only another rank's experts": lambda index: index + EXPERTS,
    "an index that int32 would wrap into range": lambda index: index + 2**32 * (index % 2),
    "int32": torch.Tensor.int,
    "uint8": torch.Tensor.byte,
}


def inputs_for(device, features=16, tokens=TOKENS):
    return SPECS["moe_mlp"].build((tokens, WIDTH), torch.float32, device, features), torch.randn(tokens, WIDTH).to(
        device
    )


def index_for(device, tokens=TOKENS):
    return torch.randint(EXPERTS, (tokens, 2), device=device)


def results(function, inputs, grad, **more):
    return accuracy.evaluate(functools.partial(function, **more), inputs, [grad])


@pytest.fixture
def poisoned_memory():
    """Whatever is allocated without being written then holds NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_any_routing(routing, backend, poisoned_memory):
    (inputs, grad), index = inputs_for(backend.device), ROUTINGS[routing](index_for(backend.device))
    with backend.proves_kernels_ran(4):
        found = results(fw.moe_mlp, inputs, grad, index=index)
    torch.testing.assert_close(found, results(eager_moe_mlp, inputs, grad, index=index))
    unused = [expert for expert in range(EXPERTS) if not (index == expert).any()]
    assert not found["d w_gate_up"][unused].any()
    assert not found["d w_down"][unused].any()


def test_a_weight_beside_another_ranks_expert_is_not_read(backend):
    (inputs, grad), index = inputs_for(backend.device), index_for(backend.device)
    index[:, 1] = -1
    expected = results(fw.moe_mlp, inputs, grad, index=index)
    inputs["weight"].data[:, 1] = torch.nan
    torch.testing.assert_close(results(fw.moe_mlp, inputs, grad, index=index), expected, rtol=0, atol=0)


@pytest.mark.parametrize("features", [7, 1030])
@pytest.mark.parametrize(
    "gate", [Gate("quick_gelu", True, 0.7, 1.0), Gate("gelu_tanh"), Gate("silu", False, 0.5)], ids=str
)
@pytest.mark.slow(when=lambda gate, features, interpreted: interpreted and features > 7 and gate.kind != "quick_gelu")
def test_other_gates_with_biases_and_transposed_weights(gate, features, backend, poisoned_memory):
    (inputs, grad), index = inputs_for(backend.device, features), index_for(backend.device) - 1
    for name in ("w_gate_up", "w_down"):
        inputs[name] = inputs[name].detach().mT.contiguous().mT.requires_grad_()
        inputs[name.replace("w_", "b_")] = torch.randn_like(inputs[name][..., 0]).requires_grad_()

    def by_token(input, weight, w_gate_up, w_down, b_gate_up, b_down):
        packed = torch.einsum("td,tkfd->tkf", input, w_gate_up[index]) + b_gate_up[index]
        a, b = (packed[..., ::2], packed[..., 1::2]) if gate.interleaved else packed.chunk(2, -1)
        a, b = a.clamp(max=gate.limit), b.clamp(-gate.limit, gate.limit) + gate.offset
        slope = {"quick_gelu": 1.702, "silu": 1.0}.get(gate.kind)
        hidden = b * (a * torch.sigmoid(slope * a) if slope else F.gelu(a, approximate="tanh"))
        each = torch.einsum("tkf,tkdf->tkd", hidden, w_down[index]) + b_down[index]
        return (each * (weight * (index >= 0))[..., None]).sum(1)

    with backend.proves_kernels_ran(4):
        found = results(mixture, inputs, grad, index=index, gate=gate)
    torch.testing.assert_close(found, results(by_token, inputs, grad), rtol=1e-4, atol=1e-5)
    assert backend.name == "reference" or found["d w_down"].mT.is_contiguous()


def test_the_input_is_not_kept_once_for_each_choice(kernels):
    (inputs, _), saved = inputs_for(kernels.device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        fw.moe_mlp(**inputs, index=index_for(kernels.device))
    others = [t.shape for t in saved if t.is_floating_point() and not any(t is given for given in inputs.values())]
    assert others == [(2 * TOKENS, 2 * 16), (2 * TOKENS,)]


@pytest.mark.parametrize("precision", ERROR_BOUNDS)
def test_in_8_bits_each_expert_is_a_layer(precision, backend):
    (inputs, grad), index = inputs_for(backend.device, 48, 200), index_for(backend.device, 200) - 1
    with backend.proves_kernels_ran(12):
        found = results(fw.moe_mlp, inputs, grad, index=index, precision=precision)
    exact = results(eager_moe_mlp, inputs, grad, index=index)
    emulation = results(emulated_moe_mlp, inputs, grad, index=index, precision=precision)
    bound = ERROR_BOUNDS[precision] * math.sqrt(3)
    for name, value in found.items():
        assert 1e-4 < accuracy.relative_error(value, exact[name]) < bound, name
        assert accuracy.relative_error(value, emulation[name]) < bound / 10, name


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (torch.Tensor.float, TypeError, "index must be a dense tensor of integers, got torch.float32"),
        (torch.Tensor.bool, TypeError, "index must be a dense tensor of integers, got torch.bool"),
        (torch.Tensor.tolist, TypeError, "index must be a dense tensor of integers, got list"),
        (lambda index: index[1:], ValueError, r"index must have shape \(10, choices\), got \(9, 2\)"),
        (lambda index: index[:, 0], ValueError, r"index must have shape \(10, choices\), got \(10,\)"),
        (lambda index: index[:, :1], ValueError, r"weight must have shape \(10, 1\), got \(10, 2\)"),
        (lambda index: index.to("meta"), ValueError, "index must be on .* like input, got meta"),
    ],
)
def test_a_bad_index_is_named_before_any_launch(change, error, message, fastest):
    with pytest.raises(error, match=message):
        fw.moe_mlp(**inputs_for(fastest.device)[0], index=change(index_for(fastest.device)))
    assert not fastest.launches


def test_torchs_grouped_kernel_gets_layouts_that_it_takes(triton_backend, monkeypatch):
    """Without a GPU, torch's own rules for the GPU's kernel are applied to meta tensors."""
    grouped, calls = all_kernels.load("triton").grouped_product.__globals__, []
    product = torch._grouped_mm

    def checked(a, b, ends):
        like = [torch.empty_strided(t.shape, t.stride(), dtype=torch.bfloat16, device="meta") for t in (a, b)]
        calls.append(product(*like, ends.to("meta")).shape)
        out = product(a, b, ends)
        if out.ndim == 3:
            out[ends.diff(prepend=ends.new_zeros(1)) == 0] = torch.nan
        return out

    (inputs, grad), index = inputs_for(triton_backend.device), index_for(triton_backend.device) // 2 * 2
    expected = results(eager_moe_mlp, inputs, grad, index=index)
    monkeypatch.setitem(grouped, "has_grouped_kernel", lambda *arguments: True)
    monkeypatch.setattr(torch, "_grouped_mm", checked)
    torch.testing.assert_close(results(fw.moe_mlp, inputs, grad, index=index), expected)
    assert len(calls) == 6
