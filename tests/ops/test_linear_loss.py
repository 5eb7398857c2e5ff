"""The linear loss against torch's, option by option and chunk by chunk."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusewire as fw
from fusewire.bench import accuracy
from fusewire.kernels import torch as reference
from fusewire.ops import loss_chunks

CLASSES = 77


def eager(input, linear_weight, target, linear_bias=None, weight=None, softcap=None, temperature=1.0, **options):
    return_stats = options.pop("return_stats", False)
    logits = F.linear(input, linear_weight, linear_bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits / temperature
    loss = F.cross_entropy(logits, target, None if weight is None else weight.to(logits.dtype), **options)
    if not return_stats:
        return loss
    counted = target != options.get("ignore_index", -100)
    entropy = torch.special.entr(logits.detach().softmax(1)).sum(1)
    return loss, entropy * counted, (logits.argmax(1) == target) & counted


def problem(device, dtype=torch.float32, rows=21, classes=CLASSES, width=24):
    shapes = {"input": (rows, width), "linear_weight": (classes, width), "linear_bias": (classes,)}
    inputs = {name: (0.5 * torch.randn(shape)).to(device, dtype).requires_grad_() for name, shape in shapes.items()}
    target = torch.randint(classes, (rows,), device=device)
    with torch.no_grad():  # Random labels alone would hardly ever be correct.
        target[1::3] = F.linear(*(tensor.double() for tensor in inputs.values())).argmax(1)[1::3]
    target[::5] = -100
    return inputs, target


def faults(inputs, grad=None, fused=fw.linear_cross_entropy, **options):
    def run(function, tensors):
        shape = () if options.get("reduction") != "none" else options["target"].shape
        upstream = torch.ones(shape, device=tensors["input"].device) if grad is None else grad
        grads = [upstream] * (3 if options.get("return_stats") else 1)
        return accuracy.evaluate(lambda **given: function(**given, **options), tensors, grads)

    wide = {name: tensor.detach().double().requires_grad_(tensor.requires_grad) for name, tensor in inputs.items()}
    exact, plain, found = run(eager, wide), run(eager, inputs), run(fused, inputs)
    if options.get("return_stats"):
        del exact["output 2"]
        torch.testing.assert_close(found["output 2"], plain["output 2"])
    return accuracy.Judge(exact, plain).assess(found)[1]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss_chunks, "_chunk_rows", lambda *problem: 8)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_smoothing": 0.2},
        {"weight": True},
        {"softcap": 3.0},
        {"weight": True, "label_smoothing": 0.3, "softcap": 2.0},
        {"temperature": 0.6},
        {"return_stats": True},
        {"weight": True, "label_smoothing": 0.3, "softcap": 2.0, "temperature": 1.7, "return_stats": True},
    ],
    ids=str,
)
def test_options(reduction, options, backend, small_chunks):
    inputs, target = problem(backend.device)
    if "weight" in options:
        options = options | {"weight": torch.rand(CLASSES, device=backend.device) * 3}
    uneven = torch.randn(target.shape if reduction == "none" else (), device=backend.device)
    with backend.proves_kernels_ran(3):
        assert faults(inputs, uneven, target=target, reduction=reduction, **options) == []


@pytest.mark.parametrize("classes", [1, 3, 1024, 50257, 131072])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "return_stats": True}], ids=str)
@pytest.mark.slow(when=lambda classes, options, interpreted: interpreted and options and classes > 2**16)
def test_any_vocabulary(classes, options, backend):
    inputs, target = problem(backend.device, rows=6, classes=classes, width=8)
    target[1], target[2] = 0, classes - 1
    assert faults(inputs, target=target, **options) == []


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "return_stats": True}], ids=str)
def test_a_class_may_be_the_ignored_one_and_logits_may_be_masked(mask, options, backend):
    inputs, target = problem(backend.device)
    inputs["linear_bias"].data[40:] = mask
    assert faults(inputs, target=target.clamp(0, 39), ignore_index=0, **options) == []


@pytest.mark.parametrize("tied", [(0, 1), (7, 8), (5, 517), (300, 1026), (1025, 1026)], ids=str)
def test_the_first_of_two_largest_logits_is_the_correct_one(tied, backend):
    """Neighbours, lanes and blocks are compared in different places. All logits are below the padding's zero."""
    logits = torch.full((1027, 1), -3.0, device=backend.device)
    logits[tied, 0] = -2.0
    target = torch.tensor([*tied, 2], device=backend.device)
    with backend.proves_kernels_ran():
        _, _, correct = fw.linear_cross_entropy(logits.new_ones(3, 1), logits, target, return_stats=True)
    assert correct.tolist() == [True, False, False]


def test_a_saturated_cap_makes_no_tie_and_a_nan_is_never_correct(backend):
    x = torch.tensor([[50.0, 60.0], [50.0, 60.0], [torch.nan, 0.0]], device=backend.device)
    head, target = torch.eye(2, device=backend.device), torch.tensor([0, 1, 0], device=backend.device)
    _, entropy, correct = fw.linear_cross_entropy(x, head, target, softcap=1.0, return_stats=True)
    assert correct.tolist() == [False, True, False]
    assert entropy.isnan().tolist() == [False, False, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("temperature", [0.02, 50.0])
def test_extreme_temperatures(temperature, reduction, dtype, backend):
    """float16's gradients are formed near its largest value, where a factor of 50 would overflow."""
    backend.require(dtype)
    inputs, target = problem(backend.device, dtype, rows=9)
    with backend.proves_kernels_ran():
        assert faults(inputs, target=target, reduction=reduction, temperature=temperature, return_stats=True) == []


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("leading", [(), (0,), (2, 3)], ids=str)
def test_the_statistics_are_per_token_and_take_no_gradient(leading, reduction, backend):
    x, head = (torch.randn(shape, device=backend.device, requires_grad=True) for shape in ((*leading, 8), (5, 8)))
    target = torch.randint(5, leading[::-1], device=backend.device).t()
    loss, *stats = fw.linear_cross_entropy(x, head, target, reduction=reduction, return_stats=True)
    assert loss.requires_grad
    assert [(s.shape, s.dtype, s.requires_grad) for s in stats] == [
        (leading, torch.float32, False),
        (leading, torch.bool, False),
    ]
    expected = eager(x.reshape(-1, 8), head, target.flatten(), return_stats=True)[1:]
    torch.testing.assert_close([s.flatten() for s in stats], list(expected))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_statistics_take_no_pass_of_their_own_and_no_grad_saves_nothing(reduction, kernels, small_chunks):
    inputs, target = problem(kernels.device)
    options, saved = {"target": target, "reduction": reduction, "temperature": 0.7, "return_stats": True}, []
    with torch.no_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        found = fw.linear_cross_entropy(**inputs, **options)
    assert len(kernels.launches) == 3  # One for each chunk.
    assert saved == []
    torch.testing.assert_close(found, eager(**inputs, **options))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.slow(when=lambda interpreted: interpreted)
def test_a_temperature_and_the_statistics_compile(reduction, backend):
    torch.compiler.reset()
    compiler = "inductor" if backend.device == "cuda" else "aot_eager"
    compiled = torch.compile(fw.linear_cross_entropy, fullgraph=True, dynamic=True, backend=compiler)
    options = {"reduction": reduction, "temperature": 0.7, "return_stats": True}
    for rows, stance in ((21, "default"), (13, "fail_on_recompile")):
        inputs, target = problem(backend.device, rows=rows)
        with backend.proves_kernels_ran(), torch.compiler.set_stance(stance):
            assert faults(inputs, fused=compiled, target=target, **options) == []


def test_a_second_derivative_at_a_temperature(fastest):
    inputs, target = problem(fastest.device)

    def curvature(function):
        loss = function(**inputs, target=target, temperature=0.7, return_stats=True)[0]
        (slope,) = torch.autograd.grad(loss, inputs["input"], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), inputs["linear_weight"])

    torch.testing.assert_close(curvature(fw.linear_cross_entropy), curvature(eager))


_COMPILE_STATISTICS = """
import sys, torch, fusewire as fw
from tests.support.offline import compiling_for

x, head = (torch.zeros(rows, 8, dtype=torch.bfloat16, requires_grad=True) for rows in (4, 128256))
with compiling_for(sys.argv[1]) as compiled:
    fw.linear_cross_entropy(x, head, x[:, 0].long(), softcap=30.0, temperature=0.7, return_stats=True)
assert any("correct_ptr" in kernel.asm["ttir"] for kernel in compiled)
"""


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_statistics_compile_for(target):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", _COMPILE_STATISTICS, target]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [0, 9])
def test_every_label_ignored(reduction, rows, backend):
    inputs, target = problem(backend.device, rows=rows)
    options = {"target": torch.full_like(target, -100), "reduction": reduction}
    grads = [torch.ones(rows if reduction == "none" else (), device=backend.device)]
    found, expected = (
        accuracy.evaluate(lambda function=function, **given: function(**given, **options), inputs, grads)
        for function in (fw.linear_cross_entropy, eager)
    )
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("label", [CLASSES, -1, 2**40])
def test_a_label_outside_the_vocabulary(label):
    inputs, target = problem("cpu")
    target[3] = label
    with pytest.raises(IndexError, match=f"target must be from 0 to 76.*got {label}"):
        fw.linear_cross_entropy(**inputs, target=target)


@pytest.mark.gpu
def test_a_label_outside_the_vocabulary_on_a_gpu():
    code = (
        "import torch, fusewire as fw; x = torch.ones(4, 8, device='cuda');"
        "print(fw.linear_cross_entropy(x, x, torch.tensor([0, 1, 2, 2**40], device='cuda')).item())"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode
    assert "target must be from 0 to 3" in done.stderr


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_gradients_do_not_underflow_before_the_loss_scale_is_known(reduction, backend):
    inputs, target = problem(backend.device, torch.float16, rows=48, classes=8192, width=8)
    scale = torch.full(target.shape if reduction == "none" else (), 65536.0, device=backend.device)
    small = torch.full((8192,), 1e-4, device=backend.device)
    scale, options = (scale / 48, {"weight": small}) if reduction == "none" else (scale, {})
    assert faults(inputs, scale, target=target, reduction=reduction, **options) == []


def test_the_error_does_not_grow_with_the_chunks(backend, monkeypatch):
    dtype = torch.float16 if backend.interpreted else torch.bfloat16
    inputs, target = problem(backend.device, dtype, rows=256, classes=16)
    monkeypatch.setattr(loss_chunks, "_chunk_rows", lambda *problem: 2)
    assert faults(inputs, target=target) == []


class PeakBytes(TorchDispatchMode):
    """The most memory that operators' results held at once."""

    peak = 0

    def __init__(self):
        super().__init__()
        self.live = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        for result in tree_leaves(results):
            if isinstance(result, torch.Tensor):
                self.live[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(size for storage, size in self.live.items() if not storage.expired()))
        return results


def test_working_memory_does_not_grow_with_tokens_times_vocabulary():
    peaks = []
    for rows in (512, 5120):
        inputs, target = problem("cpu", rows=rows, classes=32768, width=4)
        with torch.no_grad(), PeakBytes() as counted:
            options = (-100, 0.0, None, 1.0, True, True, [True] * 3)
            loss_chunks.linear_loss_fwd(reference, *inputs.values(), target, None, *options)
        peaks.append(counted.peak)
    assert peaks[1] < 1.02 * peaks[0]


@pytest.mark.parametrize(
    ("rows", "trained", "frozen"), [(300, 300, 300), (2000, 2000, 1024), (3500, 3500, 896), (16384, 4096, 4096)]
)
def test_a_gpu_holds_fewer_logits_for_a_frozen_head_on_a_small_batch(rows, trained, frozen):
    assert [loss_chunks._chunk_rows(rows, 128256, True, flag) for flag in (False, True)] == [trained, frozen]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", [False, True])
def test_both_passes_know_a_frozen_head(trained, reduction, fastest):
    inputs, target = problem(fastest.device)
    inputs["linear_weight"].requires_grad_(trained)
    with mock.patch.object(loss_chunks, "_chunk_rows", wraps=loss_chunks._chunk_rows) as asked:
        assert faults(inputs, target=target, reduction=reduction) == []
    assert {call.args[-1] for call in asked.call_args_list} == {not trained}


def test_probabilities_and_extra_dimensions_take_the_formula():
    inputs, _ = problem("cpu")
    probabilities = torch.rand(21, CLASSES).softmax(1)
    assert faults(inputs, target=probabilities, label_smoothing=0.1, temperature=0.7) == []
    with pytest.raises(ValueError, match="return_stats must be False when target holds probabilities"):
        fw.linear_cross_entropy(**inputs, target=probabilities, return_stats=True)
    x, weight, target = torch.randn(5, 8), torch.randn(7, 3, 8), torch.randint(7, (5, 3))
    logits = torch.einsum("nd,ckd->nck", x, weight)
    expected = F.cross_entropy(logits, target, reduction="none")
    torch.testing.assert_close(fw.linear_cross_entropy(x, weight, target, reduction="none"), expected)
    stats = torch.special.entr(logits.softmax(1)).sum(1), logits.argmax(1) == target
    torch.testing.assert_close(fw.linear_cross_entropy(x, weight, target, return_stats=True), (expected.mean(), *stats))


def test_float64_takes_the_formula():
    inputs, target = problem("cpu", torch.float64)
    assert faults(inputs, target=target, softcap=2.0, temperature=0.7, return_stats=True) == []


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "target", torch.zeros(20, dtype=torch.long)),
        (ValueError, "target", torch.zeros(21, dtype=torch.long, device="meta")),
        (TypeError, "target", torch.zeros(21, dtype=torch.bool)),
        (TypeError, "target", [0] * 21),
        (ValueError, "weight", torch.ones(3)),
        (ValueError, "weight", torch.ones(CLASSES, requires_grad=True)),
        (ValueError, "reduction", "average"),
        (ValueError, "label_smoothing", 1.5),
        (ValueError, "softcap", 0.0),
        (ValueError, "temperature", 0),
        (ValueError, "temperature", -1.0),
        (ValueError, "temperature", torch.inf),
        (ValueError, "temperature", torch.nan),
        (TypeError, "temperature", torch.tensor(0.7)),
        (TypeError, "return_stats", "yes"),
        (TypeError, "ignore_index", 1.5),
    ],
)
def test_bad_arguments(error, name, value):
    inputs, target = problem("cpu")
    with pytest.raises(error, match=f"^{name} must .*got "):
        fw.linear_cross_entropy(**inputs | {"target": target, name: value})
