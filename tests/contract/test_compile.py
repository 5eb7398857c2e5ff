"""Every operator traces: registered ops, fake tensors, `torch.compile`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fusewire.bench import accuracy
from fusewire.bench.spec import as_tuple
from tests.support.contract import SHAPE, assert_within_tolerance, every_spec, grads_for, is_quantized, is_sampled

# Tracing takes the same route on every back end, so two operators are enough in the interpreter.
pytestmark = pytest.mark.slow(
    when=lambda spec, interpreted: interpreted and spec.name not in ("layer_norm", "gelu_mlp")
)


class RecordOurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fusewire":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@every_spec
@pytest.mark.slow(when=lambda spec: is_quantized(spec) and spec.name not in ("swiglu_mlp.int8", "swiglu_mlp.fp8-all"))
def test_opcheck(spec, kernels):
    inputs = spec.build((3, 8, 16), torch.float32, kernels.device)
    grads = grads_for(spec, inputs)
    with RecordOurOps() as recorded:
        accuracy.evaluate(spec.fused, inputs, grads)
    assert [op.name().endswith("_backward") for op, _ in recorded.calls] == [False, True]
    for (op, args), differentiable in zip(recorded.calls, (True, False), strict=True):
        leaves = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        for leaf in leaves if differentiable else ():
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
                leaf.requires_grad_()
        torch.library.opcheck(op, leaves)


@every_spec
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow(when=lambda spec, dynamic, interpreted: interpreted or not (dynamic or is_sampled(spec)))
@pytest.mark.slow(when=lambda spec, dynamic, backend: backend == "reference" and not (dynamic and spec.name == "rope"))
@pytest.mark.slow(when=lambda spec: is_quantized(spec) and not is_sampled(spec) and spec.name != "gelu_mlp.fp8-all")
def test_compiles_without_a_graph_break(spec, dynamic, backend):
    torch.compiler.reset()
    compiler = "inductor" if backend.device == "cuda" else "aot_eager"
    compiled = torch.compile(spec.fused, fullgraph=True, dynamic=dynamic, backend=compiler)
    # The compiler takes sizes that are equal in the first call for one size, and the convolution's width is 4.
    batch = 5 if spec.name == "causal_conv1d" else 4
    inputs = spec.build((batch, *SHAPE[1:]), torch.float32, backend.device)
    assert_within_tolerance(spec, inputs, backend, fused=compiled)
    if dynamic:
        with torch.compiler.set_stance("fail_on_recompile"):
            inputs = spec.build((batch + 1, *SHAPE[1:]), torch.float32, backend.device)
            assert_within_tolerance(spec, inputs, backend, fused=compiled)


@every_spec
def test_meta_tensors(spec):
    inputs = spec.build(SHAPE, torch.float32, "cpu")
    found = as_tuple(spec.fused(**{name: tensor.to("meta") for name, tensor in inputs.items()}))
    assert [(out.shape, out.is_meta) for out in found] == [(out.shape, True) for out in as_tuple(spec.eager(**inputs))]
