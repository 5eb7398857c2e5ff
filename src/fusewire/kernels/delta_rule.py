"""What the gated delta rule's passes take and give, on every back end.

`q` and `k` are [tokens, key heads, K], `v` is [tokens, heads, V], and `g` and `beta` are [tokens, heads].
Consecutive heads share a key head. A state is [sequences, heads, K, V].

`cu_seqlens` is int32, on the device of `v`, and runs from 0 to the number of tokens. A repeated bound is an empty
sequence, whose final state is its initial one. No back end reads it on the host. Without it the tokens are one
sequence, or the tensors have a leading batch dimension, and each row of the batch is a sequence.

Tensors may have any strides and floating-point dtypes. The kernels need no copy of a `q`, `k`, `v` or gradient whose
heads lie side by side in each token's row, however far apart the rows are. Results are new and contiguous.
"""

from typing import NamedTuple

from torch import Tensor

# The tokens of a sequence that are solved together. The state is carried only from one chunk to the next.
CHUNK = 64
# Narrower keys overlap so much that such a chunk's sums cancel, beyond float32's tolerance. They take short chunks.
LEAST_KEY_WIDTH, SHORT_CHUNK = 8, 8
# Added to the sum of squares by `normalize_qk`.
NORM_EPS = 1e-6


class DeltaRuleKept(NamedTuple):
    """What saves backward a forward pass: three times the bytes of `v` where K is 128, and a state per sequence.

    It means something only to the back end that made it. Backward does not change it.
    """

    # The state before each chunk.
    states: Tensor
    # Each value, less what the state recalled for its key.
    errors: Tensor


class DeltaRuleResult(NamedTuple):
    # It has the shape and dtype of `v`.
    output: Tensor
    # In float32, if `return_state` asked for it.
    final_state: Tensor | None
    # None unless `keep` asked for it. The reference never keeps anything.
    kept: DeltaRuleKept | None


class DeltaRuleGradients(NamedTuple):
    """Each has the shape and dtype of its tensor."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None


def count_slots(tokens: int, sequences: int, chunk: int = CHUNK) -> int:
    """Room for the chunks of any sequences. Sequence `s` has the slots from `cu_seqlens[s] // chunk + s` on.

    So each sequence finds its own without a sum over the others. Its last slot may hold no token.
    """
    return tokens // chunk + sequences
