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
    """Returns a function that lists where a patched model breaks the tolerance rule. Call this before patching.

    The gradients are judged as one result, each in units of its own size. One tensor's error is no yardstick:
    between two plain float32 forms of GPT-2's GELU it differs ninefold, either way.
    """
    exact = logits_and_gradients(copy.deepcopy(model).double(), batch)
    sizes = {name: accuracy.Size.of(value).typical for name, value in exact.items() if name != "logits"}

    def pooled(results):
        gradients = [results[name].flatten() / size for name, size in sizes.items()]
        return {"logits": results["logits"], "gradients": torch.cat(gradients)}

    rule = accuracy.Judge(pooled(exact), pooled(logits_and_gradients(model, batch)))
    return lambda patched: rule.assess(pooled(logits_and_gradients(patched, batch)))[1]
