"""The other implementations of an operator, each at its best settings."""

import functools
import importlib.util
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.bench.case import Case
from fusewire.bench.specs.delta_rule import as_one_row, packed_bounds
from fusewire.bench.specs.linear_loss import labelled
from fusewire.bench.specs.moe import routed

PEERS = (
    "eager",
    "compile",
    "liger",
    "cublaslt",
    "torchao",
    "my_standard",
    "chunked",
    "onnxruntime",
    "transformers",
    "fla",
)
COMPILED_PEERS = ("compile", "torchao")
# These compute in 8 bits by recipes of their own, so their error is reported and not judged.
QUANTIZED_PEERS = ("torchao",)
FORWARD_PEERS = ("onnxruntime",)
_compilations = itertools.count()


def implementation(peer: str, case: Case, device: torch.device) -> Callable[..., Any] | None:
    """The peer's function for this case, or None where it has none or is not installed."""
    spec, on_gpu = case.spec, device.type == "cuda"
    is_mlp = "_mlp" in spec.name
    if peer == "eager":
        return spec.eager
    if spec.name.startswith("gated_delta_rule"):  # `torch.compile` would unroll the loop over a sequence.
        return _fla(spec.name.endswith("packed")) if peer == "fla" and on_gpu and _installed("fla") else None
    if spec.name.startswith("moe_mlp"):
        if peer == "liger" and on_gpu and _installed("liger_kernel"):
            return routed(_liger_experts(), spec.name.endswith("skewed"))
        if peer not in ("transformers", "compile") or not _installed("transformers"):
            return None
        grouped = routed(_transformers_experts(), spec.name.endswith("skewed"))
        return _compiled(grouped) if peer == "compile" else grouped
    if peer == "compile":
        return _compiled(spec.eager)
    if peer == "liger" and on_gpu and _installed("liger_kernel"):
        return _liger(spec.name)
    if peer == "cublaslt" and on_gpu and spec.name == "gemm_fast_gelu" and not case.backward:
        return _cublaslt_epilogue(case, device)
    if peer == "torchao" and on_gpu and is_mlp and (case.precisions or spec.emulation) and _installed("torchao"):
        return _compiled(functools.partial(spec.eager, linear=_torchao_linear()))
    if peer == "chunked" and spec.name.startswith("linear_cross_entropy") and hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()  # type: ignore[attr-defined,unused-ignore]
        return labelled(functools.partial(F.linear_cross_entropy, options=options), _reduction(spec.name))  # type: ignore[attr-defined,unused-ignore]
    if peer == "onnxruntime" and spec.name == "layer_norm" and not on_gpu and case.dtype is torch.float32:
        return _onnx_layer_norm(case) if _installed("onnxruntime") and _installed("onnx") else None
    if peer == "my_standard" and is_mlp:
        return functools.partial(spec.eager, linear=_custom_function_linear)
    return None


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _reduction(name: str) -> str:
    return name.partition(".")[2] or "sum"


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(**inputs: Tensor) -> Any:
        return function(**inputs)

    # Code of its own for each case: Dynamo gives up on a function once it has seen a few shapes.
    call.__code__ = call.__code__.replace(co_name=f"case_{next(_compilations)}")
    # Tuning is never read back from disk, where a busy GPU may have left a poor choice.
    return torch.compile(call, dynamic=False, fullgraph=True, options={"autotune_local_cache": False})


def _fla(is_packed: bool) -> Callable[..., Tensor]:
    """flash-linear-attention. It keeps its tables of chunks for as long as it is given the same `cu_seqlens`."""
    rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule

    def call(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        inputs = [as_one_row(x) if is_packed else x for x in (q, k, v, g, beta)]
        cu_seqlens = packed_bounds(*q.shape[:2], q.device) if is_packed else None
        return rule(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=cu_seqlens)[0].view(v.shape)

    return call


def _transformers_experts() -> Callable[..., Tensor]:
    """Its default implementation, on torch's grouped product."""
    from transformers.integrations.moe import grouped_mm_experts_forward

    class Layer:
        has_gate = True
        has_bias = is_transposed = has_post_expert_norm = _is_expert_parallel = False

        def __init__(self, w_gate_up: Tensor, w_down: Tensor) -> None:
            self.gate_up_proj, self.down_proj, self.num_experts = w_gate_up, w_down, w_down.shape[0]

        def _apply_gate(self, packed: Tensor) -> Tensor:
            gate, up = packed.chunk(2, -1)
            return F.silu(gate) * up

    def call(x: Tensor, index: Tensor, weight: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        rows = (tensor.flatten(0, -2) for tensor in (x, index, weight))
        return grouped_mm_experts_forward(Layer(w_gate_up, w_down), *rows).view(x.shape)

    return call


def _liger_experts() -> Callable[..., Tensor]:
    from liger_kernel.ops import LigerFusedMoEFunction

    def call(x: Tensor, index: Tensor, weight: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        choices = index.flatten(0, -2).int(), weight.flatten(0, -2)
        return LigerFusedMoEFunction.apply(x.flatten(0, -2), w_gate_up, w_down, *choices).view(x.shape)

    return call


def _liger(name: str) -> Callable[..., Any] | None:
    from liger_kernel.transformers import functional as liger

    loss = liger.liger_fused_linear_cross_entropy
    # Chunks about as large as ours, where it can be asked for them.
    chunks = {"chunk_mem_const": 16} if "chunk_mem_const" in inspect.signature(loss).parameters else {}

    def linear_loss(input: Tensor, weight: Tensor, target: Tensor, linear_bias: Any, reduction: str) -> Tensor:
        return loss(input, weight, target, linear_bias, reduction=reduction, **chunks)

    # Its defaults overwrite the incoming gradient, which saves it an allocation.
    functions: dict[str, Callable[..., Any]] = {
        "poly_norm": lambda input, weight, bias: liger.liger_poly_norm(input, weight, bias.squeeze(0)),
        "layer_norm": lambda input, weight, bias: liger.liger_layer_norm(input, weight, bias, 1e-5),
        "rms_norm": lambda input, weight: liger.liger_rms_norm(input, weight, 1e-5),
        "add_rms_norm": lambda input, residual, weight: liger.liger_fused_add_rms_norm(input, residual, weight, 1e-5),
        "linear_cross_entropy": labelled(linear_loss, "sum"),
    }
    return functions.get(name)


def _onnx_layer_norm(case: Case) -> Callable[..., Tensor]:
    import onnx
    import onnxruntime

    def declared(name: str, shape: Any) -> Any:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    inputs = [declared(name, given.shape) for name, given in case.inputs.items()]
    node = onnx.helper.make_node("LayerNormalization", list(case.inputs), ["y"], axis=-1, epsilon=1e-5)
    graph = onnx.helper.make_graph([node], "layer_norm", inputs, [declared("y", case.shape)])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a call, but would go on taking the next contender's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])

    def call(**tensors: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {name: t.detach().numpy() for name, t in tensors.items()})[0])

    return call


def _cublaslt_epilogue(case: Case, device: torch.device) -> Callable[..., Tensor]:
    zeros = torch.zeros(case.shape[-1], dtype=case.dtype, device=device)

    def call(input: Tensor, w: Tensor, bias: Tensor = zeros) -> Tensor:
        return torch._addmm_activation(bias, input.flatten(0, -2), w, use_gelu=True).unflatten(0, input.shape[:-1])

    return call


def _torchao_linear(**config: Any) -> Callable[..., Tensor]:
    """Its tensorwise fp8 recipe, the fastest of its 8-bit ones."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layer = convert_to_float8_training(torch.nn.Linear(16, 16, device="meta"), config=Float8LinearConfig(**config))

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, (x,))  # type: ignore[dict-item]

    return linear


class _CustomFunctionLinear(torch.autograd.Function):
    """A plain linear layer as a Python autograd function: what that wrapper alone costs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        rows = dy.flatten(0, -2)
        return dy @ weight, rows.T @ x.flatten(0, -2), rows.sum(0) if ctx.needs_input_grad[2] else None


def _custom_function_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _CustomFunctionLinear.apply(x, weight, bias)
