import collections
import re
import shlex
import subprocess

import pytest
import torch
import torch.distributed as dist
import typer.main

import fusewire as fw
from fusewire import cli
from fusewire.bench.files import manifest
from tests.support import models
from tools import update_docs
from tools.update_docs import PAGES


def blocks(language):
    pattern = rf"```{language}\n(.*?)```"
    found = [
        (page, code) for page in PAGES for code in re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL)
    ]
    return pytest.mark.parametrize("code", [code for _, code in found], ids=[page.stem for page, _ in found])


@blocks("python")
def test_python_blocks_run_on_a_small_model(code):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        exec(code, {"fw": fw, "torch": torch, "model": models.language_model("llama"), "batch": models.tokens()})
    finally:
        dist.destroy_process_group()


@blocks("sh")
def test_commands_exist_and_take_their_options(code):
    """Running them would take an hour, and the tests of the command line do that at a small size."""
    for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
        if program == "make":
            subprocess.run(["make", "--dry-run", *arguments], cwd=update_docs.ROOT, check=True, capture_output=True)
        else:
            assert program == "fusewire"
            typer.main.get_command(cli.app).commands[arguments[0]].make_context(arguments[0], arguments[1:])


def test_the_published_figures_are_those_of_the_result_files():
    documents = update_docs.documents()
    assert documents.keys() == {*PAGES, *update_docs.PLOTS.iterdir()}, "run `make docs`"
    for path, text in documents.items():
        assert path.read_text(encoding="utf-8") == text, "run `make docs`"


def test_no_case_is_published_for_two_gpus():
    gpus = [jobs for name, jobs in update_docs.published().items() if name != update_docs.CPU]
    cases = collections.Counter(row["case"] for jobs in gpus for rows in jobs.values() for row in rows if "case" in row)
    assert cases
    assert not [case for case, count in cases.items() if count > 1], "delete the superseded rows"


def test_the_documented_manifest_reads():
    assert [case.shape for case in manifest.read(update_docs.ROOT / "docs" / "benchmarks.md", None)] == [(128, 512, 96)]


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
