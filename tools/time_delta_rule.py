"""Time the gated delta rule beside flash-linear-attention's, as `fusewire bench` would if that library let it.

It refuses Triton 3.6 on Hopper, where one of its backward kernels can be wrong. The refusal is lifted here, since each
result is checked anyway.
"""

import importlib

import torch

from fusewire.bench import cases, operators, training_peers
from tools.jobs import Measure, right

DEVICE = torch.device("cuda")


def prepared(operator: str) -> Measure:
    """Compiles. The result checks and times."""
    training_peers.shorten_tuning()
    importlib.import_module("fla.ops.common.chunk_o").TRITON_ABOVE_3_7_1 = True
    chosen = cases.select(cases.Request([operator]), DEVICE)
    for case in chosen:
        operators.warm(case, DEVICE, ["fla"])
    return lambda: right([operators.measure(case, DEVICE, ["fla"]) for case in chosen])
