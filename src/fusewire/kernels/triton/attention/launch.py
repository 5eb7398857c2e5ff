"""Starting the attention kernels. `kernels.attention.Attention` describes these functions."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.kernels.attention import TILE, ScoreRule
from fusewire.kernels.triton.attention import backward, forward
from fusewire.kernels.triton.attention.configs import Config, Tiling, is_tuned_for, tilings_for
from fusewire.kernels.triton.overlap import follower
from fusewire.runtime import devices
from fusewire.runtime.launch import Described, Launch
from fusewire.runtime.tensors import aligned, dense, empty_like

_NO_WINDOW = 2**30


class _Problem(NamedTuple):
    device: int
    heads: int
    key_heads: int
    width: int
    has_window: bool
    has_cap: bool
    # Those of the rows of q, k and v, and in backward of the result's gradient.
    strides: tuple[int, ...]


class _Plan(NamedTuple):
    launch: Launch
    programs_per_tile: int
    teams_per_key_head: int


def has_attention(device: int, dtype: torch.dtype, width: int, has_flash: bool = False) -> bool:
    gpu = devices.gpu(device)
    return dtype.itemsize == 2 and tilings_for(gpu, width) is not None and (is_tuned_for(gpu) or not has_flash)


def _problem(q: Tensor, k: Tensor, inputs: list[Tensor], rule: ScoreRule) -> _Problem:
    _, heads, width = q.shape
    # A batch of short sequences has no window. Wide heads always take one, to spare a second compilation.
    has_window, strides = rule.window is not None or width > 128, tuple([x.stride(0) for x in inputs])
    return _Problem(q.get_device(), heads, k.shape[1], width, has_window, rule.soft_cap is not None, strides)


def _scalars(rule: ScoreRule) -> tuple[float, float, int]:
    return rule.scale, rule.soft_cap or 1.0, _NO_WINDOW if rule.window is None else rule.window


def _plan(problem: _Problem, kernel: Any, tiling: Tiling) -> _Plan:
    device, heads, key_heads, width, has_window, has_cap, strides = problem
    rows, step, warps, stages, roles, most_registers, is_described, _ = tiling
    teams = tiling.teams_per_key_head(heads, key_heads)
    shape = heads, heads // key_heads, width, has_window, has_cap
    config = Config(*shape, rows, step, warps, roles, teams, is_described, *(() if is_described else strides))
    owns_keys = kernel is backward.key_gradients
    heights = (step, rows, rows, step) if owns_keys else (rows, step, step, rows)
    described: list[Described | None]
    described = [Described(place, stride, [heights[place], width]) for place, stride in enumerate(strides)]
    if owns_keys:
        described += [Described(place, TILE, [1, step]) if config.describes_statistics else None for place in (5, 6)]
    elif kernel is backward.query_gradient:
        described.append(Described(7, heads * width, [rows, width]))
    described = described if is_described else [None] * len(described)
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": most_registers}
    launch = follower(devices.gpu(device), kernel, config, described=described, **options)
    return _Plan(launch, TILE // rows * (key_heads * teams * roles if owns_keys else heads), teams)


@functools.cache
def _plans(problem: _Problem, is_forward: bool) -> tuple[_Plan, ...]:
    tilings = tilings_for(devices.gpu(problem.device), problem.width)
    assert tilings is not None
    if is_forward:
        return (_plan(problem, forward.attention, tilings.forward),)
    return _plan(problem, backward.query_gradient, tilings.queries), _plan(
        problem, backward.key_gradients, tilings.keys
    )


def attention_fwd(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, tiles: Tensor, rule: ScoreRule
) -> tuple[Tensor, Tensor]:
    inputs, count = [aligned(x.flatten(1)) for x in (q, k, v)], tiles.shape[1]
    problem = _problem(q, k, inputs, rule)
    y, log_sums = empty_like(q), q.new_empty((count * problem.heads, TILE), dtype=torch.float32)
    ((launch, programs, _),) = _plans(problem, True)
    launch(problem.device, count * programs, (*inputs, tiles, dense(sinks), y, log_sums), *_scalars(rule))
    return y, log_sums


def attention_bwd(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    y: Tensor,
    log_sums: Tensor,
    tiles: Tensor,
    rule: ScoreRule,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    inputs, count = [aligned(x.flatten(1)) for x in (q, k, v, dy)], tiles.shape[1]
    problem, scalars = _problem(q, k, inputs, rule), _scalars(rule)
    (for_queries, query_programs, _), (for_keys, key_programs, teams) = _plans(problem, False)
    dq, means = empty_like(q), empty_like(log_sums)
    by_team = None if teams == 1 else k.new_empty((2, *k.shape[:2], teams, problem.width))
    dk, dv = (empty_like(k), empty_like(v)) if by_team is None else by_team.unbind()
    shares = None if sinks is None else log_sums.new_empty(count * query_programs)
    tensors = *inputs, tiles, log_sums, means, y.flatten(1), dense(sinks), dq, shares
    for_queries(problem.device, count * query_programs, tensors, *scalars)
    for_keys(problem.device, count * key_programs, (*inputs, tiles[1], log_sums, means, dk, dv), *scalars)
    if by_team is not None:
        dk, dv = by_team.sum(3).unbind()
    dsinks = None if sinks is None or shares is None else shares.view(-1, problem.heads).sum(0).to(sinks.dtype)
    return dq, dk, dv, dsinks
