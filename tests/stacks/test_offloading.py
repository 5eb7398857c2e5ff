"""Weights that lie on other devices than the batch, or nowhere between their uses."""

import accelerate
import pytest
import torch

import fusewire as fw
from tests.support import models, padding

ORDERS = {
    "patched first": lambda model, place: place(fw.patch(model)),
    "placed first": lambda model, place: fw.patch(place(model)),
}
either_order = pytest.mark.parametrize("order", ORDERS)


def fresh():
    torch.manual_seed(0)
    return models.language_model("llama", use_cache=False)


@either_order
def test_offloaded_weights_give_the_unpatched_loss_and_input_gradient(order):
    def place(model):
        return accelerate.cpu_offload(model.requires_grad_(False), torch.device("cpu"))

    inputs, embeddings, results = padding.batch(), torch.randn(3, 11, 32, requires_grad=True), []
    del inputs["input_ids"]
    for model in (ORDERS[order](fresh(), place), fresh()):
        loss = model(inputs_embeds=embeddings, **inputs).loss
        results.append((loss, torch.autograd.grad(loss, embeddings)))
    torch.testing.assert_close(*results)


@either_order
@pytest.mark.parametrize(
    ("body", "head"),
    [("cpu", "cpu"), pytest.param(0, "cpu", marks=pytest.mark.gpu), pytest.param("cpu", 0, marks=pytest.mark.gpu)],
)
def test_a_device_map(order, body, head):
    def place(model):
        # With the CPU as the main device, accelerate computes there, and offloads nothing.
        return accelerate.dispatch_model(model, {"model": body, "lm_head": head}, main_device="cpu", force_hooks=True)

    padding.assert_same_step(ORDERS[order](fresh(), place), place(fresh()), padding.batch())


@pytest.mark.gpu
def test_labels_on_the_cpu_and_a_model_on_the_gpu():
    patched, plain = padding.twins(fresh(), "cuda")
    inputs = padding.batch(device="cuda")
    padding.assert_same_step(patched, plain, inputs | {"labels": inputs["labels"].cpu()})
    assert not fw.explain(patched).stepped_aside


@pytest.mark.gpu
@pytest.mark.parametrize(("head", "labels"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_the_loss_fetches_its_labels(head, labels):
    x, weight = (torch.randn(rows, 16, device=head, requires_grad=True) for rows in (6, 40))
    target = torch.tensor([3, -100, 39, 0, 7, 7], device=labels)
    losses = (
        fw.linear_cross_entropy(x, weight, target),
        torch.nn.functional.cross_entropy(x @ weight.T, target.to(head)),
    )
    found, expected = ((loss, torch.autograd.grad(loss, (x, weight))) for loss in losses)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
