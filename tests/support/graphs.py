"""Stand-ins for CUDA graphs and FlashAttention, so that a machine without a GPU tests the code around them."""

import functools
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from fusewire.patching.rewrite import packed
from fusewire.plan import attention_step, replay
from fusewire.runtime import graphs


def _attention(q, k, v, bounds, p, causal, seed, scale, window_size_left, window_size_right):
    token = torch.arange(len(q))
    sequence, ahead = torch.bucketize(token, bounds, right=True), token - token[:, None]
    mask = (sequence == sequence[:, None]) & (ahead >= -(window_size_left or len(q)))
    mask &= ahead <= (0 if causal else window_size_right or len(q))
    with torch.random.fork_rng([]):
        torch.manual_seed(int(seed))
        heads = [x.transpose(0, 1)[None] for x in (q, k, v)]
        return (
            F.scaled_dot_product_attention(*heads, mask, p, scale=scale, enable_gqa=True)[0]
            .transpose(0, 1)
            .contiguous()
        )


def _forward(q, k, v, bounds, _, longest, __, p, causal, debug, **options):
    assert bounds[-1] == len(q)
    assert bounds.diff().max() <= longest
    seed = torch.randint(2**31, (1,)) if p else torch.zeros(1)
    return _attention(q, k, v, bounds, p, causal, seed, **options), torch.zeros(3), seed, torch.zeros(()), None


def _backward(dy, q, k, v, y, sums, bounds, _, longest, __, p, causal, seed, unused, **options):
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        again = _attention(*leaves, bounds, p, causal, seed, **options)
    torch.testing.assert_close(again, y)
    return torch.autograd.grad(again, leaves, dy)


def _capture(function, inputs, pool):
    """A replay calls the function as it was at capture. Like one in a shared pool, it ruins every graph's outputs."""
    own = [tensor.clone() for tensor in inputs]
    with torch.random.fork_rng([]):
        outputs, note = function(*own)
    outputs = [tensor.clone() for tensor in outputs]
    pool += outputs

    def replay():
        for tensor in pool:
            tensor.fill_(-1 if not tensor.is_floating_point() else torch.nan)
        torch._foreach_copy_(outputs, list(function(*own)[0]))

    return graphs._Graph(SimpleNamespace(replay=replay), own, outputs, note)


def emulate(monkeypatch):
    monkeypatch.setattr(packed, "_plans", functools.cache(lambda forward, kind: []))  # They remember `has_flash`.
    monkeypatch.setattr(attention_step, "has_flash", lambda *arguments: True)
    monkeypatch.setattr(attention_step, "_flash_forward", _forward)
    monkeypatch.setattr(attention_step, "_flash_backward", _backward)
    monkeypatch.setattr(replay, "most_tokens", lambda *arguments: 10_000)
    monkeypatch.setattr(graphs, "_capture", _capture)
    monkeypatch.setattr(graphs, "_current_stream", lambda device: None)
    monkeypatch.setattr(graphs, "_all_graphs", set)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", list)
