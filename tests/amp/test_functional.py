import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusewire as fw
from tests.support.contract import laid_out
from tests.support.training import assert_identical, parameters


def state(device, scale=8.0):
    return torch.tensor([scale], device=device), *(torch.zeros(1, dtype=torch.int32, device=device) for _ in range(2))


def mixed_gradients(backend):
    grads = [param.detach() for param in parameters(backend.device)]
    return [*grads, grads[3].half(), laid_out(grads[3], "offset"), laid_out(grads[0], "transposed")]


@settings(max_examples=25)
@given(
    steps=st.lists(st.tuples(st.booleans(), st.sampled_from([False] * 4 + [True])), min_size=4, max_size=12),
    scale=st.sampled_from([1.5, 1000.0, 2.0**127]),
    flag_dtype=st.sampled_from([torch.bool, torch.float32]),
    rules=st.fixed_dictionaries(
        {
            "growth_interval": st.integers(1, 3),
            "backoff_interval": st.integers(1, 3),
            "growth_factor": st.sampled_from([1.25, 2.0]),
            "backoff_factor": st.sampled_from([0.375, 0.5]),
            "min_scale": st.sampled_from([0.0, 1.0, 600.0]),
        }
    ),
)
def test_update_loss_scaling_keeps_its_table(backend, steps, scale, flag_dtype, rules):
    tensors, good, bad = state(backend.device, scale), 0, 0
    for overflow, stop_update in steps:
        grad = torch.tensor([torch.nan, -1.0], device=backend.device)
        found_inf = torch.tensor([overflow], dtype=flag_dtype, device=backend.device)
        fw.amp.update_loss_scaling([grad], found_inf, *tensors, **rules, stop_update=stop_update)
        if not stop_update:
            good, bad = (0, bad + 1) if overflow else (good + 1, 0)
            if bad == rules["backoff_interval"]:
                scale, bad = float(np.float32(max(scale * rules["backoff_factor"], rules["min_scale"]))), 0
            if good == rules["growth_interval"]:
                grown = scale * rules["growth_factor"]
                scale, good = float(np.float32(grown)) if grown < 2.0**128 else scale, 0
        assert [tensor.item() for tensor in tensors] == [scale, good, bad]
        assert str(grad.tolist()) == ("[0.0, 0.0]" if overflow else "[nan, -1.0]")


def test_any_mix_of_gradients_is_zeroed_in_two_launches(backend):
    grads = [*mixed_gradients(backend), *(torch.full((5,), torch.nan, device=backend.device) for _ in range(40)), None]
    neighbours = torch.ones(3, 9000, device=backend.device)
    fw.amp.update_loss_scaling([*grads, neighbours[1]], torch.ones(1, device=backend.device), *state(backend.device))
    assert not any(grad.any() for grad in grads[:-1])
    assert neighbours.sum(1).tolist() == [9000, 0, 9000]
    assert len(backend.launches) == (0 if backend.name == "reference" else 2)


@pytest.mark.parametrize("value", [None, torch.nan, -torch.inf, 3e38])
def test_unscale_and_check(value, backend):
    grads = mixed_gradients(backend)
    if value is not None:
        grads[-1][-1, -1] = value
    expected = [grad / 8 for grad in grads]
    with backend.proves_kernels_ran(2):
        found_inf = fw.amp.unscale_and_check([*grads, grads[0]], state(backend.device)[0])
    assert found_inf.item() == (value is not None and not np.isfinite(value))
    torch.testing.assert_close(grads, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": torch.ones(2)}, "scale must have one element"),
        ({"scale": 8.0}, "scale must be a tensor"),
        ({"good_steps": torch.zeros(1)}, "good_steps must be torch.int32"),
        ({"found_inf": torch.ones(1, device="meta")}, "found_inf must be on cpu"),
        ({"growth_interval": 0}, "growth_interval must be from 1"),
        ({"growth_factor": 1.0}, "growth_factor must be above 1"),
        ({"backoff_factor": 1.0}, "backoff_factor must lie between"),
        ({"extra": torch.ones(2, dtype=torch.int64)}, r"grads\[1\] must be float32"),
        ({"extra": torch.ones(2).to_sparse()}, r"grads\[1\] must be a dense tensor"),
    ],
)
def test_a_bad_argument_changes_nothing(change, message):
    grad, tensors = torch.ones(3), state("cpu")
    arguments = (
        dict(zip(["scale", "good_steps", "bad_steps"], tensors, strict=True)) | {"found_inf": torch.ones(1)} | change
    )
    with pytest.raises((TypeError, ValueError), match=message):
        fw.amp.update_loss_scaling([grad, arguments.pop("extra", None)], **arguments)
    assert_identical((grad, *tensors), (torch.ones(3), *state("cpu")))
