"""Stand-ins for CUDA graphs and FlashAttention, so that a machine without a GPU tests the code around them."""

import functools
import itertools

import torch
import torch.nn.functional as F

from fusewire.patching import rewrite
from fusewire.plan import attention_step, limits
from fusewire.runtime import capture, graphs, memory


def _scores(q, k, bounds, causal, scale, window_size_left, window_size_right):
    token = torch.arange(len(q))
    sequence, ahead = torch.bucketize(token, bounds, right=True), token - token[:, None]
    mask = (sequence == sequence[:, None]) & (ahead >= -(window_size_left or len(q)))
    mask &= ahead <= (0 if causal else window_size_right or len(q))
    products = torch.einsum("qhw,khw->hqk", q.float(), k.float().repeat_interleave(q.shape[1] // k.shape[1], 1))
    return (products * scale).where(mask, -torch.inf)


def _attention(scores, log_sums, v, p, seed):
    with torch.random.fork_rng([]):
        torch.manual_seed(int(seed))
        weights = F.dropout((scores - log_sums[..., None]).exp(), p)
    values = v.float().repeat_interleave(len(scores) // v.shape[1], 1)
    return torch.einsum("hqk,khw->qhw", weights, values).to(v.dtype).contiguous()


def _forward(q, k, v, bounds, _, longest, __, p, causal, debug, **options):
    assert bounds[-1] == len(q)
    assert bounds.diff().max() <= longest
    assert longest > 1, "FlashAttention would take this for a step of decoding"
    assert q.shape[2] == v.shape[2]
    seed, scores = torch.randint(2**31, (1,)) if p else torch.zeros(1), _scores(q, k, bounds, causal, **options)
    log_sums = scores.logsumexp(2)
    return _attention(scores, log_sums, v, p, seed), log_sums.detach(), seed, torch.zeros(()), None


def _backward(dy, q, k, v, y, log_sums, bounds, _, longest, __, p, causal, seed, unused, **options):
    """As the real one, it takes the weights from the log-sums that it is given."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        scores = _scores(*leaves[:2], bounds, causal, **options)
        total = (scores - log_sums[..., None]).exp().sum(2)
        again = _attention(scores, log_sums + (total - total.detach()), leaves[2], p, seed)
    torch.testing.assert_close(again, y)
    return torch.autograd.grad(again, leaves, dy)


class Pool:
    """A replay runs the passes as they were captured, on the memory that the weights had then.

    As in a real pool, it ruins what any other capture has left there: its results, and the activations of its forward.
    """

    def __init__(self, device):
        self.device, self.nbytes, self._memory, self._running = device, 0, [], None

    def capture(self, passes, count, inputs, weights, expected_bytes, has_other_sizes):
        own, addressed = [x.clone() for x in inputs], [weight.data for weight in weights]
        with torch.random.fork_rng([]):
            found = list(itertools.islice(passes(own, addressed), count))
        results = [[y if y is None else y.clone() for y in each] for each in found]
        self._memory += [y for each in results for y in each if y is not None]
        self.nbytes = max(self.nbytes, expected_bytes)

        def replay(number):
            if number == 0:
                self._running = own, enumerate(passes(own, addressed))
            turn, values = next(self._running[1])
            assert self._running[0] is own, "another capture has overwritten these activations"
            assert turn == number, "an earlier replay has overwritten these activations"
            for tensor in self._memory:
                tensor.fill_(torch.nan)
            for result, value in zip(results[number], values, strict=True):
                result is None or result.copy_(value)

        return capture.Capture(own, [capture.Graph(functools.partial(replay, n), y) for n, y in enumerate(results)])


def emulate(monkeypatch):
    monkeypatch.setattr(rewrite, "_plans", functools.cache(lambda forward, kind: []))  # They remember `has_flash`.
    monkeypatch.setattr(attention_step, "has_flash", lambda *arguments: True)
    monkeypatch.setattr(attention_step, "_flash_forward", _forward)
    monkeypatch.setattr(attention_step, "_flash_backward", _backward)
    monkeypatch.setattr(limits, "limits_of", lambda *arguments: limits.Limits(10_000, 10_000))
    monkeypatch.setattr(limits, "can_decode", lambda weight: True)
    monkeypatch.setattr(capture, "Pool", Pool)
    monkeypatch.setattr(capture, "stream_of", lambda device: None)
    monkeypatch.setattr(capture, "why_impossible", lambda: None)
    monkeypatch.setattr(memory, "capacity", lambda device: 2**36)
    monkeypatch.setattr(memory, "peak_bytes", lambda device: 0)
    monkeypatch.setattr(graphs, "_all_graphs", set)
