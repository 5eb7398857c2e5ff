"""What the benchmark of the whole update gives its contenders."""

import torch

from fusewire.bench import loss_scaling, updates


def test_every_timed_update_has_gradients_of_full_size(monkeypatch):
    build, sizes = updates.build, []

    def watched(contender, params, **settings):
        optimizer, scaler, update = build(contender, params, **settings)

        def recorded():
            sizes.append(params[0].grad.abs().mean().item())
            update()

        return optimizer, scaler, recorded

    monkeypatch.setattr(updates, "build", watched)
    found = loss_scaling.measure(loss_scaling.ListCase("update", "small", ((16, 16), (16,))), torch.device("cpu"))
    assert {entry["status"] for entry in found.values()} == {"ok"}
    assert min(sizes) > 1
