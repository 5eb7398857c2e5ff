"""Time forward and backward of a patched model on a full batch, and on one that is three quarters padding."""

import statistics
import time

import torch
from torch import Tensor, nn

import fusewire as fw
from fusewire.bench import models

LENGTHS = (256, 96, 48, 32, 32, 16, 16, 16)
_WARMUP, _REPEATS = 2, 15


def milliseconds(model: nn.Module, ids: Tensor, mask: Tensor) -> float:
    model.zero_grad()
    start = time.perf_counter()
    model(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100)).loss.backward()
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    model = fw.patch(models.build(models.PRESETS["tiny"], torch.device("cpu")))
    padded = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    ids, masks = torch.randint(model.config.vocab_size, padded.shape), (torch.ones_like(padded), padded)
    runs = [[milliseconds(model, ids, mask) for mask in masks] for _ in range(_WARMUP + _REPEATS)][_WARMUP:]
    full, short = map(statistics.median, zip(*runs, strict=True))
    print(f"full {full:.1f} ms; {fw.explain(model).last_step['unpad']}: {short:.1f} ms, {short / full:.2f} of it")


if __name__ == "__main__":
    main()
