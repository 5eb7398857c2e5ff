"""DDP, FSDP2 and tensor parallelism. The cases are in `distributed_cases.py`."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fusewire as fw
from tests.stacks import distributed_cases as cases
from tests.support.processes import torchrun


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("ranks", [pytest.param(2, id="gloo"), pytest.param(1, id="nccl", marks=pytest.mark.gpu)])
def test_every_case_and_resuming_in_one_process(ranks, tmp_path):
    printed = torchrun(ranks, "-m", cases.__name__, tmp_path, hide_gpus=ranks == 2)
    assert all(printed.count(f"passed {case.__name__}\n") == ranks for case in cases.CASES)

    model = fw.patch(cases.fresh(device="cpu"))
    optimizer = cases.ours(model)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    plain = cases.fresh(device="cpu")
    expected = cases.train(plain, range(4), device="cpu")
    torch.testing.assert_close(cases.train(model, range(2, 4), optimizer, device="cpu"), expected[2:])
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=2e-5)
