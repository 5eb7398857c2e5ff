"""The models with random weights that `compare` knows by name, and how each is trained."""

from typing import Any

import torch

from fusewire.bench.recipe import Recipe


def _transformer(width: int, hidden: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads} | more


def _llama(width: int, hidden: int, layers: int, heads: int, vocabulary: int, tied: bool) -> dict[str, Any]:
    return _transformer(
        width,
        hidden,
        layers,
        heads,
        num_key_value_heads=heads // 4,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
        max_position_embeddings=8192,
    )


def _job(name: str, source: str, config: dict[str, Any], rows: int, median_length: int, **more: Any) -> Recipe:
    settings: dict[str, Any] = {"length": 2048, "dtype": _BF16, "autocast": _BF16, "steps": 12} | more
    return Recipe(
        name, source, rows, config=config, checkpointing=True, padded=True, median_length=median_length, **settings
    )


def _trainer_job(name: str, source: str, config: dict[str, Any], rows: int, median_length: int, **more: Any) -> Recipe:
    settings: dict[str, Any] = {"trainer": True, "lora": 16, "lora_targets": _ATTENTION + _MLP, "steps": 6} | more
    return _job(name, source, config, rows, median_length, **settings)


def _rollouts(name: str, source: str, config: dict[str, Any], **more: Any) -> Recipe:
    """An update takes seconds, so they make few."""
    counts: dict[str, Any] = {"answer_length": 256, "length": 4096, "accumulation": 4, "steps": 1, "passes": 3}
    return _trainer_job(name, source, config, 8, 400, method="GRPO", repeats=1, **counts | more)


_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_DELTA_RULE = ("in_proj_qkv", "in_proj_z", "out_proj")
_HYBRID: dict[str, Any] = {"lora_targets": _ATTENTION + _MLP + _DELTA_RULE, "warm_up_layers": 4}
_BF16 = torch.bfloat16
_LLAMA_TINY = _llama(256, 768, 4, 4, 4096, tied=True)
_LLAMA_WIDE = _llama(1280, 3584, 3, 20, 8192, tied=True) | {"num_key_value_heads": 20}
_LLAMA_1B = _llama(2048, 8192, 16, 32, 128256, tied=True)
_LLAMA_8B = _llama(4096, 14336, 32, 32, 128256, tied=False) | {"rope_theta": 5e5, "rms_norm_eps": 1e-5}
_LLAMA_8B_CUT = _llama(4096, 14336, 8, 32, 128256, tied=False)
_QWEN3_600M = _llama(1024, 3072, 28, 16, 151936, tied=True) | {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
}
_QWEN3_1700M = _QWEN3_600M | {"hidden_size": 2048, "intermediate_size": 6144}
_QWEN3_5_4B = _transformer(2560, 9216, 32, 16, tie_word_embeddings=True)
_EXPERTS_TINY = _LLAMA_TINY | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
_QWEN3_30B = _llama(2048, 6144, 6, 32, 151936, tied=False) | {
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "rope_theta": 1e6,
}
_ON_A_CPU: dict[str, Any] = {"length": 256, "dtype": torch.float32, "autocast": None, "learning_rate": 1e-3}
_VIT_H = _transformer(1280, 5120, 32, 16, patch_size=14, image_size=224, num_labels=1000)
_BERT_LARGE = _transformer(1024, 4096, 24, 16)
PRESETS = {
    recipe.name: recipe
    for recipe in (
        Recipe("tiny", "llama", 8, 128, _LLAMA_TINY, learning_rate=1e-3, steps=30),
        Recipe("polynorm-tiny", "llama", 8, 128, _LLAMA_TINY, learning_rate=1e-3, steps=30, poly_norm=True),
        Recipe("small", "llama", 8, 1024, _llama(1024, 2816, 8, 16, 16384, tied=True), _BF16, learning_rate=3e-4),
        # Short and wide, so that every layer of its blocks is large enough for 8 bits.
        Recipe(
            "learning",
            "llama",
            4,
            512,
            _LLAMA_WIDE,
            autocast=_BF16,
            learning_rate=4e-4,
            steps=1000,
            quantize_small=True,
        ),
        Recipe("gpt2", "gpt2", 16, 1024, {}, autocast=torch.float16),
        Recipe("vit-h", "vit", 96, 257, _VIT_H, autocast=_BF16, learning_rate=1e-5, task="images"),
        Recipe("bert-large", "bert", 64, 512, _BERT_LARGE, autocast=_BF16, task="masked", dropout=True),
        Recipe("llama-1b", "llama", 8, 2048, _LLAMA_1B, _BF16, warm_ups_at_once=3),
        Recipe("llama-8b-8l", "llama", 4, 4096, _LLAMA_8B_CUT, _BF16, warm_ups_at_once=2),
        # Half of llama-1b's batch, since eager PolyNorm's intermediates would not fit in 80 GB.
        Recipe("polynorm-1b", "llama", 4, 2048, _LLAMA_1B, _BF16, poly_norm=True),
        Recipe("experts", "qwen3_moe", 4, 4096, _QWEN3_30B, _BF16, warm_ups_at_once=1),
        Recipe("experts-tiny", "qwen3_moe", 8, 128, _EXPERTS_TINY, learning_rate=1e-3, steps=30),
        _job("notebook", "llama", _LLAMA_1B, 2, 200, accumulation=4, lora=16),
        _job("chat-full", "qwen3", _QWEN3_600M, 8, 600),
        _job("chat-lora", "llama", _LLAMA_8B, 8, 600, lora=16, lora_dropout=0.05),
        _job("chat-tiny", "llama", _LLAMA_TINY, 4, 48, accumulation=2, lora=8, **_ON_A_CPU),
        _trainer_job("hybrid", "qwen3_5_text", _QWEN3_5_4B, 4, 600, **_HYBRID),
        _trainer_job("gemma", "gemma4_text", {}, 4, 600, warm_up_layers=6),
        _trainer_job(
            "experts-lora", "qwen3_moe", _QWEN3_30B | {"num_hidden_layers": 8}, 4, 600, lora_targets=_ATTENTION
        ),
        _trainer_job("dpo", "qwen3", _QWEN3_1700M, 4, 600, method="DPO", answer_length=200, length=4096),
        _rollouts("grpo", "qwen3", _QWEN3_1700M),
        _rollouts("grpo-ragged", "qwen3", _QWEN3_1700M, end_chance=1 / 128),
        _rollouts("grpo-hybrid", "qwen3_5_text", _QWEN3_5_4B, **_HYBRID),
        _trainer_job(
            "long",
            "qwen3",
            _QWEN3_1700M | {"max_position_embeddings": 2**17},
            1,
            2**16,
            length=2**16,
            length_sigma=0.0,
            steps=1,
            repeats=2,
        ),
    )
}
