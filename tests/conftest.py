import gc
import inspect
import os

# With AMX, torch's bfloat16 products read past the end of a strided row, where tests put NaN. Eager code does so too.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")

import torch

# Triton reads this when it is imported, so it comes before the other imports.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import hypothesis
import pytest

pytest.register_assert_rewrite("tests.support")

import fusewire as fw
from fusewire.kernels import cuda
from fusewire.runtime.backends import INTERPRETING
from tests.support import backends, gpu_choice, gpus, interpreter
from tests.support.gpu_plugin import GpuRun
from tests.support.hopper import use_the_model

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=8,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
interpreter.speed_up()
if "PYTEST_XDIST_WORKER" in os.environ:
    # Child processes too: threads that share a core spin while they wait for each other.
    os.environ["OMP_NUM_THREADS"] = "2" if os.cpu_count() > 2 else "1"
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Also run the cases that are marked slow.")
    runs = gpu_choice.REAL, *gpus.OLDER
    parser.addoption("--gpu-run", choices=runs, help="Run the cases that `make test-gpu` chooses for this GPU, as it.")
    parser.addoption("--gpu-notes", help="The folder in which such a run notes what it launched.")


def pytest_configure(config):
    if name := config.getoption("--gpu-run"):
        config.pluginmanager.register(GpuRun(name, config.getoption("--gpu-notes")), "gpu-run")


def _parameters(item):
    return getattr(getattr(item, "callspec", None), "params", {})


def _is_on_triton(item):
    given = _parameters(item)
    return "triton" in (given.get("backend"), given.get("kernels")) or "triton_backend" in item.fixturenames


def _is_on_another_back_end(item):
    given = _parameters(item)
    return any(given.get(name, "triton") != "triton" for name in ("backend", "kernels", "cpu_backend"))


def _is_slow(item):
    """Whether a `slow` mark leaves this case to `--all`. On a GPU, the Triton back end's cases are never slow.

    A bare mark covers every case. `slow(when=function)` covers those for which the function returns true. Its
    arguments are filled by name: any parameter of the test (a back end is given as its name), `interpreted`, which
    says whether the case runs in Triton's interpreter, and pytest's `nodeid`.
    """
    on_triton = _is_on_triton(item)
    if on_triton and not INTERPRETING:
        return False
    known = _parameters(item) | {"interpreted": on_triton, "nodeid": item.nodeid}
    conditions = (mark.kwargs.get("when", lambda: True) for mark in item.iter_markers("slow"))
    return any(when(*(known[name] for name in inspect.signature(when).parameters)) for when in conditions)


def pytest_collection_modifyitems(config, items):
    if gpu_run := config.pluginmanager.get_plugin("gpu-run"):
        kept = gpu_run.choose([item for item in items if not _is_on_another_back_end(item)])
    else:
        kept = [item for item in items if config.getoption("--all") or not _is_slow(item)]
    chosen = set(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = kept


def pytest_collection_finish():
    gc.freeze()  # Every full collection would walk the libraries and the thousands of test items.


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings report what is not collected at exit as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    parameters, on_triton = _parameters(item), _is_on_triton(item)
    in_fp8 = "fp8" in f"{getattr(parameters.get('spec'), 'name', '')} {parameters.get('precision')}"
    if on_triton and in_fp8 and not torch.cuda.is_available():
        pytest.skip("needs a GPU with fp8: Triton's interpreter rounds it wrongly")
    if on_triton or "fastest" in item.fixturenames or item.get_closest_marker("gpu"):
        gpus.require(*gpus.formats_in(item.name))
    for mark in item.iter_markers("needs"):
        gpus.require(*mark.args)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def _forced(name):
    with backends.Backend(name) as backend, fw.backend(backend.name):
        yield backend


def _as_parameters(names):
    """Instruction sets differ only in their kernels' values, so other tests are slow on all but the widest."""
    of_values = ("tests/contract/test_values", "tests/kernels", "tests/ops", "tests/optim", "tests/amp")
    repeat = pytest.mark.slow(when=lambda nodeid: not nodeid.startswith(of_values))
    return [pytest.param(name, marks=repeat) if name in backends.NATIVE[1:] else name for name in names]


@pytest.fixture(params=_as_parameters(backends.AVAILABLE))
def backend(request):
    """Each back end in turn, forced."""
    yield from _forced(request.param)


@pytest.fixture(params=_as_parameters(name for name in backends.AVAILABLE if name != "reference"))
def kernels(request):
    """Each back end that has kernels, forced."""
    yield from _forced(request.param)


@pytest.fixture(params=backends.NATIVE)
def cpu_backend(request):
    """The cpu back end, forced, with each instruction set that this processor has."""
    yield from _forced(request.param)


@pytest.fixture
def triton_backend():
    if "triton" not in backends.AVAILABLE:
        pytest.skip("needs Triton")
    yield from _forced("triton")


@pytest.fixture
def hopper(triton_backend, monkeypatch):
    """The Triton back end with Hopper's GEMM: on such a GPU, and without any GPU on a model of one."""
    if triton_backend.interpreted:
        use_the_model(monkeypatch)
    elif (reason := cuda.problem(0)) is not None:
        pytest.skip(reason)
    return triton_backend


@pytest.fixture
def fastest():
    """The back end that serves users here, forced: for tests too slow to repeat on each."""
    yield from _forced("triton" if torch.cuda.is_available() else [*backends.NATIVE, "reference"][0])


@pytest.fixture
def offloads(monkeypatch):
    """Without a GPU, the host stands in for one."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("fusewire.runtime.offload.can_offload", lambda device: True)
        monkeypatch.setattr("fusewire.runtime.memory.capacity", lambda device: 2**36)
