"""The processes of `bench --jobs`."""

import multiprocessing

import torch

from fusewire.bench import cases, workers


def test_no_process_outlives_the_measuring():
    device, before = torch.device("cpu"), set(multiprocessing.active_children())
    chosen = cases.select(cases.Request(["rms_norm"], shapes=["8x64"]), device)
    with workers.compiled_ahead(chosen, device, ["eager"], 2, lambda: None) as rows:
        assert [row["contenders"]["fusewire"]["status"] for row in rows] == ["ok"]
        assert set(multiprocessing.active_children()) > before
    assert set(multiprocessing.active_children()) <= before
