"""What a two-layer model of each family needs in its config, beyond the usual sizes."""

_CHOICES = {"num_experts_per_tok": 2}
_QWEN = _CHOICES | {"num_experts": 4, "moe_intermediate_size": 24}
EXPERTS = {
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN
    | {
        "shared_expert_intermediate_size": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "mixtral": _CHOICES | {"num_local_experts": 4},
    "olmoe": _CHOICES | {"num_experts": 4},
    "deepseek_v3": _CHOICES
    | {
        "n_routed_experts": 4,
        "moe_intermediate_size": 24,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "num_key_value_heads": 2,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
    "llama4_text": {"num_experts_per_tok": 1, "num_local_experts": 4, "intermediate_size_mlp": 64},
    "gpt_oss": _CHOICES | {"num_local_experts": 4, "sliding_window": 4},
}
