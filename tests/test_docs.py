import re

from fusewire.bench.files import manifest
from tools import update_docs


def test_the_published_figures_are_those_of_the_result_files():
    for path, text in update_docs.documents().items():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"


def test_the_documented_manifest_reads():
    assert [case.shape for case in manifest.read(update_docs.ROOT / "docs" / "benchmarks.md", None)] == [(128, 512, 96)]


def test_links_lead_somewhere():
    for page in (update_docs.ROOT / "README.md", *(update_docs.ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
