"""`fusewire info`."""

import torch

from fusewire.bench import machine
from fusewire.bench.reports.tables import Table
from fusewire.cli import display
from fusewire.kernels import cuda
from fusewire.runtime import backends


def info() -> None:
    """Show devices, versions, the active back ends, and why one is missing."""
    versions = [[name, version or "not installed"] for name, version in machine.versions().items()]
    display.show(Table("Versions", ["package", "version"], versions, []))

    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (torch.device("cpu"), *gpus):
        print(f"{device} ({machine.device_name(device)}) uses {backends.describe(device.type, device.index or 0)}")
        if device.type == "cuda" and backends.describe("cuda", device.index).startswith("the triton"):
            reason = cuda.problem(device.index)
            print("  Its GEMM is Hopper's" if reason is None else f"  Its GEMM is Triton's, not Hopper's: {reason}")
    if not gpus:
        cause = "torch sees no GPU" if torch.version.cuda or torch.version.hip else "this is a CPU build of torch"
        print(f"The triton back end is not active: {cause}")
