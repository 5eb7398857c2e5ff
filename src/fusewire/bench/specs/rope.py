"""Rotary embeddings for the contract tests and the benchmarks."""

import torch
from torch import Tensor

from fusewire.bench.spec import Input, Shape, Spec
from fusewire.ops.rope import rope


def _inputs(shape: Shape) -> dict[str, Input]:
    # The first dimension is never the tables', since the truth is worked out in slices of it.
    table = Input((shape[-2] if len(shape) > 2 else 1, shape[-1] // 2 * 2), parameter=True, uniform=True, fixed=True)
    keys = (shape[0], -(-shape[1] // 4), *shape[2:]) if len(shape) == 4 else shape
    return {"q": Input(shape), "k": Input(keys), "cos": table, "sin": table}


def _eager(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    width = cos.shape[-1]

    def rotated(x: Tensor) -> Tensor:
        part = x[..., :width]
        turned = torch.cat((-part[..., width // 2 :], part[..., : width // 2]), -1)
        part = (part * cos + turned * sin).to(x.dtype).view(part.shape)
        return part if width == x.shape[-1] else torch.cat((part, x[..., width:]), -1)

    return rotated(q), rotated(k)


SPECS = [Spec("rope", rope, _eager, _inputs, ((8, 32, 2048, 64), (4, 32, 4096, 128)))]
