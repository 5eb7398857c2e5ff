"""Moving rows between a padded batch and a packed one."""

import torch
from torch import Tensor


def gather_rows(x: Tensor, index: Tensor, out: Tensor) -> Tensor:
    rows = out.view(len(index), -1)
    torch.index_select(x.reshape(-1, rows.shape[1]), 0, index.clamp(min=0), out=rows)
    rows.index_fill_(0, (index < 0).nonzero()[:, 0], 0) if x.is_cpu else rows.masked_fill_(index[:, None] < 0, 0)
    return out
