"""Small models, and the tolerance rule for a whole model."""

import collections
import copy
from unittest import mock

import torch
import transformers

import fusewire as fw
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
_IMAGES = {key: _ENCODER[key] for key in _ENCODER if key != "vocab_size"} | {"image_size": 8, "patch_size": 4}
_NO_TOKENS = dict.fromkeys(("bos_token_id", "pad_token_id"), 0) | {"eos_token_id": 1}
_CONFIGS = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 99} | _NO_TOKENS,
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "modernbert": _ENCODER,
    "vit": _IMAGES | {"num_labels": 5},
    "clip": {"text_config": _ENCODER | _NO_TOKENS, "vision_config": _IMAGES, "projection_dim": 8},
}
_AUTO_CLASSES = {
    "bert": "ForMaskedLM",
    "roberta": "ForMaskedLM",
    "modernbert": "ForMaskedLM",
    "vit": "ForImageClassification",
    "clip": "",
}


def language_model(family, **overrides):
    """Two layers, no dropout, and norms whose parameters are not at their revealing-nothing defaults."""
    config = transformers.AutoConfig.for_model(family, **_CONFIGS.get(family, _DECODER) | overrides)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float) and name not in overrides:
            setattr(config, name, 0.0)
        if name.endswith("token_id") and family != "roberta":
            setattr(config, name, None)
    auto = getattr(transformers, "AutoModel" + _AUTO_CLASSES.get(family, "ForCausalLM"))
    return disturbed(auto.from_config(config))


def disturbed(model):
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model


def tokens(device="cpu"):
    ids = torch.randint(99, (2, 9), device=device)
    return {"input_ids": ids, "labels": ids}


def batch_for(family, device="cpu"):
    images = {"pixel_values": torch.randn(2, 3, 8, 8, device=device)}
    if family == "clip":
        return images | {"input_ids": tokens(device)["input_ids"], "return_loss": True}
    return images | {"labels": torch.tensor([1, 4], device=device)} if family == "vit" else tokens(device)


def loss_and_gradients(model, batch):
    model.zero_grad()
    outputs = model(**batch)
    if hasattr(outputs, "sample"):  # A diffusion model's prediction.
        loss = outputs.sample.square().mean()
    else:
        loss = outputs[1] if isinstance(outputs, tuple) else outputs.loss
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return {"loss": loss.detach()} | gradients


def labels(model):
    """How many modules have each fusion."""
    return dict(collections.Counter(fw.explain(model).fused.values()))


def judge(model, batch):
    """Returns a function that lists where a patched model breaks the tolerance rule. Call this before patching.

    The gradients are judged as one result, each in units of its own size. One tensor's error is no yardstick:
    between two plain float32 forms of GPT-2's GELU it differs ninefold, either way.
    """

    def results(model):
        with torch.no_grad():
            logits = model.eval()(**batch).logits
        return {"logits": logits} | loss_and_gradients(model.train(), batch)

    # transformers' loss would round the float64 logits down to float32.
    with mock.patch.object(torch.Tensor, "float", lambda tensor: tensor):
        exact = results(copy.deepcopy(model).double())
    sizes = {name: accuracy.Size.of(value).typical for name, value in exact.items() if name not in ("logits", "loss")}

    def pooled(found):
        gradients = [found[name].flatten() / size for name, size in sizes.items()]
        return {"logits": found["logits"], "gradients": torch.cat(gradients)}

    rule = accuracy.Judge(pooled(exact), pooled(results(model)))
    return lambda patched: rule.assess(pooled(results(patched)))[1]
