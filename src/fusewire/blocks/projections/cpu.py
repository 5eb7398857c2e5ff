"""The projections on the CPU."""

import functools

from fusewire.blocks.projections import steps
from fusewire.ops.linear import cpu_toolkit

forward = functools.partial(steps.forward, cpu_toolkit)
backward = functools.partial(steps.backward, cpu_toolkit)
