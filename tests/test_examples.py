"""Each example runs at a small size, and its loss falls."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers

from tests.support.processes import torchrun

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
PRETRAINED = ("--model", "distilbert/distilgpt2", "--steps", "2", "--length", "16")


def assert_loss_falls(printed):
    before, after = map(float, re.findall(r"loss ([\d.]+) -> ([\d.]+)", printed)[-1])
    assert after < before


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        pytest.param("finetune_with_trainer", PRETRAINED, marks=pytest.mark.hub),
        pytest.param("lora_on_8_bits", PRETRAINED, marks=pytest.mark.hub),
        pytest.param("preference_training", PRETRAINED, marks=pytest.mark.hub),
        ("vit_switchback", ("--width", "64", "--layers", "1", "--steps", "10")),
    ],
)
def test_example(name, arguments, monkeypatch, capsys):
    if arguments is PRETRAINED:
        try:
            transformers.AutoConfig.from_pretrained(PRETRAINED[1])
        except OSError:
            pytest.skip(f"{PRETRAINED[1]} cannot be downloaded")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert_loss_falls(capsys.readouterr().out)


def test_fsdp2_example():
    assert_loss_falls(torchrun(2, EXAMPLES / "fsdp2.py", "--width", 32, "--steps", 6, hide_gpus=True))
