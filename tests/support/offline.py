"""Compiling the kernels of any call for a GPU that is not there."""

import contextlib
import functools
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fusewire as fw
from fusewire import kernels
from fusewire.bench.catalog import all_specs
from fusewire.bench.spec import as_tuple
from fusewire.kernels.attention import ScoreRule, tiles_of
from fusewire.kernels.decoding import Movable, ThinLayer
from fusewire.kernels.experts import Gate
from fusewire.kernels.four_bit import Format, FourBitMatrix
from fusewire.kernels.operands import Operand, QuantizedTensor
from fusewire.kernels.triton.gemm import grouped
from fusewire.kernels.triton.quantize import four_bit
from fusewire.ops import moe
from fusewire.runtime import backends, devices
from fusewire.runtime.launch import Launch
from tests.support.gpus import OLDER

# Narrow rows, rows that fill the registers, and rows cut into segments.
SHAPES = (((600, 45, 3), 0, torch.float32), ((3, 8, 16384), 0, torch.bfloat16), ((2, 8, 50257), 0, torch.float16))
# The widest keys that the kernels take in each dtype, and narrow ones.
DELTA_RULE_SHAPES = (
    ((1, 9, 4, 128), 0, torch.bfloat16),
    ((1, 9, 4, 64), 0, torch.float32),
    ((2, 9, 14), 0, torch.float16),
)
SAMPLED = (
    ("layer_norm", "rope", "linear.int8"),
    ("poly_norm.gated", "linear.fp8-all", "gelu_mlp", "linear_cross_entropy"),
)
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), devices.Gpu(80, 108, 32, 163 * 1024)),
    "sm_90": (GPUTarget("cuda", 90, 32), devices.Gpu(90, 132, 32, 227 * 1024, has_descriptors=True)),
    "sm_100": (GPUTarget("cuda", 100, 32), devices.Gpu(100, 148, 32, 227 * 1024, has_descriptors=True)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), devices.Gpu(0, 304, 64, 64 * 1024)),
    "sm_75": (GPUTarget("cuda", 75, 32), OLDER["sm_75"]),
    "sm_89": (GPUTarget("cuda", 89, 32), devices.Gpu(89, 58, 32, 99 * 1024)),
    "sm_86": (GPUTarget("cuda", 86, 32), OLDER["sm_86"]),
    "sm_120": (GPUTarget("cuda", 120, 32), devices.Gpu(120, 170, 32, 99 * 1024, has_descriptors=True)),
    "sm_70": (GPUTarget("cuda", 70, 32), devices.Gpu(70, 80, 32, 96 * 1024)),
}


def _empty_product(a, b, *scales, out_dtype, **options):
    return torch.zeros(len(a), b.shape[1], dtype=out_dtype)


@contextlib.contextmanager
def compiling_for(name):
    """Inside, calls on CPU tensors compile their kernels in place of running them. Yields the compiled kernels.

    Launch plans are cached, so a process serves one target.
    """
    target, gpu = TARGETS[name]
    compiled = []

    def compile_only(launch, device, programs, tensors, *scalars):
        compiled.append(launch.kernel.warmup(*launch.arguments(tensors, scalars), grid=(programs,), **launch.options))

    driver = mock.Mock()
    driver.get_current_target.return_value = target
    driver.get_current_device.return_value = 0
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(Launch, "__call__", compile_only),
        mock.patch.object(devices, "gpu", return_value=gpu),
        # torch's fp8 product is not ours to compile, and does not run on every CPU.
        mock.patch.object(torch, "_scaled_mm", _empty_product),
        mock.patch.object(backends, "why_not", return_value=None),
        backends.backend("triton"),
    ):
        yield compiled


def product_shapes(spec):
    """Sizes that descriptors take, and for single layers also odd ones in float32."""
    return [((32, 512), 1024, torch.bfloat16), ((32, 301), 77, torch.float32)][: 1 + (spec.products == 1)]


def shapes_of(spec, turn):
    """All of an operator's shapes, or with a `turn` one."""
    shapes = [((2, 8, 5, 64), 0, torch.bfloat16), ((3, 5, 7), 0, torch.float32)] if spec.name == "rope" else SHAPES
    shapes = product_shapes(spec) if spec.products else shapes
    if spec.name.startswith("gated_delta_rule"):
        shapes = DELTA_RULE_SHAPES
    return shapes if turn is None else [shapes[turn % len(shapes)]]


def compile_operator(spec, shape, features, dtype):
    outputs = as_tuple(spec.fused(**spec.build(shape, dtype, "cpu", features)))
    torch.autograd.backward(outputs, outputs)


def compile_options():
    x = torch.zeros(600, 1024, dtype=torch.bfloat16, requires_grad=True)
    fw.add_layer_norm(x, x.float(), 1024, dropout_p=0.1)[0].sum().backward()
    fw.layer_norm(x, 1024, return_stats=True)
    fw.layer_norm(x[:9], 1024, x[0]).sum().backward()
    options, copy = (1024, 1, False, 1e-5, 0.0, 0.0, x.dtype, None), QuantizedTensor.empty(x, 600, 1024, torch.int8)
    triton_backend, wide = kernels.load("triton"), x.detach().float()
    triton_backend.norm_fwd(x, x, None, None, None, *options, copies=Operand(x.half(), copy))
    triton_backend.cast_gradient(wide, x.dtype, torch.int8, wide[0])
    triton_backend.add(x, wide)
    triton_backend.cast_all([wide, wide.T, None, wide[0, :7]], x.dtype)
    head, options = x.new_zeros(50257, 8, requires_grad=True), {"label_smoothing": 0.1, "softcap": 30.0}
    fw.linear_cross_entropy(x[:, :8], head, x[:, 0].long(), weight=x.new_ones(50257), **options).backward()
    for dtype in (torch.float16, torch.float32):
        fw.gemm_fast_gelu(torch.zeros(4, 512, dtype=dtype), torch.zeros(512, 512, dtype=dtype))


def compile_unpadding():
    x, triton_backend = torch.zeros(9, 1000, dtype=torch.bfloat16), kernels.load("triton")
    triton_backend.gather_rows(x[None], x[:, 0].int(), torch.empty_like(x))
    triton_backend.dropout_add(x, seed := x[0, :1].long(), 0.1, torch.empty_like(x))
    low_rank = triton_backend.dropped_fprop(x, lora_a := torch.zeros(16, 1000), seed, 0.1, 2.0)
    triton_backend.dropped_dgrad(low_rank, lora_a, seed, 0.1, torch.empty_like(x))
    triton_backend.dropped_wgrad(low_rank, x, seed, 0.1)
    if triton_backend.serves_lora_b(x, lora_a.T):
        triton_backend.lora_b_backward(x, low_rank, lora_a.T, 2.0)
    if triton_backend.has_attention(0, x.dtype, 128, has_flash=True):
        compile_attention(128, None, ScoreRule(0.1))


def compile_attention(width, sinks, rule):
    triton_backend, tiles = kernels.load("triton"), torch.tensor(tiles_of([0, 9]), dtype=torch.int32)
    heads = torch.zeros(9, 2, width, dtype=torch.bfloat16)
    results = triton_backend.attention_fwd(heads, heads, heads, sinks, tiles, rule)
    triton_backend.attention_bwd(heads, heads, heads, heads, sinks, *results, tiles, rule)


def compile_experts():
    x, index = torch.zeros(9, 64, dtype=torch.bfloat16, requires_grad=True), torch.zeros(9, 8, dtype=torch.long)
    weights = x.new_zeros(4, 2 * 2880, 64, requires_grad=True), x.new_zeros(4, 64, 2880), x.new_zeros(4, 2 * 2880)
    moe.mixture(x, index, x[:, :8], *weights, gate=Gate("quick_gelu", True, 7.0, 1.0)).sum().backward()
    if devices.gpu(0).capability >= 89:
        fw.moe_mlp(x, index, x[:, :8], *(w.requires_grad_() for w in weights[:2]), precision="fp8-all").sum().backward()
    grouped._zero(0, 4, (weights[0], index.int()), 64)


def compile_gates_and_states():
    triton_backend, x = kernels.load("triton"), torch.zeros(9, 32, 128, dtype=torch.bfloat16)
    a, weight = x[..., 0], x[0, 0]
    triton_backend.decay_gates_fwd(a, a, a[0], a[0])
    triton_backend.decay_gates_bwd(a, a, a.float(), a, a[0], a[0], [True] * 4)
    triton_backend.gated_norm_fwd(x, x, weight, 1e-6, "silu", x.dtype)
    triton_backend.gated_norm_bwd(x, x, x, weight, 1e-6, "sigmoid", [True] * 3)
    state, cu_seqlens = x[:2, :3], torch.tensor([0, 4, 9], dtype=torch.int32)
    operands = x.new_zeros(128, 4), weight, cu_seqlens, state, "silu"
    triton_backend.conv_fwd(x[:, 0], *operands, True)
    triton_backend.conv_bwd(x[:, 0], x[:, 0], state, *operands, [True] * 4)


def compile_decoding():
    triton_backend, x, cache = kernels.load("triton"), torch.zeros(32, 2048, dtype=torch.bfloat16), Movable("cpu")
    layer = ThinLayer(x.new_zeros(6144, 2048), x.new_zeros(6144), torch.zeros(16, 2048), torch.zeros(6144, 16), 2.0)
    triton_backend.thin_products(x, [layer] * 3, None, None)
    triton_backend.thin_products(x, [layer] * 2, "silu", None)
    for width in (128, 512):
        heads, slots = x.view(32, -1, width), torch.zeros(3, 32, dtype=torch.int32)
        triton_backend.decode_attention(heads, heads[:, :2], heads[:, :2], x[0], cache, slots, ScoreRule(0.1, 9.0))
    triton_backend.decode_conv(x, x.new_zeros(2048, 4), None, cache, "silu")
    triton_backend.decode_delta_rule(*[x.view(32, 16, 128)] * 3, x[:, :16].float(), x[:, :16], cache)


def compile_four_bits():
    triton_backend, scales = kernels.load("triton"), torch.zeros(4096)
    format = Format((512, 1024), "nf4", 64, 256, torch.float16, None)
    matrix = FourBitMatrix(format, torch.zeros(2**18, dtype=torch.uint8), scales.byte(), scales, scales, scales)
    with mock.patch.object(four_bit, "_table", return_value=scales):
        triton_backend.expand(matrix, torch.float16)
        for transposes in (False, True):
            triton_backend.requantize(matrix, torch.float16, torch.int8, transposes)


def compile_modulation():
    triton_backend, x = kernels.load("triton"), torch.zeros(2, 70, 1152, dtype=torch.float16)
    triton_backend.modulated_norm_fwd(x, x[:, 0], x[:, 1], True, 1e-6, x.dtype)
    triton_backend.modulated_norm_bwd(x, x, x[:, 0], x[:, 1], True, 1e-6)


def compile_narrow_fp8():
    """ptxas has crashed on these."""
    for width in (1, 7):
        weight = torch.zeros(56, width, requires_grad=True)
        fw.linear(torch.zeros(9, width), weight, precision="fp8-all").sum().backward()


def compile_update(plain_too):
    x = torch.zeros(600, 1024, dtype=torch.bfloat16, requires_grad=True)
    x.grad = torch.zeros_like(x)
    fw.optim.StableAdamW([x], amsgrad=True, stochastic_rounding=True, max_grad_norm=1.0).step()
    if plain_too:
        fw.optim.AdamW([x]).step()
    scale, steps = torch.ones(1), torch.zeros(1, dtype=torch.int32)
    fw.optim.clip_grad_norm_(x, 1.0)
    fw.amp.update_loss_scaling([x.grad], fw.amp.unscale_and_check([x.grad], scale) > 0, scale, steps, steps)


def main(name, cases="all"):
    """A "sample" takes a few operators, each at one shape. Targets take turns, so that each has half of them."""
    gpu, everything = TARGETS[name][1], cases == "all"
    has_fp8, place = gpu.capability >= 89, list(TARGETS).index(name)
    # Targets that share a half differ in shape, and those with descriptors get the sizes that descriptors take.
    first_turn = 0 if gpu.has_descriptors else 1
    jobs = {
        f"{spec.name} {shape}": functools.partial(compile_operator, spec, shape, features, dtype)
        for turn, spec in enumerate(all_specs().values(), first_turn)
        if everything or spec.name in SAMPLED[place % 2] or (spec.name == "linear_gelu" and not gpu.has_fast_dot)
        if (has_fp8 or "fp8" not in spec.name) and (gpu.has_fast_dot or "int8" not in spec.name)
        if gpu.has_fast_dot or not spec.name.startswith("gated_delta_rule")
        for shape, features, dtype in shapes_of(spec, None if everything else turn)
    }
    if everything or not place % 2 or name == "sm_90":
        jobs["unpadding, attention and adapters"] = compile_unpadding
    if everything or place % 2:
        jobs["the experts"] = compile_experts
        jobs["the update"] = functools.partial(compile_update, everything)
    if everything:
        jobs["the options"] = compile_options
        jobs["gates and the convolution's states"] = compile_gates_and_states
    for width in (64, 128, 256, 512) if everything and gpu.capability >= 80 else ():
        every_option = torch.zeros(2), ScoreRule(0.1, 50.0, 511)
        jobs[f"attention {width}"] = functools.partial(compile_attention, width, *every_option)
    if everything and gpu.capability >= 80:
        jobs["generation"] = compile_decoding
    if everything or name == "sm_75":
        jobs["4 bits"], jobs["modulation"] = compile_four_bits, compile_modulation
    if has_fp8 and (everything or name == "sm_90"):
        jobs["narrow fp8"] = compile_narrow_fp8
    with compiling_for(name) as compiled:
        for label, job in jobs.items():
            job()
            assert len(compiled) >= 2, f"{label} compiled no kernel"
            assert all(k.metadata.enable_fp_fusion for k in compiled), f"{label} lost its fused multiply-adds"
            assert max(k.metadata.shared for k in compiled) <= gpu.shared_memory, (
                f"{label} needs too much shared memory"
            )
            assert gpu.has_fast_dot or not any("tt.dot " in k.asm["ttir"] for k in compiled), (
                f"{label} multiplies without tensor cores"
            )
            compiled.clear()


if __name__ == "__main__":
    main(*sys.argv[1:])
