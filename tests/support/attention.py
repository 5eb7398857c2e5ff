"""Attention's formula, with every score in memory."""

import torch


def by_formula(q, k, v, mask, scale, cap=None, sinks=None):
    """Over [batch, length, heads, width], as transformers' eager attention rounds it. `mask` marks what is seen."""
    k, v = [x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v)]
    scores = torch.einsum("bqhw,bkhw->bhqk", q, k) * scale
    scores = scores if cap is None else cap * torch.tanh(scores / cap)
    scores = scores.to(torch.promote_types(q.dtype, torch.float32)).masked_fill(~mask, -1e30)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.to(total.dtype)[:, None, None])
    return torch.einsum("bhqk,bkhw->bqhw", ((scores - total).exp() * mask).to(v.dtype), v)
