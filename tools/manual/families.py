"""The manual's table of families, from what `fw.explain` says of a tiny model of each."""

import re
import warnings

import pytest
import torch

import fusewire as fw
from fusewire.plan.attention_step import AttentionSettings
from tests.support import graphs
from tests.support.families import FAMILIES
from tools.manual.tables import plain

_COLUMNS = {
    "norms": "_norm",
    "MLPs": r"(elu|glu)_mlp",
    "experts": "moe_mlp",
    "rotation": "rope",
    "loss": "cross_entropy",
}


def _padding_and_graphs(family: str) -> list[str]:
    """After three steps on a padded batch, with the tests' stand-in for graphs."""
    model, inputs = FAMILIES[family]()
    if "input_ids" not in inputs:
        return ["", ""]
    mask = torch.ones_like(inputs["input_ids"])
    mask[-1, -2:] = 0
    inputs |= {"attention_mask": mask, "labels": inputs["labels"].masked_fill(mask == 0, -100), "use_cache": False}
    with pytest.MonkeyPatch.context() as monkeypatch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        graphs.emulate(monkeypatch)
        # A soft cap needs our own attention kernel, which only a GPU has.
        monkeypatch.setattr(AttentionSettings, "can_be_captured", lambda *arguments: True)
        fw.patch(model)
        for _ in range(3):
            model(**inputs).loss.backward()
    did = fw.explain(model).last_step
    dropped = re.search(r"dropped \d+ of \d+ positions(?:, but not in (\w+))?", did.get("unpad", ""))
    padding = "" if dropped is None else f"outside `{dropped[1]}`" if dropped[1] else "yes"
    return [padding, "yes" * ("replayed" in did.get("graphs", ""))]


def _line(family: str) -> list[str]:
    labels = " ".join(fw.explain(fw.patch(FAMILIES[family]()[0])).fused.values())
    fused = ["yes" * bool(re.search(label, labels)) for label in _COLUMNS.values()]
    return [family, *_padding_and_graphs(family), *fused]


def families() -> str:
    return plain(["family", "padding dropped", "graphs", *_COLUMNS], map(_line, FAMILIES))
