"""Time SwiGLU's first two products with the gate in their epilogue, against torch's products and a pass over them."""

import torch

from fusewire import kernels
from fusewire.bench import accuracy, timing
from fusewire.kernels import cuda

ROWS, WIDTH, FEATURES = 16384, 2048, 8192


def main() -> None:
    x = torch.randn(ROWS, WIDTH, dtype=torch.bfloat16, device="cuda")
    if (reason := cuda.problem(x.get_device())) is not None:
        raise SystemExit(f"Hopper's GEMM cannot run: {reason}")
    weights = [x.new_empty(FEATURES, WIDTH).normal_(std=WIDTH**-0.5) for _ in range(2)]

    def bare(_: object) -> list[torch.Tensor]:
        return [x @ weight.T for weight in weights]

    def with_a_pass(_: object) -> list[torch.Tensor]:
        gate, up = bare(None)
        return [gate, up, kernels.load("triton").activate("silu", gate, up, None).wide]

    def fused(_: object) -> list[torch.Tensor]:
        cuda.activation("silu", x, weights, x.dtype, outputs := [x.new_empty(ROWS, FEATURES) for _ in range(3)])
        return outputs

    error = max(map(accuracy.relative_error, fused(None), with_a_pass(None)))
    if not error < torch.finfo(x.dtype).eps:
        raise SystemExit(f"the results differ by {error:.1e}")
    times = timing.time_stages({run.__name__: [run] for run in (bare, with_a_pass, fused)}, x.device)
    for name, (found,) in times.items():
        print(f"{name}: {found['us']:.0f} µs, {found['us'] / times['fused'][0]['us']:.2f} of the fused time")


if __name__ == "__main__":
    main()
