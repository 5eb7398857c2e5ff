"""SwiGLU's activation on Triton."""

import functools

from fusewire.ops.linear import gpu_toolkit
from fusewire.ops.swiglu import steps

forward = functools.partial(steps.forward, gpu_toolkit)
backward = functools.partial(steps.backward, gpu_toolkit)
