"""Rotary embeddings in the layouts that attention layers have."""

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import fusewire as fw
from fusewire.bench import accuracy


def partial_rotation(q, k, cos, sin):
    width = cos.shape[-1]
    rotated = apply_rotary_pos_emb(q[..., :width], k[..., :width], cos, sin)
    return tuple(torch.cat((part, x[..., width:]), -1) for part, x in zip(rotated, (q, k), strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("dim", "width", "batches"), [(64, 64, 1), (128, 128, 2), (80, 20, 2), (256, 192, 1), (7, 6, 1)]
)
def test_slices_of_one_projection(dim, width, batches, dtype, backend):
    backend.require(dtype)
    joined = torch.randn(2, 19, 13, dim, device=backend.device).to(dtype)
    q, k = (part.transpose(1, 2).requires_grad_() for part in (joined[:, :, :10], joined[:, :, 10:12]))
    cos, sin = torch.randn(2, batches, 19, width, device=backend.device).to(dtype)
    inputs, grads = {"q": q, "k": k, "cos": cos, "sin": sin}, [torch.randn_like(q), torch.randn_like(k).contiguous()]
    wide = {name: tensor.detach().double().requires_grad_(tensor.requires_grad) for name, tensor in inputs.items()}
    judge = accuracy.Judge(*(accuracy.evaluate(partial_rotation, tensors, grads) for tensors in (wide, inputs)))
    with backend.proves_kernels_ran(2):
        found = accuracy.evaluate(fw.rope, inputs, grads)
    assert judge.assess(found)[1] == []
    if backend.name != "reference":
        assert all(result.transpose(1, 2).is_contiguous() for result in found.values())


def test_float32_tables_keep_the_inputs_dtype(backend):
    q, table = torch.randn(1, 2, 3, 8, device=backend.device).half(), torch.randn(3, 8, device=backend.device)
    assert [out.dtype for out in fw.rope(q, q, table, table)] == [torch.float16] * 2


@pytest.mark.parametrize("shape", [(3, 5, 8), (2, 4, 8), (2, 5, 7), (2, 5, 10), (2, 1, 5, 8)])
def test_tables_that_do_not_fit(shape):
    q = torch.randn(2, 4, 5, 8)
    with pytest.raises(ValueError, match=r"^cos must have shape \(2 or 1, 5 or 1, .*got"):
        fw.rope(q, q, torch.ones(shape), torch.ones(shape))
