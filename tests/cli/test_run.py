"""`fusewire run` patches what trainers take, and is otherwise not there."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fusewire as fw
from fusewire.frameworks import taking
from fusewire.frameworks.request import Request
from tests.support import models

FUSEWIRE_RUN = sys.executable, "-m", "fusewire", "run"
NOTHING_PATCHED = "no model was patched"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and terminals")


def python(code):
    return sys.executable, "-c", code


def test_the_commands_arguments_output_and_status_are_its_own(fusewire):
    code = "import sys; print(sys.argv[1:]); print('to stderr', file=sys.stderr); sys.exit(7)"
    done = fusewire("run", "--unpad", *python(code), "--unpad", "--help", "--", "a b")
    assert (done.status, done.out) == (7, "['--unpad', '--help', '--', 'a b']\n")
    assert done.err.startswith(f"to stderr\nfusewire: {NOTHING_PATCHED}")


def test_a_python_that_never_trains_imports_nothing_more(fusewire):
    listing = python("import sys; print(*sys.modules, *sys.path)")
    usual = subprocess.run(listing, capture_output=True, text=True).stdout.split()
    assert set(fusewire("run", *listing).out.split()) - set(usual) <= {"sitecustomize", "__future__"}


def test_an_existing_sitecustomize_runs_once_in_children_and_grandchildren(fusewire, tmp_path, monkeypatch):
    Path("sitecustomize.py").write_text("print('started')\nowner = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    inner = "import sitecustomize, sys; print(sitecustomize.owner, type(sys.meta_path[0]).__name__)"
    done = fusewire("run", *python(f"import subprocess; subprocess.run({python(inner)})"))
    assert sorted(done.out.splitlines()) == ["started", "started", "theirs _TrainerFinder"]


def test_a_python_without_fusewire_trains_and_says_so(fusewire):
    Path("deepspeed.py").write_text("def initialize(model): print('trains', model)")
    done = fusewire(
        "run", *python("import sys; sys.modules['fusewire'] = None; import deepspeed; deepspeed.initialize(1)")
    )
    assert (done.status, done.out) == (0, "trains 1\n")
    assert "trains unpatched, because it cannot import fusewire" in done.err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--precision", "int4", "true"], 2, "--precision must be one of"),
        (["--recompute", "true"], 2, "COMMAND"),
        (["--recompute", "all", "true"], 2, "--recompute takes auto, got 'all'"),
        (["no-such-program", "x"], 127, "the command 'no-such-program' cannot be run: No such file"),
        (["./"], 126, "cannot be run: Permission denied"),
    ],
)
def test_bad_input_gets_one_message(fusewire, arguments, status, message):
    done = fusewire("run", *arguments)
    assert done.status == status
    assert message in done.err
    assert NOTHING_PATCHED not in done.err


WAITING = """
import os, signal, time
for number in signal.SIGUSR1, signal.SIGINT:
    signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
print(os.getpid(), flush=True)
time.sleep(60)
"""


@on_linux
def test_signals_reach_the_command_and_the_one_that_ends_it_ends_us():
    command = [*FUSEWIRE_RUN, *python(WAITING)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        process.stdout.readline()
        for number in signal.SIGUSR1, signal.SIGINT:
            process.send_signal(number)
            assert process.stdout.readline() == f"got {number}\n"
        process.terminate()
        assert process.wait() == -signal.SIGTERM


@on_linux
@pytest.mark.slow
def test_killing_us_kills_the_command():
    with subprocess.Popen([*FUSEWIRE_RUN, *python(WAITING)], stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        process.kill()
        assert process.communicate(timeout=20)[0] == ""


@on_linux
@pytest.mark.slow
def test_ctrl_c_comes_once():
    controller, terminal = os.openpty()
    command = ["setsid", "--ctty", *FUSEWIRE_RUN, *python(WAITING)]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        os.write(controller, b"\x03")
        time.sleep(1)
        process.terminate()
        assert process.communicate()[0] == f"got {signal.SIGINT}\n"
    os.close(controller)
    os.close(terminal)


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """As in a process of `fusewire run --unpad`."""
    request = Request({"unpad": True}, str(tmp_path / "receipt"))
    monkeypatch.setattr(os, "environ", request.environment() | {"RANK": "1"})
    return request


def test_only_models_that_train_are_taken(asked):
    student, teacher = models.language_model("llama"), models.language_model("llama").requires_grad_(False)
    taking.take_for_run([teacher, torch.optim.SGD(student.parameters()), None])
    assert not fw.explain(teacher).fused
    assert not Path(asked.receipt).exists()
    taking.take_for_run([student])
    assert fw.explain(student).fused
    assert Path(asked.receipt).exists()


def test_a_scripts_own_patch_stays(asked):
    model = fw.patch(models.language_model("llama"), fuse_loss=False)
    with pytest.warns(UserWarning, match="patched already, so unpad=True had no effect"):
        taking.take_for_run([model])
    assert "" not in fw.explain(model).fused


SCRIPT = """
import sys, torch
from tests.support import models, padding

model, batch = models.language_model("llama"), padding.batch()
optimizer = torch.optim.SGD(model.parameters())
if sys.argv[1] == "accelerate":
    import accelerate
    model, optimizer = accelerate.Accelerator(cpu=True).prepare(model, optimizer)
elif sys.argv[1] == "fabric":
    import lightning
    model, optimizer = lightning.Fabric(accelerator="cpu").setup(model, optimizer)
elif sys.argv[1] == "deepspeed":
    import deepspeed
    model = deepspeed.initialize(model=model, optimizer=optimizer, config={"train_micro_batch_size_per_gpu": 3})[0]
elif sys.argv[1] == "lightning":
    import lightning
    class Task(lightning.LightningModule):
        training_step = lambda self, batch: self.model(**batch).loss
        configure_optimizers = lambda self: optimizer
    task = Task()
    task.model = model
    lightning.Trainer(accelerator="cpu", max_steps=3, barebones=True).fit(task, iter([batch] * 3))
    sys.exit()
for _ in range(3):
    getattr(model, "backward", torch.Tensor.backward)(model(**batch).loss)
"""
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
ACCELERATE_LAUNCH = sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch", "--cpu"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "trainer"),
    [
        ((*TORCHRUN, "--nproc-per-node=2"), "accelerate"),
        (ACCELERATE_LAUNCH, "accelerate"),
        (TORCHRUN, "deepspeed"),
        ((sys.executable,), "lightning"),
        ((sys.executable,), "fabric"),
    ],
    ids=["torchrun", "accelerate launch", "deepspeed", "lightning", "fabric"],
)
def test_each_trainer_hands_its_model_over(launcher, trainer, fusewire, monkeypatch, pytestconfig):
    Path("train.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = fusewire("run", "--recompute", "auto", *launcher, "train.py", trainer)
    assert done.status == 0, done.err
    assert done.err.count("Padding: dropped 11 of 33 positions") == 1, done.err
    assert "Recomputation: 2 blocks recompute nothing" in done.err
    assert NOTHING_PATCHED not in done.err
