"""A tiny model of each family that the manual lists, with a batch for it."""

import functools

import torch
import transformers

from tests.support import models

# What the config of a language model needs beyond the usual sizes.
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
_GEMMA4 = {"vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 1, "mamba_chunk_size": 4}
SETTINGS = EXPERTS | {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _QWEN | {"shared_expert_intermediate_size": 16},
    "olmo_hybrid": _DELTA_NET | {"pad_token_id": 0, "eos_token_id": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": _MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 16},
    "granite": {"residual_multiplier": 0.4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
}
_TOKEN_IDS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)


def language_model(family, **config):
    return models.language_model(family, initializer_range=0.2, **SETTINGS.get(family, {}) | config)


def _language_model(family, **config):
    return language_model(family, **config), models.tokens()


def _t5():
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 2, "num_heads": 2, "vocab_size": 99}
    config = transformers.T5Config(**sizes, **_TOKEN_IDS, dropout_rate=0.0, feed_forward_proj="gated-gelu")
    return transformers.T5ForConditionalGeneration(config), models.tokens()


def _whisper():
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(
        **both, **_TOKEN_IDS, d_model=32, vocab_size=99, num_mel_bins=8, max_source_positions=6
    )
    batch = {"input_features": torch.randn(2, 8, 12), "labels": models.tokens()["labels"]}
    return transformers.WhisperForConditionalGeneration(config), batch


def _qwen2_5_vl():
    sizes = {"hidden_size": 32, "intermediate_size": 64}
    text = sizes | _TOKEN_IDS | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"vocab_size": 99, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = sizes | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2, "window_size": 8}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision, image_token_id=98, video_token_id=97, vision_start_token_id=96
    )
    ids = torch.tensor([[5, 96, 98, 98, 98, 98, 7, 8, 9]])
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    batch = {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == 98).int(), **image}
    return transformers.Qwen2_5_VLForConditionalGeneration(config), batch


def _dit():
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}
    model = diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=10)
    for block in model.transformer_blocks:
        block.norm1.emb.class_embedder.dropout_prob = 0.0
    steps = {"timestep": torch.tensor([1, 7]), "class_labels": torch.tensor([3, 4])}
    return model, {"hidden_states": torch.randn(2, 4, 8, 8), **steps}


def _flux():
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "num_single_layers": 2}
    model = diffusers.FluxTransformer2DModel(
        **sizes, in_channels=4, joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6)
    )
    text = {"encoder_hidden_states": torch.randn(2, 3, 8), "pooled_projections": torch.randn(2, 8)}
    places = {"img_ids": torch.randn(6, 3), "txt_ids": torch.randn(3, 3), "timestep": torch.rand(2)}
    return model, {"hidden_states": torch.randn(2, 6, 4), **text, **places}


def _from_config(name, family, **config):
    return {name: functools.partial(_language_model, family, **config)}


# Each gives a model and a batch.
FAMILIES = {
    **_from_config("Llama", "llama"),
    **_from_config("Qwen3", "qwen3"),
    **_from_config("Gemma 4", "gemma4_text"),
    **_from_config("Gemma 2", "gemma2"),
    **_from_config("Qwen3.5", "qwen3_5_text"),
    **_from_config("Qwen3.5-MoE", "qwen3_5_moe_text"),
    **_from_config("OLMo Hybrid", "olmo_hybrid"),
    **_from_config("LFM2", "lfm2"),
    **_from_config("Granite", "granite"),
    **_from_config("Granite 4 Hybrid", "granitemoehybrid"),
    **_from_config("Phi-3", "phi3"),
    **_from_config("GLM-4", "glm4"),
    **_from_config("Cohere", "cohere"),
    **_from_config("GPT-2", "gpt2"),
    **_from_config("Qwen3-MoE", "qwen3_moe"),
    **_from_config("Qwen3-Next", "qwen3_next"),
    **_from_config("Mixtral", "mixtral"),
    **_from_config("OLMoE", "olmoe"),
    **_from_config("DeepSeek-V3", "deepseek_v3"),
    **_from_config("Llama 4", "llama4_text"),
    **_from_config("GPT-OSS", "gpt_oss"),
    **_from_config("BERT", "bert"),
    **_from_config("ModernBERT", "modernbert"),
    "T5": _t5,
    "Whisper": _whisper,
    "Qwen2.5-VL": _qwen2_5_vl,
    "DiT": _dit,
    "Flux": _flux,
}
