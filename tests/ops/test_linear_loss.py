"""The linear loss against torch's, option by option and chunk by chunk."""

import subprocess
import sys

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


def eager(input, linear_weight, target, linear_bias=None, weight=None, softcap=None, **options):
    logits = F.linear(input, linear_weight, linear_bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(logits, target, None if weight is None else weight.to(logits.dtype), **options)


def problem(device, dtype=torch.float32, rows=21, classes=CLASSES, width=24):
    shapes = {"input": (rows, width), "linear_weight": (classes, width), "linear_bias": (classes,)}
    inputs = {name: (0.5 * torch.randn(shape)).to(device, dtype).requires_grad_() for name, shape in shapes.items()}
    target = torch.randint(classes, (rows,), device=device)
    target[::5] = -100
    return inputs, target


def faults(inputs, grad=None, **options):
    def run(function, tensors):
        shape = () if options.get("reduction") != "none" else options["target"].shape
        upstream = torch.ones(shape, device=tensors["input"].device) if grad is None else grad
        return accuracy.evaluate(lambda **given: function(**given, **options), tensors, [upstream])

    wide = {name: tensor.detach().double().requires_grad_() for name, tensor in inputs.items()}
    return accuracy.Judge(run(eager, wide), run(eager, inputs)).assess(run(fw.linear_cross_entropy, inputs))[1]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss_chunks, "_chunk_rows", lambda rows, classes, on_gpu: 8)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_smoothing": 0.2},
        {"weight": True},
        {"softcap": 3.0},
        {"weight": True, "label_smoothing": 0.3, "softcap": 2.0},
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
def test_any_vocabulary(classes, backend):
    inputs, target = problem(backend.device, rows=6, classes=classes, width=8)
    target[1], target[2] = 0, classes - 1
    assert faults(inputs, target=target) == []


def test_a_class_may_be_the_ignored_one_and_logits_may_be_masked(backend):
    inputs, target = problem(backend.device)
    inputs["linear_bias"].data[40:] = -torch.inf
    assert faults(inputs, target=target.clamp(0, 39), ignore_index=0) == []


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
    monkeypatch.setattr(loss_chunks, "_chunk_rows", lambda rows, classes, on_gpu: 2)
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
            loss_chunks.linear_loss_fwd(reference, *inputs.values(), target, None, -100, 0.0, None, True, [True] * 3)
        peaks.append(counted.peak)
    assert peaks[1] < 1.02 * peaks[0]


def test_probabilities_and_extra_dimensions_take_the_formula():
    inputs, _ = problem("cpu")
    probabilities = torch.rand(21, CLASSES).softmax(1)
    assert faults(inputs, target=probabilities, label_smoothing=0.1) == []
    x, weight, target = torch.randn(5, 8), torch.randn(7, 3, 8), torch.randint(7, (5, 3))
    expected = F.cross_entropy(torch.einsum("nd,ckd->nck", x, weight), target, reduction="none")
    torch.testing.assert_close(fw.linear_cross_entropy(x, weight, target, reduction="none"), expected)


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
        (TypeError, "ignore_index", 1.5),
    ],
)
def test_bad_arguments(error, name, value):
    inputs, target = problem("cpu")
    with pytest.raises(error, match=f"^{name} must .*got "):
        fw.linear_cross_entropy(**inputs | {"target": target, name: value})
