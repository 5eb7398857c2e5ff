"""Which of transformers' causal language models drop their padding, each checked against its unpatched gradients.

python -m tools.census [MODEL_TYPE ...]
"""

import collections
import copy
import dataclasses
import sys
import warnings
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fusewire as fw

_MOST_PARAMETERS = 30_000_000
_TOLERANCE = 3e-3
_LAYERS = 4
_BY_LAYER = ("types", "type", "per_layer")
# Each size, with the names that configs have for it.
_SIZES = {
    128: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions",
    64: "intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff dff d_inner"
    " intermediate_size_mlp dense_intermediate_size",
    32: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim lru_width"
    " attention_hidden_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " expert_ffn_hidden_size moe_shared_expert_intermediate_size mamba_d_ssm",
    16: "head_dim global_head_dim d_head kv_channels v_head_dim kv_lora_rank q_lora_rank mamba_d_head mamba_head_dim"
    " linear_key_head_dim linear_value_head_dim qk_head_dim swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window mamba_d_state ssm_state_size state_size chunk_size"
    " mamba_chunk_size hidden_size_per_layer_input",
    _LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
    " num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}


class Finding(NamedTuple):
    # "dropped", "kept", "wrong" or "unbuilt".
    verdict: str
    detail: str


def _small_settings(config: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in (field.name for field in dataclasses.fields(config)):
        value = vars(config).get(name)
        if name in _SMALL and (
            type(value) is int or name in ("head_dim", "num_key_value_heads", "num_experts_per_tok")
        ):
            settings[name] = _SMALL[name]
        elif isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**_small_settings(value))
        elif (
            isinstance(value, list) and len(value) == vars(config).get("num_hidden_layers") and name.endswith(_BY_LAYER)
        ):
            settings[name] = (list(dict.fromkeys(value)) * _LAYERS)[:_LAYERS]
        elif name == "attention_types":
            settings[name] = [[["global", "local"], _LAYERS // 2]]
        elif name == "is_decoder":
            settings[name] = True
        elif type(value) is float and any(word in name for word in ("drop", "jitter")):
            settings[name] = 0.0
    return settings


def small_model(model_type: str) -> Any:
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default)(**_small_settings(default))
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    for parameter in model.parameters():  # Weights of zeros and ones would hide most faults.
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def _gradients(model: Any) -> torch.Tensor:
    mask = (torch.arange(24) < torch.tensor([24, 3, 13])[:, None]).long()
    ids = torch.randint(3, 99, mask.shape, generator=torch.Generator().manual_seed(0))
    model(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100), use_cache=False).loss.backward()
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def examine(model_type: str) -> Finding:
    try:
        plain = small_model(model_type)
        patched = copy.deepcopy(plain)
        expected = _gradients(plain)
        if not expected.isfinite().all():
            raise ValueError("its own gradients are not finite")
    except Exception as error:  # No one set of sizes suits every config.
        return Finding("unbuilt", repr(error)[:100])
    try:
        error = float((_gradients(fw.patch(patched)) - expected).norm() / expected.norm())
    except Exception as failure:
        return Finding("wrong", repr(failure)[:200])
    if not error < _TOLERANCE:
        return Finding("wrong", f"its gradients are {error:.2%} off")
    unpad = fw.explain(patched).last_step.get("unpad", "it has no stack of blocks that is known")
    return Finding("dropped" if unpad.startswith("dropped") else "kept", unpad)


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts: collections.Counter[str] = collections.Counter()
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, detail = examine(model_type)
        counts[verdict] += 1
        print(f"{verdict:8} {model_type:28} {detail}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    sys.exit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
