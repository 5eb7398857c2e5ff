import pytest
import torch

import fusewire as fw
from fusewire.bench import accuracy
from tests.support.contract import SPECS, assert_same_bits, assert_within_tolerance, grads_for, laid_out

MLPS = {name: spec for name, spec in SPECS.items() if name.startswith(("gelu_mlp", "swiglu_mlp"))}
every_mlp = pytest.mark.parametrize("spec", MLPS.values(), ids=MLPS)


@every_mlp
@pytest.mark.parametrize(("shape", "hidden"), [((70, 37), 301), ((70, 64), 272)], ids=["odd", "aligned"])
def test_several_tiles(spec, shape, hidden, backend):
    assert_within_tolerance(spec, spec.build(shape, torch.float16, backend.device, hidden), backend)


@pytest.mark.gpu
@every_mlp
@pytest.mark.parametrize(("width", "hidden"), [(1408, 5632), (256, 14336), (128, 28672)])
def test_model_sizes(spec, width, hidden, triton_backend):
    assert_within_tolerance(spec, spec.build((3001, width), torch.bfloat16, "cuda", hidden), triton_backend)


@every_mlp
def test_reusing_saved_memory_changes_no_bit(spec, backend):
    inputs = spec.build((40, 64), torch.float16, backend.device, 96)
    grads = grads_for(spec, inputs)
    y = spec.fused(**inputs)
    kept, reused = (torch.autograd.grad(y, list(inputs.values()), grads, retain_graph=keep) for keep in (True, False))
    assert_same_bits(dict(enumerate(reused)), dict(enumerate(kept)))


@every_mlp
def test_transposed_weights_get_gradients_in_their_layout(spec, kernels):
    inputs = spec.build((40, 64), torch.float16, kernels.device, 96)
    weights = [name for name in spec.parameters if inputs[name].ndim == 2]
    inputs |= {name: laid_out(inputs[name], "transposed") for name in weights}
    found = assert_within_tolerance(spec, inputs, kernels)
    assert all(found[f"d {name}"].stride() == inputs[name].stride() for name in weights)


@every_mlp
def test_it_saves_no_more_than_eager(spec, kernels):
    def saved_bytes(function):
        storages = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: storages.update({t.data_ptr(): t}), lambda _: None):
            function(**inputs)
        return sum(tensor.nbytes for tensor in storages.values() if len(tensor) == 48)

    inputs = spec.build((48, 32), torch.float16, kernels.device, 128)
    assert saved_bytes(spec.fused) <= (1 if spec.name == "gelu_mlp" else 0.8) * saved_bytes(spec.eager)


@pytest.mark.parametrize("precision", ["fp8-all"])
@pytest.mark.parametrize("trains_input", [False, True])
@pytest.mark.parametrize(("gate", "up"), [(249.0, 249.0), (64000.0, 2**-10)])
def test_what_is_kept_in_fp8_may_round_past_float16s_range(gate, up, trains_input, precision, backend):
    options = {"dtype": torch.float16, "device": backend.device}
    x = torch.ones(1, 16, **options, requires_grad=trains_input)
    # Each weight is exact in fp8, and only their sum is not.
    w_gate, w_up = torch.zeros(2, 16, 16, **options)
    w_gate[:, :3] = torch.tensor([256.0, -6, -1] if gate == up else [57344.0, 6144, 512])
    w_up[:, :3] = w_gate[:, :3] if gate == up else torch.tensor([up, 0, 0])
    w_down = torch.full((16, 16), 2**-10, **options, requires_grad=True)
    fw.swiglu_mlp(x, w_gate, w_up, w_down, precision=precision).backward(torch.full_like(x, 2**-10))
    torch.testing.assert_close(w_down.grad, torch.full_like(w_down, gate * up * 2**-10), rtol=0.07, atol=0)


@pytest.mark.parametrize("precision", ["fp8-all"])
def test_a_gated_mlp_keeps_its_hidden_tensors_in_8_bits(precision, backend):
    spec, saved = MLPS[f"swiglu_mlp.{precision}"], []
    inputs = spec.build((48, 32), torch.float16, backend.device, 128)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        spec.fused(**inputs)
    assert [tensor.element_size() for tensor in saved if tensor.shape == (48, 128)] == [1, 1]


@pytest.mark.gpu
@every_mlp
def test_peak_memory_is_no_higher_than_eagers(spec, triton_backend):
    inputs = spec.build((16384, 1024), torch.bfloat16, "cuda", 4096)
    grads = grads_for(spec, inputs)
    peaks = []
    for function in (spec.fused, spec.eager, spec.fused, spec.eager):
        torch.cuda.reset_peak_memory_stats()
        accuracy.evaluate(function, inputs, grads)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] <= peaks[3]
