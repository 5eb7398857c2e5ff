"""Moving rows between a padded batch and a packed one."""

import torch
from torch import Tensor


def gather_rows(x: Tensor, index: Tensor, out: Tensor) -> Tensor:
    torch.index_select(x, 0, index.clamp(min=0), out=out.view(-1, x.shape[1]))
    out.view(-1, x.shape[1]).masked_fill_(index[:, None] < 0, 0)
    return out
