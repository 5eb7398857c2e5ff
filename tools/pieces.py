"""Every job whose figures the manual publishes, in pieces that each take under 10 minutes."""

from tools import measure_long_rows, time_delta_rule, time_first_update, time_generation
from tools.jobs import Job, benched, compared, in_a_process

Pieces = dict[str, dict[str, Job]]

_EVERY_PRECISION, _FP8 = "none,int8,fp8,fp8-all", "none,fp8-all"
# For warm-ups whose blocks take much memory.
_LEAN = {"warm_up_layers": 2}
_OPERATOR_PEERS = "eager compile liger cublaslt"

ON_A_GPU: Pieces = {
    "rollouts": {
        "grpo": compared("grpo", "unsloth"),
        "dpo": compared("dpo", "unsloth", passes=3, profile=True),
        "grpo-ragged": compared("grpo-ragged"),
        "grpo-hybrid": compared("grpo-hybrid"),
        "generation": in_a_process(time_generation.prepared, "grpo"),
        "generation-hybrid": in_a_process(time_generation.prepared, "grpo-hybrid"),
    },
    "families": {
        "hybrid": compared("hybrid", "unsloth", quick_tuning=True),
        "gemma": compared("gemma", "unsloth"),
        "experts-lora": compared("experts-lora", "unsloth"),
    },
    "notebook": {"notebook": compared("notebook", "compile unsloth", steps=6, passes=3)},
    "chats": {"chat-lora": compared("chat-lora", "unsloth", steps=6, trainer=True, recompute=True)},
    "four-bits": {
        "notebook-nf4": compared("notebook", "unsloth", steps=6, passes=3, four_bit=True),
        "chat-lora-nf4": compared("chat-lora", "unsloth", steps=6, four_bit=True),
    },
    "long-rows": {
        "long": compared("long", "unsloth", offload=True),
        "growth": in_a_process(measure_long_rows.growth),
        "longest-row": in_a_process(measure_long_rows.longest_rows),
    },
    "decoders": {
        "llama-1b": compared("llama-1b", "eager torchao compile liger", _EVERY_PRECISION, steps=10),
        "llama-8b-8l": compared("llama-8b-8l", "torchao compile", _FP8, steps=8, **_LEAN),
        "experts": compared("experts", "compile", _FP8, steps=12, **_LEAN),
    },
    "decoder-variants": {
        "llama-1b-lora": compared("llama-1b", "compile liger", steps=10, lora=16),
        "llama-1b-varying": compared("llama-1b", "compile liger", steps=12, vary_lengths=True),
    },
    "other-models": {
        "vit-h": compared("vit-h", "torchao compile", _FP8, steps=10),
        "bert-large": compared("bert-large", "eager torchao compile-padded", _EVERY_PRECISION, steps=10),
        "gpt2": compared("gpt2", "compile-padded", steps=30),
    },
    "polynorm-model": {"polynorm-1b": compared("polynorm-1b", "eager compile", steps=10)},
    "first-update": {"first-update": in_a_process(time_first_update.prepared, "hybrid")},
    "norms": {
        "poly-norm": benched("polynorm", _OPERATOR_PEERS, processes=3),
        "layer-norm": benched("layernorm", _OPERATOR_PEERS, processes=2),
        "other-norms": benched("layer_norm rms_norm layer_norm.channels", _OPERATOR_PEERS, processes=2),
    },
    "products": {
        "gemm-gelu": benched("gemm-gelu", _OPERATOR_PEERS),
        "loss": benched("linear_cross_entropy", _OPERATOR_PEERS),
        "switchback": benched("switchback", _OPERATOR_PEERS, processes=4),
    },
    "other-operators": {
        "rope-and-convolution": benched("rope causal_conv1d causal_conv1d.packed", _OPERATOR_PEERS),
        "loss-scaling": benched("loss-scaling", ""),
    },
    # Liger would tune its experts' kernels for minutes at each width.
    "expert-layers": {"expert-layers": benched("experts", "transformers compile", processes=2)},
    "delta-rule": {
        "delta-rule": in_a_process(time_delta_rule.prepared, "gated_delta_rule"),
        "delta-rule-packed": in_a_process(time_delta_rule.prepared, "gated_delta_rule.packed"),
    },
}

ON_A_CPU: Pieces = {
    "layer-norm": {"layer-norm": benched("layernorm", "eager onnxruntime")},
    "other-operators": {
        "poly-norm": benched("poly_norm", "eager compile", shapes=["2048x2048"]),
        # Without instructions for float16, torch takes 100 times as long in it. That ratio would say nothing of ours.
        "gemm-gelu": benched("gemm-gelu", "eager", filter="float32"),
        "int8": benched("gelu_mlp.int8", "eager", shapes=["2048x1024x4096"]),
        "update": benched("loss-scaling", "", filter="124M"),
    },
    "gpt2": {"gpt2": compared("openai-community/gpt2", "eager")},
}
