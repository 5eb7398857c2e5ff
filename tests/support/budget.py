"""The cases that `make test` leaves to `make test-all`, so that it ends within a quarter of an hour on two cores.

Each repeats, at great cost, what another size or back end has just checked. A GPU runs all of its own.
"""

from fusewire.runtime.backends import INTERPRETING
from tests.support.backends import NATIVE

_SAMPLED = ("layer_norm", "poly_norm.gated", "gelu_mlp", "swiglu_mlp.int8", "rope", "linear_cross_entropy")
# These come closer to a true norm as rows widen.
_WIDE_LOOK_ALIKES = ("eps outside the root", "unbiased variance", "detached norm")
_TESTS_OF_VALUES = tuple(f"tests/{place}" for place in ("contract/test_values", "kernels", "ops", "optim", "amp"))


def is_costly_repeat(item):
    given = getattr(getattr(item, "callspec", None), "params", {})
    backend, spec = given.get("backend", given.get("kernels")), given.get("spec")
    on_triton = backend == "triton" or "triton_backend" in item.fixturenames
    if on_triton and not INTERPRETING:
        return False
    shape = given["shape"] if isinstance(given.get("shape"), tuple) else (1, given.get("width", 0))
    width, products = shape[-1], getattr(spec, "products", 0)
    quantized = getattr(spec, "emulation", None) is not None
    unsampled = getattr(spec, "name", _SAMPLED[0]) not in _SAMPLED
    # Instruction sets differ only in their kernels' values.
    if backend in NATIVE[1:] and not item.nodeid.startswith(_TESTS_OF_VALUES):
        return True
    # Autograd's and the compiler's routes are the same on every back end.
    if (
        on_triton
        and unsampled
        and item.nodeid.startswith(("tests/contract/test_autograd", "tests/contract/test_compile"))
    ):
        return True
    return {
        "test_any_width": (width in (16384, 131072) and (on_triton or products))
        or (width == 50257 and unsampled and (on_triton or quantized))
        or (on_triton and products and (shape[0] > 130 or (unsampled and shape[0] == 130))),
        "test_any_strides": on_triton and products and unsampled,
        "test_opcheck": quantized and unsampled and spec.name != "swiglu_mlp.fp8-all",
        "test_ordinary_shapes": on_triton and (quantized or unsampled) and width == 768,
        "test_random_shapes_and_strides": on_triton and (unsampled or products),
        "test_same_bits_on_every_run": on_triton and unsampled,
        "test_new_lengths_add_no_plan": unsampled,
        "test_rows_far_from_zero_do_not_cancel": on_triton and width > 1024 and given.get("name") != "layer_norm",
        "test_compiles_without_a_graph_break": on_triton
        or (backend == "reference" and (unsampled or not given.get("dynamic")))
        or (quantized and unsampled and not spec.name.endswith("fp8-all")),
        "test_short_inputs_without_gradients": on_triton
        and (given.get("name") == "linear_gelu") == (given.get("sizes") == (200, 96)),
        "test_look_alikes_are_left_and_reported": width == 16384 and given.get("name") not in _WIDE_LOOK_ALIKES,
        "test_pretrained_gpt2_keeps_the_tolerance_rule": given.get("blocks") == 12 and INTERPRETING,
        "test_500_steps_with_overflows_follow_torch": on_triton,
        "test_compiles_for": given.get("cases") == "all",
    }.get(item.originalname, False)
