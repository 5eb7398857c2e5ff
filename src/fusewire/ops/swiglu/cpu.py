"""SwiGLU's activation on the C++ kernels."""

import functools

from fusewire.ops.linear import cpu_toolkit
from fusewire.ops.swiglu import steps

forward = functools.partial(steps.forward, cpu_toolkit)
backward = functools.partial(steps.backward, cpu_toolkit)
