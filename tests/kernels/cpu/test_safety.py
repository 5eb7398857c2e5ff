"""The kernels beside other threads and processes, and on tensors that have changed behind their backs."""

import concurrent.futures
import sys
import threading

import pytest
import torch

import fusewire as fw
from fusewire.bench import accuracy
from fusewire.runtime import native
from tests.support.contract import SHAPE, SPECS, assert_same_bits, every_spec, grads_for
from tests.support.threads import threads


def test_other_python_threads_run_meanwhile(cpu_backend):
    x, y, go, ran = torch.ones(2**22), torch.empty(2**22), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # From here on, this thread loses the GIL only where it lets go of it.
    try:
        go.set()
        for _ in range(2000):
            if not ran:
                native.kernels.activate("gelu", x, None, None, y, None, None, None, 1)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_several_python_threads_get_the_same_bits(cpu_backend):
    cases = []
    for name in ("layer_norm", "add_rms_norm", "poly_norm", "swiglu"):
        inputs = SPECS[name].build((500, 100), torch.float32, "cpu")
        cases.append((SPECS[name].fused, inputs, grads_for(SPECS[name], inputs)))
    with threads(2), concurrent.futures.ThreadPoolExecutor(4) as pool:
        expected = [accuracy.evaluate(*case) for case in cases]
        found = list(pool.map(lambda case: accuracy.evaluate(*case), cases * 8))
    for results, wanted in zip(found, expected * 8, strict=True):
        assert_same_bits(results, wanted)


def _normalised(batch):
    return fw.layer_norm(batch[0], 300), len(native.kernels._launches)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_in_forked_dataloader_workers(cpu_backend):
    items = list(torch.randn(2, 400, 300))
    with threads(2):  # The parent has a pool of threads, which the workers inherit dead.
        expected = [_normalised([item])[0] for item in items]
        loader = torch.utils.data.DataLoader(
            items, num_workers=1, collate_fn=_normalised, multiprocessing_context="fork", timeout=60
        )
        found, launches = zip(*loader, strict=True)
    assert launches == (3, 4)
    assert all(map(torch.equal, found, expected))


def _shrink(tensor):
    tensor.data = tensor.data.flatten()[:1].clone()


def _free(tensor):
    tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize("name", ["layer_norm", "poly_norm.gated", "swiglu"])
@pytest.mark.parametrize("spoil", [_shrink, _free])
def test_a_saved_tensor_that_has_lost_its_memory(name, spoil, cpu_backend):
    spec = SPECS[name]
    for spoiled in spec.inputs(SHAPE).keys() - {"bias"}:
        inputs = spec.build(SHAPE, torch.float32, "cpu")
        total = spec.fused(**inputs).sum()
        spoil(inputs[spoiled])
        with pytest.raises((ValueError, RuntimeError), match="must "):
            total.backward()


@pytest.mark.parametrize("start", [0, 64])
def test_a_view_of_freed_memory(start, cpu_backend):
    x = torch.ones(128)[start:][:64]
    _free(x)
    with pytest.raises(ValueError, match="input must have its memory on the CPU, got a tensor that was freed"):
        fw.rms_norm(x, 64)


def test_a_failed_step_changes_nothing(cpu_backend):
    params = [torch.ones(50_000, requires_grad=True) for _ in range(2)]
    optimizer = fw.optim.AdamW(params)
    for param in params:
        param.grad = torch.ones_like(param)
    _free(params[1].grad)
    with pytest.raises(ValueError, match="must have its memory on the CPU"):
        optimizer.step()
    assert params[0].eq(1).all()
    assert optimizer.state[params[0]]["step"] == 0


@every_spec
def test_another_default_device_and_dtype(spec, cpu_backend):
    inputs = spec.build(SHAPE, torch.float32, "cpu")
    grads = grads_for(spec, inputs)
    expected = accuracy.evaluate(spec.fused, inputs, grads)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            found = accuracy.evaluate(spec.fused, inputs, grads)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(found, expected)
