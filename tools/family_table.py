"""The manual's table of families, from what `fw.explain` says of a tiny model of each."""

import re

import fusewire as fw
from fusewire.patching.match import layers
from tests.support.families import FAMILIES

_MARK = "<!-- Written by `make docs`. -->\n\n"
_COLUMNS = {
    "norms": "_norm",
    "MLPs": r"(elu|glu)_mlp",
    "experts": "moe_mlp",
    "rotation": "rope",
    "loss": "cross_entropy",
}


def _line(family: str) -> list[str]:
    model = fw.patch(FAMILIES[family]()[0])
    report = fw.explain(model)
    labels = " ".join(report.fused.values())
    left = [module for name in report.left if not list((module := model.get_submodule(name)).children())]
    kinds = sorted({f"`{type(module).__name__}`" for module in left if not layers.is_linear(module)})
    return [family, *["yes" * bool(re.search(label, labels)) for label in _COLUMNS.values()], ", ".join(kinds)]


def refreshed(page: str) -> str:
    """The page with a new table behind the mark."""
    header = ["family", *_COLUMNS, "layers that run their own code"]
    lines = [header, ["---"] * len(header), *map(_line, FAMILIES)]
    before, _, rest = page.partition(_MARK)
    return before + _MARK + "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n" + rest.partition("\n\n")[2]
