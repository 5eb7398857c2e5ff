"""Patched blocks under `torch.compile`, and whole steps in a CUDA graph or over a long run."""

import copy
import gc
import os

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import fusewire as fw
from tests.support import models


def blocks_of(model):
    return model.transformer.h if hasattr(model, "transformer") else model.model.layers


@pytest.mark.parametrize(
    ("family", "precision", "dynamic"),
    [
        ("llama", None, False),
        ("llama", None, True),
        ("gpt2", None, False),
        ("gpt2", None, True),
        ("llama", "int8", False),
    ],
)
@pytest.mark.slow(when=lambda dynamic: dynamic and not torch.cuda.is_available())
def test_blocks_compile_without_a_graph_break(family, precision, dynamic, fastest):
    model = models.language_model(family, use_cache=False).to(fastest.device)
    eager = copy.deepcopy(fw.patch(model, precision=precision, quantize_small=True))
    torch.compiler.reset()
    for block in blocks_of(model):
        block.compile(fullgraph=True, dynamic=dynamic, backend="inductor" if fastest.device == "cuda" else "aot_eager")
    for index, length in enumerate((9, 13) if dynamic else (9,)):
        ids = torch.randint(99, (3, length), device=fastest.device)
        batch = {"input_ids": ids, "labels": ids}
        with fastest.proves_kernels_ran(8), torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = models.loss_and_gradients(model, batch)
        tolerance = {"rtol": 1e-2, "atol": 1e-3} if precision else {"rtol": 1e-4, "atol": 2e-6}
        torch.testing.assert_close(found, models.loss_and_gradients(eager, batch), **tolerance)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_one_compilation_serves_every_block(family):
    """Otherwise a ninth block would pass torch's limit on recompiling."""
    model, graphs = fw.patch(models.language_model(family, use_cache=False)), []
    torch.compiler.reset()
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))

    def record(graph, _):
        graphs.append(graph)
        return graph

    for block in blocks:
        block.compile(fullgraph=True, backend=record)
    model(**models.tokens())
    assert len(blocks) > len(graphs) == 1
    assert "fusewire" in graphs[0].code or fw.explain(model).backends["cpu"].startswith("the reference")


def backward_graph_of_a_block(model, blocks, batch):
    """Compiles the blocks and checks their gradients. Returns the operations of a block's backward pass."""
    expected, graphs = models.loss_and_gradients(model, batch), []

    def record(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph)

    torch.compiler.reset()
    fw.patch(model)
    for block in blocks:
        block.compile(
            fullgraph=True, backend=aot_autograd(fw_compiler=lambda g, _: make_boxed_func(g), bw_compiler=record)
        )
    torch.testing.assert_close(models.loss_and_gradients(model, batch), expected, rtol=1e-4, atol=2e-5)
    return list(graphs[0].graph.nodes)


@pytest.mark.parametrize(("family", "frozen"), [("llama", True), ("gpt2", False)])
@pytest.mark.slow(when=lambda family: family != "llama")
def test_compiled_norms_add_the_residuals_gradient_themselves(family, frozen, fastest):
    if fastest.name == "reference":
        pytest.skip("needs kernels")
    model = models.language_model(family, use_cache=False).to(fastest.device)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (frozen and ("norm" in name or "ln_" in name)))
    nodes = backward_graph_of_a_block(model, blocks_of(model), models.tokens(fastest.device))
    norms = [node for node in nodes if node.target is torch.ops.fusewire.norm_backward.default]
    assert [norm.args[3] is not None for norm in norms] == [True, True]
    assert not any("zeros" in str(node.target) for node in nodes)


class Residual(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.first, self.second, self.layer = torch.nn.LayerNorm(16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 16)

    def forward(self, x):
        x = x * 1
        y = self.layer(self.first(x.clone() if self.case == "changed" else x))
        if self.case == "hook":
            x.register_hook(torch.neg)
        if self.case == "changed":
            x.mul_(2)
        stream = y if self.case == "no residual" else x
        branch = self.layer(x) if self.case == "norm unused" else y
        total = stream + branch
        return self.second(total) * x


@pytest.mark.parametrize("case", ["plain", "hook", "no residual", "norm unused", "changed"])
def test_a_compiled_residual_has_the_right_gradient(case, fastest):
    plain = models.disturbed(Residual(case)).to(fastest.device)
    patched = fw.patch(copy.deepcopy(plain))
    assert "add + norm" in fw.explain(patched).fused[""]
    torch.compiler.reset()
    patched.compile(backend="aot_eager", fullgraph=True)
    x = torch.randn(5, 2, 16, device=fastest.device, requires_grad=True)

    def gradients(module):
        return torch.autograd.grad(module(x.transpose(0, 1)).square().sum(), [x, module.layer.weight])

    torch.testing.assert_close(gradients(patched), gradients(plain), rtol=1e-4, atol=1e-3)


def trainer(family, precision, **config):
    torch.manual_seed(0)
    model = models.language_model(family, use_cache=False, **config).cuda()
    fw.patch(model, precision=precision, quantize_small=True)
    optimizer, scaler = fw.optim.AdamW(model.parameters(), 1e-3, max_grad_norm=1.0), fw.amp.GradScaler(init_scale=256.0)

    def step(ids):
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            loss = model(input_ids=ids, labels=ids).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "precision"), [("llama", None), ("gpt2", None), ("llama", "fp8-all")])
def test_a_whole_step_replays_in_a_cuda_graph(family, precision, triton_backend, monkeypatch):
    batches = torch.randint(20, (6, 4, 16), device="cuda")
    expected = torch.stack(list(map(trainer(family, precision), batches)))

    step, ids, stream, graph = (
        trainer(family, precision),
        batches[0].clone(),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        found = [step(ids)]
    attention, could_use_cudnn = torch.nn.functional.scaled_dot_product_attention, []

    def watched(*args, **kwargs):
        could_use_cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    with torch.cuda.graph(graph, stream=stream):
        loss = step(ids)
    # The steps before did without cuDNN, and it cannot start during a capture.
    assert could_use_cudnn == [False, False]
    for batch in batches[1:]:
        ids.copy_(batch)
        graph.replay()
        found.append(loss.clone())
    assert expected[-1] < expected[0] - 0.05
    torch.testing.assert_close(torch.stack(found), expected, rtol=1e-3, atol=0)


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.gpu
@pytest.mark.needs("fp8")
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
def test_memory_stays_flat_over_2000_steps_of_varying_lengths():
    # cuDNN's attention would keep a plan for each length.
    step, sizes = trainer("llama", "fp8-all", attn_implementation="eager"), {}
    gc.collect()
    gc.disable()  # Nothing may have to wait for the collector.
    try:
        for index in range(2001):
            step(torch.randint(99, (2, 640 if index in (0, 200, 700, 2000) else 16 + index * 37 % 601), device="cuda"))
            if index in (200, 700, 2000):  # Only now and then, since asking leaves garbage of its own.
                sizes[index] = torch.cuda.memory_allocated(), resident_bytes()
    finally:
        gc.enable()
    print(sizes)
    assert sizes[2000][0] - sizes[200][0] < 2**18
    # cuBLAS remembers its choice for each shape, and by step 700 has met them all.
    assert sizes[2000][1] - sizes[700][1] < 2**23
