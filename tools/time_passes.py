"""Time forward and backward alone, eager and patched without graphs, where the host is the limit."""

import copy
import dataclasses
import statistics
import time

import torch
from torch import Tensor, nn

import fusewire as fw
from fusewire.bench import models
from fusewire.bench.timing import synchronize

_NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 12, "num_attention_heads": 4}
ON_CPU = models.Recipe("a 12-layer Llama of width 64", "llama", 1, 4, _NARROW | {"vocab_size": 256})
ON_GPU = dataclasses.replace(models.PRESETS["llama-1b"], batch_size=1, length=512)
_WARMUP, _REPEATS = 5, 100


def both_passes(model: nn.Module, ids: Tensor) -> tuple[float, float]:
    """The milliseconds and the loss."""
    model.zero_grad()
    synchronize(ids.device)
    start = time.perf_counter()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    synchronize(ids.device)
    return 1e3 * (time.perf_counter() - start), loss.item()


def main() -> None:
    device, recipe = (torch.device("cuda"), ON_GPU) if torch.cuda.is_available() else (torch.device("cpu"), ON_CPU)
    eager = models.build(recipe, device)
    patched = fw.patch(copy.deepcopy(eager), graphs=False)
    ids = torch.randint(eager.config.vocab_size, (recipe.batch_size, recipe.length), device=device)
    # They take turns, so that a change in the host's speed meets both.
    runs = [(both_passes(eager, ids), both_passes(patched, ids)) for _ in range(_WARMUP + _REPEATS)][_WARMUP:]
    torch.testing.assert_close(runs[0][1][1], runs[0][0][1], rtol=1e-3, atol=0)
    theirs, ours = (statistics.median(ms for ms, _ in side) for side in zip(*runs, strict=True))
    case = f"{recipe.name}, {recipe.batch_size}x{recipe.length} on {device.type}"
    print(
        f"{case}: eager {theirs:.2f} ms, fusewire {ours:.2f} ms: {ours / theirs:.2f} of its time, {theirs / ours:.2f}x"
    )


if __name__ == "__main__":
    main()
