"""Finding a chunk, and reading and writing its tiles. `P` is a `plans.Sizes`.

Between the kernels, tensors are stacks of whole tiles by slot and head, padded with zeros. So only the caller's
tensors need masks, and nothing of one sequence is ever loaded for another. The values' columns are cut into parts.
A tile's index is called `shared` where it counts key heads, and `own` where it counts heads.
"""

import triton
import triton.language as tl

from fusewire.kernels import delta_rule
from fusewire.kernels.triton.functions import LOG2_E

CHUNK = tl.constexpr(delta_rule.CHUNK)
# A decay of this logarithm is zero in float32, as all stronger ones are.
_STRONGEST = tl.constexpr(-128.0)


@triton.jit
def _bound(cu_seqlens_ptr, sequence, tokens):
    """Clamped, so that wrong bounds cause no stray access."""
    return tl.minimum(tl.maximum(tl.load(cu_seqlens_ptr + sequence), 0), tokens)


@triton.jit
def find_sequence(cu_seqlens_ptr, sequence, tokens):
    """Its first slot, its first token and its length."""
    start = _bound(cu_seqlens_ptr, sequence, tokens)
    length = _bound(cu_seqlens_ptr, sequence + 1, tokens) - start
    return (start // CHUNK + sequence).to(tl.int64), start.to(tl.int64), length


@triton.jit
def _find_chunk(cu_seqlens_ptr, slot, tokens, sequences):
    """The slot's first token, and how many its sequence has from there on. That is not positive for an empty slot."""
    low, high = sequences * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = _bound(cu_seqlens_ptr, middle, tokens) // CHUNK + middle <= slot
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
    first_slot, start, length = find_sequence(cu_seqlens_ptr, low, tokens)
    before = tl.maximum(slot - first_slot, 0) * CHUNK
    return start + before, (length - before).to(tl.int32)


@triton.jit
def locate_chunk(cu_seqlens_ptr, tokens, sequences, P: tl.constexpr):
    """For a program of one slot and key head: that head, its tiles' index, and the results of `_find_chunk`."""
    first, count = _find_chunk(cu_seqlens_ptr, tl.program_id(0) // P.key_heads, tokens, sequences)
    return tl.program_id(0) % P.key_heads, tl.program_id(0).to(tl.int64), first, count


@triton.jit
def _tile(pointer, index, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return pointer + index * (ROWS * COLUMNS) + (tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def key_tile(pointer, shared, P: tl.constexpr):
    return _tile(pointer, shared, CHUNK, P.key_tile)


@triton.jit
def pair_tile(pointer, index):
    return _tile(pointer, index, CHUNK, CHUNK)


@triton.jit
def error_tile(pointer, own, part, P: tl.constexpr):
    return _tile(pointer, own * P.parts + part, CHUNK, P.value_tile)


@triton.jit
def state_tile(pointer, own, part, P: tl.constexpr):
    return _tile(pointer, own * P.parts + part, P.key_tile, P.value_tile)


@triton.jit
def by_token(pointer, index):
    """The addresses of one vector in a stack of them, each with a number for every token of a chunk."""
    return pointer + index * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def _rows(pointer, first, count, head, part, STRIDE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """One `part` of a head's columns in the caller's tensor, for at most `count` tokens from the `first` on."""
    row, column = tl.arange(0, CHUNK)[:, None], part * TILE + tl.arange(0, TILE)[None, :]
    mask = row < count
    if WIDTH % TILE:
        mask &= column < WIDTH
    return pointer + (first * STRIDE + head * WIDTH) + (row * STRIDE + column), mask


@triton.jit
def load_keys(pointer, first, count, key_head, STRIDE: tl.constexpr, P: tl.constexpr):
    addresses, mask = _rows(pointer, first, count, key_head, 0, STRIDE, P.key_width, P.key_tile)
    return tl.load(addresses, mask, 0.0)


@triton.jit
def store_keys(pointer, x, first, count, key_head, STRIDE: tl.constexpr, P: tl.constexpr):
    addresses, mask = _rows(pointer, first, count, key_head, 0, STRIDE, P.key_width, P.key_tile)
    tl.store(addresses, x.to(pointer.dtype.element_ty), mask)


@triton.jit
def load_values(pointer, first, count, head, part, STRIDE: tl.constexpr, P: tl.constexpr):
    addresses, mask = _rows(pointer, first, count, head, part, STRIDE, P.value_width, P.value_tile)
    return tl.load(addresses, mask, 0.0)


@triton.jit
def store_values(pointer, x, first, count, head, part, STRIDE: tl.constexpr, P: tl.constexpr):
    addresses, mask = _rows(pointer, first, count, head, part, STRIDE, P.value_width, P.value_tile)
    tl.store(addresses, x.to(pointer.dtype.element_ty), mask)


@triton.jit
def load_gate(pointer, first, count, head, P: tl.constexpr):
    token = tl.arange(0, CHUNK)
    return tl.load(pointer + (first * P.heads + head) + token * P.heads, token < count, 0.0).to(tl.float32)


@triton.jit
def store_gate(pointer, x, first, count, head, P: tl.constexpr):
    token = tl.arange(0, CHUNK)
    x = x.to(tl.float32).to(pointer.dtype.element_ty)
    tl.store(pointer + (first * P.heads + head) + token * P.heads, x, token < count)


@triton.jit
def for_sums(x, P: tl.constexpr):
    """The decays and their gradients are differences of sums, which need more digits than the result has."""
    if P.is_float32:
        x = x.to(tl.float64)
    return x


@triton.jit
def running_logs(g, P: tl.constexpr):
    """The logarithm of the decay from the chunk's start to each token, to the base 2."""
    return tl.cumsum(for_sums(tl.where(g < _STRONGEST, _STRONGEST, g), P), 0) * LOG2_E


@triton.jit
def last_of(logs):
    return tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, logs, 0.0))


@triton.jit
def decay(logs):
    return tl.exp2(logs.to(tl.float32))


@triton.jit
def decay_between(logs):
    """From a column's token to a row's, and zero where the column's comes later."""
    token = tl.arange(0, CHUNK)
    return decay(tl.where(token[:, None] >= token[None, :], logs[:, None] - logs[None, :], float("-inf")))


@triton.jit
def product(a, b, addend=None):
    return tl.dot(a, b, addend, input_precision="ieee")
