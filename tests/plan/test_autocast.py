"""Under autocast, Triton's kernels cast on their way, and give what torch's own casts would."""

from collections import Counter

import pytest
import torch

import fusewire as fw
from fusewire import kernels
from tests.support import models


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize(("family", "spared"), [("bert", "norm"), ("gpt2", "gradient")])
@pytest.mark.slow(when=lambda family, precision: (family, precision) in (("bert", "int8"), ("gpt2", None)))
def test_weights_norms_and_gradients(family, spared, precision, triton_backend, monkeypatch):
    """BERT's norms have float32 results that products read, and GPT-2's products have float32 gradients."""
    device, backend, calls = triton_backend.device, kernels.load("triton"), Counter()
    model, batch = models.language_model(family).to(device), models.tokens(device)
    fw.patch(model, precision=precision, quantize_small=True, graphs=False)

    def gradients():
        with torch.autocast(device, torch.float16):
            return models.loss_and_gradients(model, batch)

    def cast_all(tensors, dtype):
        calls["weights"] += 1
        return [tensor if tensor is None else tensor.to(dtype) for tensor in tensors]

    def cast_gradient(grad, dtype, format, bias):
        calls["gradient"] += 1
        found = backend.activate_backward("identity", grad.to(dtype), None, None, format, wide=True, bias=bias)
        return found.first, found.dbias

    def add(a, b):
        calls["sum"] += a.dtype is not b.dtype
        return a + b

    def norm(*arguments, norm_fwd=backend.norm_fwd, **options):
        outputs, (narrow, quantized) = norm_fwd(*arguments, **options), options.get("copies", (None, None))
        if narrow is not None:
            calls["norm"] += 1
            rows = narrow.copy_(outputs[0]).flatten(0, -2)
            if quantized is not None:
                torch._foreach_copy_(quantized, backend.activate("identity", rows, None, torch.int8).quantized)
        return outputs

    found = gradients()
    for name, function in {"cast_all": cast_all, "cast_gradient": cast_gradient, "norm_fwd": norm, "add": add}.items():
        monkeypatch.setattr(backend, name, function)
    torch.testing.assert_close(found, gradients(), rtol=1e-5, atol=1e-7)
    assert calls[spared] == 2
    assert calls["sum"] == 2 * (family == "gpt2")
    assert bool(calls["weights"]) == (precision is None)


@pytest.mark.parametrize("count", [0, 1, 4097])
def test_weights_keep_their_layout(count, triton_backend):
    matrix = torch.randn(count, 3, device=triton_backend.device)
    for tensors in ([torch.randn_like(matrix).T, None, matrix, matrix.flatten()[1:]], [matrix, matrix[:, :2]]):
        expected = [tensor if tensor is None else tensor.half() for tensor in tensors]
        found = kernels.load("triton").cast_all(tensors, torch.float16)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=count > 1)
    assert triton_backend.launches
