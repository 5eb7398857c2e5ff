"""The rotation in Triton. A program takes a few positions of a few heads, which share their cosines and sines."""

import triton
import triton.language as tl

from fusewire.runtime.launch import kernel


@triton.jit
def _rotate(x_ptr, out_ptr, cos_ptr, sin_ptr, place, heads, length, strides, heads_inside, P: tl.constexpr):
    batch, position, head = place
    placed = position < length
    live = placed & (head < heads)
    x_ptr += (batch * strides[0] + head * strides[1] + position * strides[2]) * P.unit
    head_step = tl.where(heads_inside != 0, 1, length)
    position_step = tl.where(heads_inside != 0, heads, 1)
    out_ptr += (batch * heads * length + head * head_step + position * position_step) * P.dim
    half: tl.constexpr = P.width // 2

    for start in range(0, half, P.block):
        column = (tl.arange(0, P.block) + start)[None, None, :]
        inside = column < half
        first = tl.load(x_ptr + column, live & inside).to(tl.float32)
        second = tl.load(x_ptr + half + column, live & inside).to(tl.float32)
        first_cos = tl.load(cos_ptr + column, placed & inside).to(tl.float32)
        second_cos = tl.load(cos_ptr + half + column, placed & inside).to(tl.float32)
        first_sin = tl.load(sin_ptr + column, placed & inside).to(tl.float32)
        second_sin = tl.load(sin_ptr + half + column, placed & inside).to(tl.float32)
        if P.transpose:
            first_sin, second_sin = -second_sin, -first_sin
        dtype: tl.constexpr = out_ptr.dtype.element_ty
        tl.store(out_ptr + column, (first * first_cos - second * first_sin).to(dtype), live & inside)
        tl.store(out_ptr + half + column, (second * second_cos + first * second_sin).to(dtype), live & inside)
    for start in range(P.width, P.dim, P.block):
        column = (tl.arange(0, P.block) + start)[None, None, :]
        tl.store(out_ptr + column, tl.load(x_ptr + column, live & (column < P.dim)), live & (column < P.dim))


@kernel
def rope(
    q_ptr,
    k_ptr,
    cos_ptr,
    sin_ptr,
    q_out_ptr,
    k_out_ptr,
    length: tl.int64,
    table_batch_rows: tl.int64,
    table_position_rows: tl.int64,
    q_heads: tl.int64,
    q_heads_inside: tl.int32,
    q_batch_stride: tl.int64,
    q_head_stride: tl.int64,
    q_position_stride: tl.int64,
    k_heads: tl.int64,
    k_heads_inside: tl.int32,
    k_batch_stride: tl.int64,
    k_head_stride: tl.int64,
    k_position_stride: tl.int64,
    P: tl.constexpr,
):
    """Strides come in units of `P.unit` elements, which shows the compiler how far they are aligned."""
    q_groups = tl.cdiv(q_heads, P.heads).to(tl.int32)
    groups = q_groups + tl.cdiv(k_heads, P.heads).to(tl.int32)
    spans = tl.cdiv(length, P.positions).to(tl.int32)
    group, span = tl.program_id(0) % groups, tl.program_id(0) // groups
    batch = (span // spans).to(tl.int64)
    position = (tl.arange(0, P.positions) + (span % spans).to(tl.int64) * P.positions)[:, None, None]
    table = (batch * table_batch_rows + position * table_position_rows) * P.width
    head = tl.arange(0, P.heads).to(tl.int64)[None, :, None]
    cos_ptr += table
    sin_ptr += table
    if group < q_groups:
        place = batch, position, head + group * P.heads
        strides = q_batch_stride, q_head_stride, q_position_stride
        _rotate(q_ptr, q_out_ptr, cos_ptr, sin_ptr, place, q_heads, length, strides, q_heads_inside, P)
    else:
        place = batch, position, head + (group - q_groups) * P.heads
        strides = k_batch_stride, k_head_stride, k_position_stride
        _rotate(k_ptr, k_out_ptr, cos_ptr, sin_ptr, place, k_heads, length, strides, k_heads_inside, P)
