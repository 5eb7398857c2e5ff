"""Small models, and the tolerance rule for a whole model."""

import copy

import torch
import transformers

from fusewire.bench import accuracy

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 99,
}
_ENCODER = {key: _DECODER[key] for key in _DECODER if key not in ("num_key_value_heads", "head_dim")}
_CONFIGS = {"gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 99}, "bert": _ENCODER}


def language_model(family, **overrides):
    """Two layers, no dropout, and norms whose parameters are not at their revealing-nothing defaults."""
    config = transformers.AutoConfig.for_model(family, **_CONFIGS.get(family, _DECODER) | overrides)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
        if name.endswith("token_id"):
            setattr(config, name, None)
    auto = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    return disturbed(auto.from_config(config))


def disturbed(model):
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model


def tokens(device="cpu"):
    ids = torch.randint(99, (2, 9), device=device)
    return {"input_ids": ids, "labels": ids}


def logits_and_gradients(model, batch):
    model.zero_grad()
    outputs = model(**batch)
    outputs.loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return {"logits": outputs.logits.detach()} | gradients


def judge(model, batch):
    """Holds a patched copy to the tolerance rule. Call it before patching."""
    exact = logits_and_gradients(copy.deepcopy(model).double(), batch)
    # A key's bias has no effect on softmax: its gradient is rounding noise, at the size of its neighbours'.
    least = {name: exact[name.replace("key", "query")].abs().max().item() for name in exact if "key.bias" in name}
    return accuracy.Judge(exact, logits_and_gradients(model, batch), least)
