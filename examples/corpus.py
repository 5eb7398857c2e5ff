"""Text for the examples: the source and the docstrings of a few modules of Python's own library."""

import argparse
import inspect
import pathlib
import random
import shutil
import statistics
import tarfile
import textwrap

import torch

_MODULES = (argparse, pathlib, textwrap)


def sequences(tokenizer, length: int) -> torch.Tensor:
    """[count, length] token ids."""
    text = "".join(inspect.getsource(module) for module in _MODULES)
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    return ids[: len(ids) // length * length].view(-1, length)


def documented(words: int) -> list[tuple[str, str]]:
    """Pairs of a function's name and the first `words` of its docstring, shuffled. Their lengths vary widely."""
    found = {}
    for module in (*_MODULES, inspect, random, shutil, statistics, tarfile):
        for owner in (module, *dict(inspect.getmembers(module, inspect.isclass)).values()):
            for _, function in inspect.getmembers(owner, inspect.isfunction):
                if function.__doc__:
                    name = f"{function.__module__}.{function.__qualname__}"
                    found[name] = " ".join(function.__doc__.split()[:words])
    return random.Random(0).sample(sorted(found.items()), len(found))
