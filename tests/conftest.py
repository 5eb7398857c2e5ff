import gc
import os

import torch

# Triton reads this when it is imported, so it comes before the other imports.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import hypothesis
import pytest

pytest.register_assert_rewrite("tests.support")

import fusewire as fw
from tests.support import backends, budget, interpreter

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
    parser.addoption("--all", action="store_true", help="Also run the costly repeats of tests/support/budget.py.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=list(filter(budget.is_costly_repeat, items)))
        items[:] = [item for item in items if not budget.is_costly_repeat(item)]


def pytest_collection_finish():
    gc.freeze()  # Every full collection would walk the libraries and the thousands of test items.


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings report what is not collected at exit as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    on_triton = (
        "triton" in (parameters.get("backend"), parameters.get("kernels")) or "triton_backend" in item.fixturenames
    )
    in_fp8 = "fp8" in f"{getattr(parameters.get('spec'), 'name', '')} {parameters.get('precision')}"
    if on_triton and in_fp8 and not (torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)):
        pytest.skip("needs a GPU with fp8: Triton's interpreter rounds it wrongly")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def _forced(name):
    with backends.Backend(name) as backend, fw.backend(backend.name):
        yield backend


@pytest.fixture(params=backends.AVAILABLE)
def backend(request):
    """Each back end in turn, forced."""
    yield from _forced(request.param)


@pytest.fixture(params=[name for name in backends.AVAILABLE if name != "reference"])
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
def fastest():
    """The back end that serves users here, forced: for tests too slow to repeat on each."""
    yield from _forced("triton" if torch.cuda.is_available() else [*backends.NATIVE, "reference"][0])
