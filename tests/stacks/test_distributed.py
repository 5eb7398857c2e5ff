"""Training on several ranks. The cases are in the programs that these tests launch."""

import importlib.util

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fusewire as fw
from tests.stacks import distributed_cases as cases
from tests.stacks import launcher_cases, trainer_cases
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


needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torch", pytest.param("deepspeed", marks=needs_deepspeed)])
def test_every_launcher_ends_at_the_weights_of_one_process(library):
    printed = torchrun(2, "-m", launcher_cases.__name__, library, hide_gpus=True)
    assert all(printed.count(f"passed {case.__name__}\n") == 2 for case in launcher_cases.CASES[library])


@pytest.mark.slow
@needs_deepspeed
def test_trainer_builds_our_optimizer_under_every_launcher(tmp_path):
    cases.fresh(device="cpu").save_pretrained(tmp_path)
    printed = torchrun(2, "-m", trainer_cases.__name__, tmp_path, hide_gpus=True)
    assert all(printed.count(f"passed {launcher}\n") == 2 for launcher in trainer_cases.LAUNCHERS)
