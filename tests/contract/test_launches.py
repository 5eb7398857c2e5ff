"""Every operator's Triton launches: what they compile, where they run, and how far they index."""

import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusewire.bench import accuracy
from fusewire.bench.spec import as_tuple
from fusewire.kernels.cuda import availability
from fusewire.runtime import devices
from tests.support.contract import (
    SHAPE,
    SPECS,
    assert_same_bits,
    assert_within_tolerance,
    every_spec,
    grads_for,
    is_sampled,
)


@pytest.mark.parametrize("target", ["sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"])
@pytest.mark.parametrize("cases", ["sample", "all"])
@pytest.mark.slow(when=lambda target, cases: cases == "all" or target not in ("sm_75", "sm_90"))
def test_compiles_for(target, cases):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"  # As Triton has announced for 3.10.
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.offline", target, cases], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize("name", ["linear_gelu", "gemm_fast_gelu", "gelu_mlp"])
def test_before_ampere_the_library_multiplies(name, triton_backend, monkeypatch):
    monkeypatch.setattr(devices.Gpu, "has_fast_dot", False)
    monkeypatch.setattr(availability, "problem", lambda device: "it is too old")
    assert_within_tolerance(SPECS[name], SPECS[name].build(SHAPE, torch.float16, triton_backend.device), triton_backend)
    assert "gemm" not in {launch.kernel.fn.__name__ for launch in triton_backend.launches}


@every_spec
@pytest.mark.slow(when=lambda spec: not is_sampled(spec))
def test_new_lengths_add_no_plan(spec, triton_backend, monkeypatch):
    # An earlier test's first call would have started the plans for few rows, unseen by this one.
    monkeypatch.setattr("fusewire.kernels.triton.gemm.products._compiled_problems", set())

    def run(length):
        inputs = spec.build((length, 9, 40), torch.float16, triton_backend.device)
        accuracy.evaluate(spec.fused, inputs, grads_for(spec, inputs))
        return {
            (launch, variant)
            for launch in triton_backend.launches
            for variant in getattr(launch, "_compiled", None) or [None]
        }

    known = run(12 if triton_backend.interpreted else 100)
    for length in (1, 2, 16) if triton_backend.interpreted else range(1, 201):
        assert run(length) == known


@pytest.mark.gpu
@every_spec
def test_side_stream_and_graph_capture_without_synchronising(spec, triton_backend):
    inputs = spec.build((64, 24, 40), torch.bfloat16, "cuda")
    grads = grads_for(spec, inputs)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        accuracy.evaluate(spec.fused, inputs, grads)
        torch.cuda.set_sync_debug_mode("error")
        try:
            accuracy.evaluate(spec.fused, inputs, grads)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # A kernel on any other stream would be missing from the replay.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        replayed = accuracy.evaluate(spec.fused, inputs, grads)
    for tensor in inputs.values():
        tensor.data.mul_(1.5).add_(0.1)
    graph.replay()
    assert_same_bits(replayed, accuracy.evaluate(spec.fused, inputs, grads))


@pytest.mark.gpu
@every_spec
def test_as_the_first_cuda_call_of_a_thread(spec, triton_backend):
    inputs = spec.build((64, 24, 64), torch.bfloat16, "cuda")
    # The allocator then has the outputs' memory at hand, and makes no call of its own that would bind a context.
    expected, _ = (as_tuple(spec.fused(**inputs)) for _ in range(2))
    del _
    with ThreadPoolExecutor(1) as pool:
        found = as_tuple(pool.submit(spec.fused, **inputs).result())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_spec
def test_a_gpu_other_than_the_current_one(spec, triton_backend):
    inputs = spec.build(SHAPE, torch.float32, "cuda:0")
    grads = grads_for(spec, inputs)
    moved = {name: tensor.detach().to("cuda:1").requires_grad_() for name, tensor in inputs.items()}
    found = accuracy.evaluate(spec.fused, moved, [grad.to("cuda:1") for grad in grads])
    assert torch.cuda.current_device() == 0
    assert_same_bits(
        {key: value.to("cuda:0") for key, value in found.items()}, accuracy.evaluate(spec.fused, inputs, grads)
    )


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@every_spec
def test_more_than_two_to_the_31_elements(spec, triton_backend):
    if torch.cuda.mem_get_info()[1] < 70 * 2**30:
        pytest.skip("needs 70 GB")
    row = (64, 1024)
    inputs = spec.build((2**31 // math.prod(row) + 3, *row), torch.bfloat16, "cuda", features=1024)
    parameters = spec.parameters
    outputs = as_tuple(spec.fused(**inputs))
    grad = torch.randn_like(outputs[0])
    found = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    leaves = {f"d {name}": tensor for name, tensor in inputs.items() if name not in parameters}
    found |= zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), [grad] * len(outputs)), strict=True)

    last = {n: t.detach() if n in parameters else t.detach()[-4:].requires_grad_() for n, t in inputs.items()}
    if grad.ndim == 0:  # A sum over all the rows says nothing of the last ones, but its gradient does.
        found["output 0"] = spec.fused(**last).detach()
    judge = accuracy.judge_for(spec, last, [grad[-4:] if grad.ndim else grad] * len(outputs))
    faults = judge.assess({key: value[-4:] if value.ndim else value for key, value in found.items()})[1]
    del inputs, outputs, grad, found, leaves, last
    torch.cuda.empty_cache()
    assert faults == []
