"""A job from a config file logs the unpatched run's losses under `fusewire run`, with its padding dropped.

`make test-frameworks` makes the environments that all but TRL need.
"""

import os
import runpy
import sys
from pathlib import Path

import pytest

from tests.stacks.framework_jobs import STEPS, Job

with_and_without_adapters = pytest.mark.parametrize("adapters", [True, False], ids=["lora", "full"])


def programs_of(framework):
    programs = Path(os.environ.get("FUSEWIRE_ENVIRONMENTS", "build/environments"), framework, "bin").absolute()
    if not programs.is_dir():
        pytest.skip(f"needs the environment that `make test-frameworks` makes for {framework}")
    return programs


def assert_fast_and_alike(job, output, printed):
    print(f"plain {job.logged('plain')}\n{output} {job.logged(output)}")
    assert "Padding: dropped" in printed, printed[-8000:]
    print(*printed[printed.index("Padding: dropped") :].splitlines()[:5], sep="\n")
    assert "Recomputation: 2 blocks recompute" in printed
    assert "UserWarning: fusewire" not in printed
    assert "no model was patched" not in printed
    assert len(job.logged("plain")) == STEPS
    for name in ("loss", "grad_norm"):
        assert job.logged(output, name) == pytest.approx(job.logged("plain", name), rel=1e-4)


@pytest.mark.xdist_group("datasets")
@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_trl(tmp_path, monkeypatch):
    job = Job.saved_in(tmp_path, adapters=False)
    printed = job.run(Path(sys.executable).parent, sys.executable, "-m", "fusewire", "run", *job.trl("patched"))
    # The command runs this script. Here the libraries are loaded already, which takes most of a run's time.
    monkeypatch.setattr(sys, "argv", list(job.trl("plain")[1:]))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    runpy.run_module("trl.scripts.sft", run_name="__main__")
    assert_fast_and_alike(job, "patched", printed)


@pytest.mark.slow
@with_and_without_adapters
def test_llamafactory(adapters, tmp_path):
    programs, job = programs_of("llamafactory"), Job.saved_in(tmp_path, adapters)
    job.run(programs, *job.llamafactory("plain"))
    assert_fast_and_alike(job, "patched", job.run(programs, "fusewire", "run", *job.llamafactory("patched")))


@pytest.mark.slow
@with_and_without_adapters
def test_ms_swift(adapters, tmp_path):
    programs, job = programs_of("ms-swift"), Job.saved_in(tmp_path, adapters)
    job.run(programs, *job.swift("plain"))
    assert_fast_and_alike(job, "patched", job.run(programs, "fusewire", "run", "--unpad", *job.swift("patched")))


@pytest.mark.slow
def test_ms_swift_is_told_to_pass_unpad(tmp_path):
    programs, job = programs_of("ms-swift"), Job.saved_in(tmp_path, adapters=True)
    printed = job.run(programs, "fusewire", "run", *job.swift("patched"))
    assert "Padding: kept" in printed
    assert "--unpad to fusewire run" in printed


@pytest.mark.slow
@with_and_without_adapters
def test_axolotls_plugin(adapters, tmp_path):
    programs, job = programs_of("axolotl"), Job.saved_in(tmp_path, adapters)
    plugins = ["fusewire.frameworks.axolotl.FusewirePlugin"]
    # Its own LoRA kernels need a GPU. With the config's key, the plugin switches them off.
    assert "Padding:" not in job.run(programs, *job.axolotl("plain", plugins=plugins, lora_mlp_kernel=False))
    assert_fast_and_alike(job, "patched", job.run(programs, *job.axolotl("patched", plugins=plugins, fusewire=True)))
    if adapters:
        printed = job.run(programs, "fusewire", "run", *job.axolotl("wrapped", lora_mlp_kernel=False))
        assert_fast_and_alike(job, "wrapped", printed)


@pytest.mark.slow
def test_axolotls_entry_point_is_the_plugin_and_an_option_needs_the_key(tmp_path):
    code = """
import importlib.metadata, pydoc
plugin = importlib.metadata.entry_points(group="axolotl.plugins")["fusewire"].load()()
try:
    pydoc.locate(plugin.get_input_args())(fusewire_unpad=True)
except ValueError as error:
    print(error)
"""
    printed = Job(tmp_path, adapters=False).run(programs_of("axolotl"), "python", "-c", code)
    assert "fusewire_unpad has no effect without `fusewire: true`" in printed
