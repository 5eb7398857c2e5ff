"""The cases that `make test` leaves to `make test-all`, so that it ends within a quarter of an hour on two cores.

Each repeats, at great cost, what another size or back end has just checked. A GPU runs all of its own.
"""

from fusewire.runtime.backends import INTERPRETING
from tests.support.backends import NATIVE

_SAMPLED = ("layer_norm", "poly_norm.gated", "gelu_mlp", "rope", "linear_cross_entropy")
_TESTS_OF_VALUES = tuple(f"tests/{place}" for place in ("contract/test_values", "cpu", "ops", "blocks", "optim", "amp"))


def is_costly_repeat(item):
    given = getattr(getattr(item, "callspec", None), "params", {})
    backend, spec = given.get("backend", given.get("kernels")), given.get("spec")
    if backend == "triton" and not INTERPRETING:
        return False
    interpreted, width = backend == "triton", given["shape"][-1] if isinstance(given.get("shape"), tuple) else 0
    quantized = getattr(spec, "emulation", None) is not None
    # Instruction sets differ only in their kernels' values.
    if backend in NATIVE[1:] and not item.nodeid.startswith(_TESTS_OF_VALUES):
        return True
    return {
        "test_any_width": width in (16384, 131072) and (interpreted or quantized),
        "test_ordinary_shapes": interpreted and quantized and width == 768,
        "test_random_shapes_and_strides": interpreted and getattr(spec, "name", None) not in _SAMPLED,
        "test_compiles_without_a_graph_break": interpreted or (backend == "reference" and not given.get("dynamic")),
        "test_500_steps_with_overflows_follow_torch": interpreted,
        "test_compiles_for": given.get("cases") == "all",
    }.get(item.originalname, False)
