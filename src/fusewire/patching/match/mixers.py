"""Gated delta nets and short convolutions, each restated in a few lines that the reader can follow.

transformers' own forwards are mostly about their caches. A restatement is read in their place, once a probe has shown
that both give the same.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewire.kernels import torch as reference
from fusewire.patching.match import layers, libraries, probe, recurrences, sharding
from fusewire.patching.match.source import undecorated
from fusewire.plan.recurrent_steps import Heads

_WIDTH, _TOKENS, _PADDING = 8, 7, 2
_CONVOLUTIONS, _OUTPUT_LAYERS = ("conv1d", "conv"), ("out_proj", "o_proj")


def convolved(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return reference.conv_fwd(x, weight[:, 0], bias, None, None, activation, False)[0]


def decay_gates(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    return reference.decay_gates_fwd(a, b, a_log, dt_bias)


def delta_rule(qkv: Tensor, g: Tensor, beta: Tensor, *sizes: int) -> Tensor:
    heads = Heads(*sizes)
    return reference.delta_rule_fwd(*heads.split(qkv), g, beta, None, None, heads.key_width**-0.5, True).output


def _recurrence(net: Any, qkv: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    qkv = convolved(qkv, net.conv1d.weight, net.conv1d.bias, net.activation)
    return delta_rule(qkv, g, beta, net.num_k_heads, net.head_k_dim, net.num_v_heads, net.head_v_dim)


def _qwen3_5(net: Any, x: Tensor) -> Tensor:
    qkv, z, b, a = net.in_proj_qkv(x), net.in_proj_z(x), net.in_proj_b(x), net.in_proj_a(x)
    g, beta = decay_gates(a, b, net.A_log, net.dt_bias)
    y = _recurrence(net, qkv, g, beta)
    return net.out_proj(net.norm(y, z.reshape(y.shape)).flatten(2))


def _qwen3_next(net: Any, x: Tensor) -> Tensor:
    """Each key head's queries, keys, values and gates lie together."""
    by_head, values = (net.num_k_heads, -1), net.head_v_dim * net.num_v_heads // net.num_k_heads
    q, k, v, z = net.in_proj_qkvz(x).unflatten(2, by_head).split((net.head_k_dim, net.head_k_dim, values, values), 3)
    b, a = net.in_proj_ba(x).unflatten(2, by_head).chunk(2, 3)
    g, beta = decay_gates(a.flatten(2), b.flatten(2), net.A_log, net.dt_bias)
    y = _recurrence(net, torch.cat((q.flatten(2), k.flatten(2), v.flatten(2)), 2), g, beta)
    return net.out_proj(net.norm(y, z.reshape(y.shape)).flatten(2))


def _olmo(net: Any, x: Tensor) -> Tensor:
    qkv = torch.cat((net.q_proj(x), net.k_proj(x), net.v_proj(x)), 2)
    g, beta = decay_gates(net.a_proj(x), net.b_proj(x), net.A_log, net.dt_bias)
    y = _recurrence(net, qkv, g, beta * 2 if net.allow_neg_eigval else beta)
    return net.o_proj(net.o_norm(y, net.g_proj(x).reshape(y.shape)).flatten(2))


def _lfm2(net: Any, x: Tensor) -> Tensor:
    before, after, x = net.in_proj(x).chunk(3, 2)
    return net.out_proj(after * convolved(before * x, net.conv.weight, net.conv.bias, None))


# By the names of the children.
_RESTATEMENTS = {
    frozenset({"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "conv1d", "norm", "out_proj"}): _qwen3_5,
    frozenset({"in_proj_qkvz", "in_proj_ba", "conv1d", "norm", "out_proj"}): _qwen3_next,
    frozenset({*(f"{name}_proj" for name in "qkvabgo"), "conv1d", "o_norm"}): _olmo,
    frozenset({"in_proj", "conv", "out_proj"}): _lfm2,
}


class Restatement(NamedTuple):
    forward: Callable[[Any, Tensor], Tensor]
    # With biases, padding on the left would leave a trace in its state.
    ignores_left_padding: bool


def _named_like(module: nn.Module) -> Callable[[Any, Tensor], Tensor] | None:
    return _RESTATEMENTS.get(frozenset(module._modules) - {"act"})


def may_be_one(module: nn.Module) -> bool:
    return _named_like(module) is not None


@functools.lru_cache(maxsize=64)
def _findings(forward: object) -> dict[Any, Restatement | None]:
    return {}


def find(module: nn.Module) -> Restatement | None:
    kind, restated = type(module), _named_like(module)
    if restated is None or not libraries.has_genuine_forward(kind) or not libraries.uses_own_functions(module):
        return None
    conv = next(module._modules[name] for name in _CONVOLUTIONS if name in module._modules)
    if type(conv) is not nn.Conv1d or layers.hindrance(conv) or sharding.hides_shapes(module):
        return None
    forward = undecorated(kind.forward)
    names = (*forward.__code__.co_names, "causal_conv1d_fn", "l2norm")
    settings = [(k, v) for k, v in vars(module).items() if type(v) in (bool, int, float, str) and k != "layer_idx"]
    has_bias = any(name.endswith(".bias") for name, _ in module.named_parameters())
    key = *settings, conv.extra_repr(), has_bias, *[id(forward.__globals__.get(name)) for name in names]
    if key not in (known := _findings(kind.forward)):
        known[key] = _probed(module, forward, restated, has_bias)
    return known[key]


def _probed(module: nn.Module, forward: FunctionType, restated: Any, has_bias: bool) -> Restatement | None:
    if getattr(module, "activation", "silu") != "silu":
        return None
    with probe.isolated(), torch.no_grad():
        try:
            twin, x = _stand_in(module, has_bias), probe.random(2, _TOKENS, _WIDTH)
            mask = (torch.arange(_TOKENS) >= torch.tensor([[0], [_PADDING]])).long()
            theirs = _with_plain_functions(forward)(twin, x, attention_mask=mask)
            whole, padded = restated(twin, x[:1]), restated(twin, x[1:, _PADDING:])
        except Exception:  # Whatever it rejects, it does not compute our formula there.
            return None
    if not probe.is_close(theirs[:1], whole, recurrences.TOLERANCE):
        return None
    return Restatement(restated, not has_bias and probe.is_close(theirs[1:, _PADDING:], padded, recurrences.TOLERANCE))


def _stand_in(module: nn.Module, has_bias: bool) -> Any:
    """With its heads as they are, but narrow hidden states."""
    twin = probe.stand_in(module)
    twin._modules = {}
    for name, child in module.named_children():
        if "proj" not in name:
            twin._modules[name] = probe.stand_in(child)
            continue
        outputs, inputs = layers.features_of(getattr(child, "base_layer", child))
        sizes = (inputs, _WIDTH) if name in _OUTPUT_LAYERS else (_WIDTH, outputs)
        twin._modules[name] = nn.Linear(*sizes, bias=has_bias, dtype=torch.float32)
    return twin


def _with_plain_functions(forward: FunctionType) -> FunctionType:
    """A copy that calls transformers' own formulas, where it might call a package that needs a GPU."""
    scope = dict(forward.__globals__)

    def copied(function: FunctionType) -> FunctionType:
        return FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)

    for name, value in forward.__globals__.items():
        if (plain := recurrences.in_torch(value)) is not None and plain.__globals__ is forward.__globals__:
            scope[name] = copied(plain)
        elif name.startswith(("torch_chunk", "causal_conv1d")):
            del scope[name]  # Someone has put code of their own there, which must run.
    return copied(forward)
