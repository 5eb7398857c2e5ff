"""Padded batches, and the comparison of a patched model with its unpatched twin."""

import copy

import peft
import torch

import fusewire as fw
from tests.support import models

RIGHT = ("11111111111", "11110000000", "11111110000")


def batch(rows=RIGHT, device="cpu", **more):
    """Each row is its mask. The labels are those that a real token predicts."""
    mask = torch.tensor([[int(bit) for bit in row] for row in rows], device=device)
    ids = torch.randint(2, 99, mask.shape, device=device)
    labels = ids.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels} | more


def of_lengths(*lengths, device="cpu"):
    return batch([("1" * length).ljust(max(lengths), "0") for length in lengths], device)


def twins(model, device="cpu", **options):
    return fw.patch(copy.deepcopy(model.to(device)), **options), model


def with_lora(model, **settings):
    defaults = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))


def did(model, option):
    return fw.explain(model).last_step[option]


def assert_same_step(patched, plain, inputs):
    found, expected = (models.loss_and_gradients(model, inputs) for model in (patched, plain))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5, equal_nan=True)


def flat(results):
    return torch.cat(
        [value.flatten().double() for name, value in results.items() if value is not None and name != "loss"]
    )
