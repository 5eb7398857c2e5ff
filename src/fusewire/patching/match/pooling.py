"""Proving that a sequence classifier, such as a reward model, reads only the last token of each row."""

import ast
import functools
from typing import Any, NamedTuple

from fusewire.patching.match import libraries
from fusewire.patching.match.source import undecorated, verified_tree

_TEXT_CONFIG = ".get_text_config()"
_FINDS_LAST_TOKEN = """\
if self.config.pad_token_id is None:
    last_non_pad_token = -1
elif input_ids is not None:
    non_pad_mask = (input_ids != self.config.pad_token_id).to(logits.device, torch.int32)
    token_indices = torch.arange(input_ids.shape[-1], device=logits.device, dtype=torch.int32)
    last_non_pad_token = (token_indices * non_pad_mask).argmax(-1)
else:
    last_non_pad_token = -1
"""
_PICKS_LAST_TOKEN = "pooled_logits = logits[torch.arange(batch_size, device=logits.device), last_non_pad_token]"
# Each of these holds a value for every position, padded ones too.
_BY_POSITION = {"transformer_outputs", "hidden_states", "logits"}
# These are None unless the call asks for them, and a call that does keeps its padding.
_ASKED_FOR = {*libraries.CACHE_KEYWORDS, "hidden_states", "attentions"}


class Pooling(NamedTuple):
    """A forward that scores each position, and returns the score of each row's last token."""

    # Whether the padding token is that of the text config, and not of the model's own.
    uses_text_config: bool
    # Whether it hands all the scores to its `loss_function`, if it has labels.
    calls_loss_function: bool


def pooling_of(kind: Any) -> Pooling | None:
    if not libraries.has_genuine_forward(kind):
        return None
    function = undecorated(kind.forward)
    return _pooling_of(function, function.__code__)


@functools.lru_cache(maxsize=128)
def _pooling_of(function: Any, code: Any) -> Pooling | None:
    if "last_non_pad_token" not in code.co_varnames or (tree := verified_tree(code, function.__globals__)) is None:
        return None
    texts = [ast.unparse(statement) for statement in tree.body]
    if _PICKS_LAST_TOKEN not in texts:
        return None
    finding = texts[texts.index(_PICKS_LAST_TOKEN) - 1]
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    stores = [name.id for name in names if not isinstance(name.ctx, ast.Load)]
    finds_last_token = f"{finding.replace(_TEXT_CONFIG, '')}\n".startswith(_FINDS_LAST_TOKEN)
    if not finds_last_token or stores.count("last_non_pad_token") != 3 or "input_ids" in stores:
        return None
    harmless = [name for node in ast.walk(tree) for name in _harmless_reads(node)]
    reads = [name for name in names if name.id in _BY_POSITION and isinstance(name.ctx, ast.Load)]
    if not all(name in harmless for name in reads) or not _is_first_result(tree):
        return None
    return Pooling(_TEXT_CONFIG in finding, "loss_function" in code.co_names)


def _harmless_reads(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Assign([ast.Name("hidden_states")], ast.Attribute(read, "last_hidden_state")):
            return [read]
        case ast.Assign([ast.Name("hidden_states")], ast.Subscript(read, ast.Constant(0))):
            return [read]
        case ast.Assign([ast.Name("logits")], ast.Call(ast.Attribute(ast.Name("self"), "score"), [read], [])):
            return [read]
        case ast.Assign(value=ast.Subscript(read)) if ast.unparse(node) == _PICKS_LAST_TOKEN:
            return [read]
        case ast.Attribute(read, name) if name == "device" or name in _ASKED_FOR:
            return [read]
        case ast.Call(ast.Attribute(ast.Name("self"), "loss_function"), [], keywords):
            return [each.value for each in keywords if each.arg == "logits"]
    return []


def _is_first_result(tree: ast.FunctionDef) -> bool:
    """Whether `transformer_outputs` is what the backbone returns, so that no other name holds its hidden states."""
    statements = (each for each in tree.body if not isinstance(getattr(each, "value", None), ast.Constant))
    match next(statements):
        case ast.Assign([ast.Name("transformer_outputs")], call) | ast.AnnAssign(
            ast.Name("transformer_outputs"), _, call
        ):
            return isinstance(call, ast.Call)
    return False
