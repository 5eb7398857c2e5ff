import pytest
import torch
from torch import nn

import fusewire as fw
from fusewire.bench.models import EagerPolyNorm
from tests.support.models import disturbed


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda: fw.nn.LayerNorm(8), lambda: nn.LayerNorm(8)),
        (lambda: fw.nn.LayerNorm((3, 8), 0.1, bias=False), lambda: nn.LayerNorm((3, 8), 0.1, bias=False)),
        (lambda: fw.nn.RMSNorm(8), lambda: nn.RMSNorm(8)),
        (fw.nn.PolyNorm, EagerPolyNorm),
    ],
)
def test_modules_start_alike_and_share_state_dicts(ours, theirs, backend):
    ours, theirs = ours().to(backend.device), theirs().to(backend.device)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    ours.load_state_dict(disturbed(theirs).state_dict())
    x = torch.randn(2, 3, 8, device=backend.device)
    with backend.proves_kernels_ran():
        torch.testing.assert_close(ours(x), theirs(x))


def test_layer_norm_over_channels():
    x = torch.randn(2, 8, 3)
    torch.testing.assert_close(fw.nn.LayerNorm(8, axis=1)(x), nn.LayerNorm(8)(x.mT).mT)
