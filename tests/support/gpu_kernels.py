"""The GPU kernels that the source has, and those that a process launches."""

import re
from pathlib import Path

import fusewire.kernels
from fusewire.kernels.cuda import launch as hopper
from fusewire.kernels.cuda.configs import Problem
from fusewire.runtime import warmup

_SOURCE = Path(fusewire.kernels.__file__).parent
_SWITCHES = [name for name, kind in Problem.__annotations__.items() if kind is bool]
# The starts of the names of kernels that only some GPUs launch.
_SERVED_BY = {
    ("hopper.",): lambda gpu: gpu.capability == 90,
    ("triton.attention.", "triton.decoding."): lambda gpu: gpu.capability >= 80,
    ("triton.gemm.grouped._zero_if_unused",): lambda gpu: gpu.capability in (90, 100),
    ("triton.rowwise.channel_kernels.held_backward",): lambda gpu: gpu.shared_memory > 200_000,
    (
        "triton.quantize.balancing.",
        "triton.gemm.grouped_kernels.largest_pairs",
        "triton.gemm.grouped_kernels.balanced_tiles",
    ): lambda gpu: gpu.capability >= 89,
    (
        "triton.gemm.",
        "triton.delta_rule.",
        "triton.quantize.kernels.largest",
        "triton.quantize.four_bit_kernels.largest_scales",
        "triton.quantize.four_bit_kernels.expand_transposed",
    ): lambda gpu: gpu.has_fast_dot,
}


def in_source():
    """Each Triton kernel, and each formula, activation and switch of Hopper's GEMM."""
    names = {f"hopper.{switch}" for switch in _SWITCHES}
    for path in _SOURCE.rglob("*.py"):
        module = ".".join(path.relative_to(_SOURCE).with_suffix("").parts)
        names |= {f"{module}.{name}" for name in re.findall(r"^@kernel\ndef (\w+)", path.read_text("utf-8"), re.M)}
    formulas = (_SOURCE / "cuda" / "csrc" / "formulas.cuh").read_text("utf-8")
    return names | {f"hopper.{name}" for name in re.findall(r"(?:Results|Activation) (\w+)\(\w+ \w+\)", formulas)}


def served_by(gpu):
    others = tuple(start for starts, serves in _SERVED_BY.items() if not serves(gpu) for start in starts)
    return {name for name in in_source() if not name.startswith(others)}


def watch(report, monkeypatch):
    """Calls `report` with the name of what is launched. A rehearsal or an empty grid launches nothing."""
    from fusewire.runtime.launch import Launch

    start, plan = Launch.__call__, hopper._plan

    def watched_start(launch, device, programs, *arguments):
        start(launch, device, programs, *arguments)
        if programs and not warmup.rehearsal.is_on:
            function = launch.kernel.fn
            report(f"{function.__module__.removeprefix('fusewire.kernels.')}.{function.__name__}")

    def watched_plan(problem, *sizes):
        if not warmup.rehearsal.is_on:
            for name in (problem.formula, problem.activation, *(s for s in _SWITCHES if getattr(problem, s))):
                report(f"hopper.{name}")
        return plan(problem, *sizes)

    monkeypatch.setattr(Launch, "__call__", watched_start)
    monkeypatch.setattr(hopper, "_plan", watched_plan)
