"""Whether Hopper's GEMM can run."""

import functools
import warnings

import torch
from torch import Tensor

from fusewire.kernels.cuda.configs import MOST_ROWS
from fusewire.runtime import devices, driver, nvrtc
from fusewire.runtime.backends import INTERPRETING

_PROBE = 'extern "C" __global__ __cluster_dims__(2, 1, 1) void probe() { asm("wgmma.fence.sync.aligned;"); }'
_OTHER_GPU = "it is written for compute capability 9.0"
_LEAST_SHARE = 0.92


@functools.cache
def problem(device: int) -> str | None:
    """Why it cannot on this GPU, or None."""
    if device < 0 or INTERPRETING or devices.gpu(device).capability != 90:
        return _OTHER_GPU
    try:
        driver.load(nvrtc.build(_PROBE, {}), "probe", device, 0)
    except Exception as error:  # The bindings, their loader and the driver each raise their own types.
        reason = f"NVRTC, which comes with torch's CUDA wheels, does not work: {str(error)[:200]}"
        warnings.warn(f"fusewire uses its slower Triton GEMM, because {reason}", RuntimeWarning, stacklevel=2)
        return reason
    return None


def serves(x: Tensor, dtype: torch.dtype, *widths: int) -> bool:
    """Whether it takes these rows, where results are in `dtype` and the problem's other matrices have these widths.

    The row count plays no part, so that a new one never compiles anything.
    """
    if dtype.itemsize != 2 or not 0 < x.shape[0] <= MOST_ROWS or problem(x.get_device()) is not None:
        return False
    return all(width and width % 8 == 0 for width in (x.shape[1], *widths))


def fills_waves(x: Tensor, m: int, n: int) -> bool:
    """Whether little of the time for an [m, n] result goes to padding and to the last wave of tiles."""
    pairs, clusters = -(-m // 256) * -(-n // 192), devices.gpu(x.get_device()).processors // 2
    return m * n >= _LEAST_SHARE * -(-pairs // clusters) * clusters * 256 * 192
