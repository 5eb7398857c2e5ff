"""Operators that run along a sequence have no CPU kernels, and Triton's interpreter takes long over them."""

import pytest

from fusewire.runtime import devices
from tests.support import backends

_SEQUENTIAL = ("causal_conv1d", "gated_delta_rule")
_QUICK_TESTS = ("test_ordinary_shapes", "test_empty_tensors", "test_a_bad_tensor_is_named")


def _is_sequential(item):
    spec = getattr(getattr(item, "callspec", None), "params", {}).get("spec")
    return spec is not None and spec.name.startswith(_SEQUENTIAL)


def _repeats_the_reference(item):
    """The cpu back end runs the reference's two passes for them, so one instruction set is enough."""
    return any(item.callspec.params.get(name) in backends.NATIVE[1:] for name in ("backend", "kernels"))


def pytest_itemcollected(item):
    if not _is_sequential(item):
        return
    if _repeats_the_reference(item):
        item.add_marker(pytest.mark.slow)
    elif item.originalname not in _QUICK_TESTS:
        item.add_marker(pytest.mark.slow(when=lambda interpreted: interpreted))


@pytest.fixture(autouse=True)
def _expect_no_cpu_kernel(request):
    for name in {"backend", "kernels"} & set(request.fixturenames) if _is_sequential(request.node) else ():
        backend = request.getfixturevalue(name)
        # Before Ampere, the delta rule's products are the library's.
        multiplies = request.node.callspec.params["spec"].name == "gated_delta_rule"
        backend.has_kernels = backend.name == "triton" and (not multiplies or devices.gpu(0).has_fast_dot)
