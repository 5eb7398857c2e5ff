"""Text for the examples: the source of a few modules of Python's own library."""

import argparse
import inspect
import pathlib
import textwrap

import torch


def sequences(tokenizer, length: int) -> torch.Tensor:
    """[count, length] token ids."""
    text = "".join(inspect.getsource(module) for module in (argparse, pathlib, textwrap))
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    return ids[: len(ids) // length * length].view(-1, length)
