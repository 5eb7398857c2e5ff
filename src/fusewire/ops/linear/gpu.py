"""Linear layers on Triton."""

import functools

from fusewire.ops.linear import gpu_toolkit as toolkit
from fusewire.ops.linear import steps

forward = functools.partial(steps.forward, toolkit)
backward = functools.partial(steps.backward, toolkit)
