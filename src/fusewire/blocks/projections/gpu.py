"""The projections on Triton."""

import functools

from fusewire.blocks.projections import steps
from fusewire.ops.linear import gpu_toolkit

forward = functools.partial(steps.forward, gpu_toolkit)
backward = functools.partial(steps.backward, gpu_toolkit)
