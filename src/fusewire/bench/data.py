"""The batches that `compare` trains on. Every contender sees the same ones."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusewire.bench import text
from fusewire.bench.errors import UsageError, first_line
from fusewire.bench.models import Recipe

_IMAGE_CLASSES = 16


@dataclass(frozen=True)
class TextBatches:
    """Random windows of a text. Its last tenth is held out, for the steps below 0."""

    tokens: list[int]
    batch_size: int
    length: int

    def __call__(self, step: int, device: torch.device) -> dict[str, Tensor]:
        split = len(self.tokens) - max(len(self.tokens) // 10, self.length)
        first, end = (split, len(self.tokens)) if step < 0 else (0, split)
        generator = torch.Generator().manual_seed(step % 2**30)
        starts = torch.randint(first, end - self.length + 1, (self.batch_size,), generator=generator).tolist()
        ids = torch.tensor([self.tokens[start : start + self.length] for start in starts]).to(device)
        return {"input_ids": ids, "labels": ids}


@dataclass(frozen=True)
class ImageBatches:
    """Synthetic images: noise over one faint pattern per class."""

    batch_size: int
    size: int

    def __call__(self, step: int, device: torch.device) -> dict[str, Tensor]:
        shape = (3, self.size, self.size)
        generator = torch.Generator(device).manual_seed(2**31)
        patterns = torch.randn((_IMAGE_CLASSES, *shape), device=device, generator=generator)
        generator.manual_seed(step % 2**30)
        labels = torch.randint(_IMAGE_CLASSES, (self.batch_size,), device=device, generator=generator)
        noise = torch.randn((self.batch_size, *shape), device=device, generator=generator)
        return {"pixel_values": noise + 0.25 * patterns[labels], "labels": labels}


Batches = TextBatches | ImageBatches


def batches_for(recipe: Recipe, config: Any, path: Path | None) -> Batches:
    if recipe.images:
        if path is not None:
            raise UsageError(f"--text does not apply to {recipe.name}, which trains on images")
        return ImageBatches(recipe.batch_size, config.image_size)
    source = text.standard_library() if path is None else text.read(path)
    if recipe.config is not None:
        tokens = text.tokenize(source, config.vocab_size)
    else:
        # Several characters a token, and several times the tokens that training reads.
        tokens = _pretrained_tokens(
            recipe.source, source[: 32 * recipe.batch_size * recipe.length * (recipe.steps + 1)]
        )
    if len(tokens) < 2 * recipe.length:
        raise UsageError(
            f"--text {path} has {len(tokens)} tokens, and sequences of {recipe.length} need {2 * recipe.length}"
        )
    return TextBatches(tokens, recipe.batch_size, recipe.length)


def _pretrained_tokens(model: str, source: str) -> list[int]:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # The hub's client and transformers raise many types.
        raise UsageError(f"the tokenizer of {model!r} does not load: {first_line(error)}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"model {model!r} has no tokenizer files")
    return tokenizer(source, verbose=False)["input_ids"]
