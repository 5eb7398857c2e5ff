"""A policy of torch's selective checkpointing sees a patched model's products, and what it keeps is not run again."""

import collections
import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusewire as fw
from fusewire.patching import rewrite
from fusewire.patching.match import norms, rotations
from tests.support import models

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class CountingProducts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.count += operation in PRODUCTS
        return operation(*arguments, **options or {})


def step(model, batch, keeps):
    """The results, the operations that the policy was asked about, and how many products ran."""
    seen = collections.Counter()

    def policy(context, operation, *arguments, **options):
        seen[operation] += not context.is_recompute
        return CheckpointPolicy.MUST_SAVE if keeps(operation) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    with CountingProducts() as counter:
        results = models.loss_and_gradients(model, batch)
    return results, seen, counter.count


@pytest.mark.parametrize(("family", "products"), [("llama", 14), ("gpt2", 8)])
def test_the_policy_sees_every_product(family, products, fastest):
    plain, batch = models.language_model(family).to(fastest.device), models.tokens(fastest.device)
    patched = fw.patch(copy.deepcopy(plain), fuse_loss=False)
    (found, seen, work), (expected, _, plain_work) = (step(m, batch, PRODUCTS.__contains__) for m in (patched, plain))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
    assert sum(seen[product] for product in PRODUCTS) == products
    assert work == plain_work < step(patched, batch, lambda operation: False)[2]
    ours = {operation.name() for operation in seen if operation.namespace == "fusewire"}
    assert ours == {"fusewire::norm", *["fusewire::rope", "fusewire::swiglu"] * (family == "llama")}


def test_in_8_bits_a_policy_names_our_operators(fastest):
    model, batch = models.language_model("llama").to(fastest.device), models.tokens(fastest.device)
    fw.patch(model, precision="int8", quantize_small=True)
    ours = (torch.ops.fusewire.mlp.default, torch.ops.fusewire.projections.default)
    expected = step(model, batch, lambda operation: False)[0]
    found, seen, _ = step(model, batch, ours.__contains__)
    assert [seen[operation] for operation in ours] == [2, 4]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_planning_inside_a_checkpoint_does_not_shift_what_the_policy_kept():
    plain, batch = models.language_model("llama"), models.tokens()
    patched = fw.patch(copy.deepcopy(plain))
    for model in (plain, patched):
        model.model.layers[0].input_layernorm.variance_epsilon = 0.125
    for cache in (rewrite._plans, norms._findings, rotations._rotations):
        cache.cache_clear()
    keeps = {torch.ops.aten.mm.default, torch.ops.aten.mul.Tensor}.__contains__
    torch.testing.assert_close(step(patched, batch, keeps)[0], step(plain, batch, keeps)[0], rtol=1e-4, atol=2e-5)


def test_finding_a_norms_dtype_does_not_shift_what_the_policy_kept():
    model, batch = fw.patch(models.language_model("qwen3", rms_norm_eps=0.015625)), models.tokens()
    keeps = {torch.ops.aten._to_copy.default}.__contains__
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        first, second = (step(model, batch, keeps)[0] for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_policy_sees_the_product_of_linear_gelu():
    x, weight, seen = torch.randn(4, 8, requires_grad=True), torch.randn(5, 8), []
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda _, op, *a, **k: seen.append(op) or False)
    y = checkpoint(fw.linear_gelu, x, weight, use_reentrant=False, context_fn=contexts)
    assert torch.ops.aten.mm.default in seen
    torch.testing.assert_close(y, torch.nn.functional.gelu(x @ weight.T))
