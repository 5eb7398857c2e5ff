"""Each example runs at a small size, and its loss falls or its reward rises."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers

from tests.support.processes import torchrun

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
PRETRAINED = ("--model", "distilbert/distilgpt2", "--steps", "2", "--length", "16")
COMPLETIONS = ("--model", "distilbert/distilgpt2", "--steps", "2", "--words", "8", "--batch", "2")
ROLLOUTS = ("--model", "distilbert/distilgpt2", "--steps", "8", "--batch", "16")
EMBEDDINGS = ("--model", "sentence-transformers/all-MiniLM-L6-v2", "--steps", "4", "--words", "8")
IMAGES = ("--model", "HuggingFaceTB/SmolVLM-256M-Instruct", "--steps", "2", "--batch", "2")
NEEDS = {
    "diffusion_transformer": "diffusers",
    "dpo_with_trl": "trl",
    "grpo_with_trl": "trl",
    "long_rows": "trl",
    "qlora": "bitsandbytes",
    "sft_with_trl": "trl",
    "sentence_embeddings": "sentence_transformers",
}


def assert_learns(printed):
    measure, before, after = re.findall(r"(loss|reward) ([\d.]+) -> ([\d.]+)", printed)[-1]
    assert float(after) < float(before) if measure == "loss" else float(after) > float(before)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        pytest.param("finetune_with_trainer", PRETRAINED, marks=pytest.mark.hub),
        pytest.param("lora_on_8_bits", PRETRAINED, marks=[pytest.mark.hub, pytest.mark.slow]),
        pytest.param("preference_training", PRETRAINED, marks=[pytest.mark.hub, pytest.mark.slow]),
        pytest.param("sft_with_trl", COMPLETIONS, marks=[pytest.mark.hub, pytest.mark.slow]),
        pytest.param("long_rows", (*PRETRAINED[:4], "--length", "512"), marks=[pytest.mark.hub, pytest.mark.slow]),
        pytest.param("dpo_with_trl", COMPLETIONS, marks=[pytest.mark.hub, pytest.mark.slow]),
        pytest.param("grpo_with_trl", ROLLOUTS, marks=[pytest.mark.hub, pytest.mark.slow]),
        pytest.param("qlora", COMPLETIONS, marks=pytest.mark.hub),
        pytest.param("lora_with_peft", COMPLETIONS, marks=pytest.mark.hub),
        pytest.param("sentence_embeddings", EMBEDDINGS, marks=[pytest.mark.hub, pytest.mark.slow]),
        pytest.param("vision_language", IMAGES, marks=[pytest.mark.hub, pytest.mark.slow]),
        ("diffusion_transformer", ("--heads", "1", "--layers", "2", "--steps", "12")),
        ("vit_switchback", ("--width", "64", "--layers", "1", "--steps", "10")),
    ],
)
@pytest.mark.slow(when=lambda name: name == "qlora")
def test_example(name, arguments, monkeypatch, capsys):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    if arguments[0] == "--model":
        try:
            transformers.AutoConfig.from_pretrained(arguments[1])
        except OSError:
            pytest.skip(f"{arguments[1]} cannot be downloaded")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert_learns(capsys.readouterr().out)


def test_the_recipes_quote_their_examples():
    page = (EXAMPLES.parent / "docs" / "recipes.md").read_text(encoding="utf-8")
    recipes = re.findall(r"\(\.\./examples/(\w+\.py)\):\s+```diff\n(.*?)```", page, re.DOTALL)
    assert len(recipes) == page.count("```diff") > 0
    for name, quoted in recipes:
        source = (EXAMPLES / name).read_text(encoding="utf-8")
        assert [line for line in quoted.splitlines() if line[1:].strip() not in source] == []


@pytest.mark.slow
def test_fsdp2_example():
    assert_learns(torchrun(2, EXAMPLES / "fsdp2.py", "--width", 32, "--steps", 6, hide_gpus=True))
