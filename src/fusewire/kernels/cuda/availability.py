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
LEAST_MATRIX, _LEAST_WORK, _LEAST_SHARE = 2**20, 2**34, 0.92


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


def _fills_waves(x: Tensor, rows: int, n: int, tile_n: int) -> bool:
    """Whether little of the processors' time goes to padding and to the last wave. The library has more tile shapes."""
    pairs, clusters = -(-rows // 256) * -(-n // tile_n), devices.gpu(x.get_device()).processors // 2
    return rows * n >= _LEAST_SHARE * -(-pairs // clusters) * clusters * 256 * tile_n


def product_pays(x: Tensor, n: int) -> bool:
    """Whether a bare 16-bit product of these rows is faster than the library's."""
    rows, k = x.shape
    return rows * n * k >= _LEAST_WORK and _fills_waves(x, rows, n, 256 if k > 4096 else 192)


def outer_pays(a: Tensor, n: int) -> bool:
    rows, m = a.shape
    return rows * n * m >= _LEAST_WORK and _fills_waves(a, m, n, 256)
