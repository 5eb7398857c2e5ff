"""Linear layers on the CPU."""

import functools

from fusewire.ops.linear import cpu_toolkit as toolkit
from fusewire.ops.linear import steps

forward = functools.partial(steps.forward, toolkit)
backward = functools.partial(steps.backward, toolkit)
