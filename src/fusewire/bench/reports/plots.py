"""Plots as self-contained SVG."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from fusewire.bench.reports import figures
from fusewire.bench.reports.escaping import for_html
from fusewire.bench.results import OURS, Row

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")
_WIDTH, _MARGIN, _CHARACTER = 820, 56, 7
_LONGEST_LABEL = 52


def _text(x: float, y: float, text: str, anchor: str = "start", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{more}>{for_html(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str = "#dddddd") -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" stroke="{colour}"/>'


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _legend(names: Sequence[str]) -> tuple[list[str], float]:
    """The parts, and the height down to the plot."""
    parts, x, y = [], 12.0, 42.0
    for index, name in enumerate(names if len(names) > 1 else ()):
        if x + _CHARACTER * len(name) > _WIDTH - 20:
            x, y = 12, y + 18
        parts += [
            f'<rect x="{x}" y="{y - 10}" width="11" height="11" fill="{_colour(index)}"/>',
            _text(x + 15, y, name),
        ]
        x += 34 + _CHARACTER * len(name)
    return parts, y + 14 if parts else 36


def _svg(title: str, height: float, parts: Sequence[str]) -> str:
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height:.0f}" width="{_WIDTH}" role="img"'
    heading = _text(12, 20, title, more=' font-weight="bold" font-size="14"')
    background = '<rect width="100%" height="100%" fill="#ffffff"/>'
    return "\n".join([f'{head} font-family="sans-serif" font-size="12">', background, heading, *parts, "</svg>"])


def _ticks(low: float, high: float) -> list[float]:
    """Round values that span low to high."""
    span = max(high - low, 1e-6 * abs(high), 1e-9) / 6
    power = 10 ** math.floor(math.log10(span))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def bars(title: str, values: Mapping[str, Mapping[str, float]]) -> str:
    """Horizontal bars from 0, a group per label and a colour per series, with a line at 1."""
    series = list(dict.fromkeys(name for group in values.values() for name in group))
    parts, top = _legend(series)
    left = 20 + _CHARACTER * min(max(map(len, values)), _LONGEST_LABEL)
    ticks = _ticks(0, max(1.0, *(value for group in values.values() for value in group.values())))
    scale = (_WIDTH - left - _MARGIN) / ticks[-1]
    bottom = top + sum(13 * len(group) + 6 for group in values.values())
    for tick in ticks:
        parts += [
            _line(left + tick * scale, top, left + tick * scale, bottom),
            _text(left + tick * scale, bottom + 15, f"{tick:g}", "middle"),
        ]
    parts.append(_line(left + scale, top, left + scale, bottom, "#000000"))
    y = top + 3
    for label, group in values.items():
        shown = label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"
        parts.append(_text(left - 6, y + 6.5 * len(group) + 4, shown, "end"))
        for name, value in group.items():
            colour = _colour(series.index(name))
            parts.append(f'<rect x="{left}" y="{y}" width="{value * scale:.1f}" height="12" fill="{colour}"/>')
            halo = ' font-size="11" stroke="#ffffff" stroke-width="3" paint-order="stroke"'
            parts.append(_text(left + value * scale + 4, y + 10, f"{value:.2f}", more=halo))
            y += 13
        y += 6
    return _svg(title, bottom + 26, parts)


def curves(title: str, series: Mapping[str, Sequence[float | None]]) -> str:
    """Loss by step, averaged over windows where there are many steps."""
    steps = max(map(len, series.values()))
    window = max(steps // 100, 1)
    points = {
        name: [
            (start + (len(found) + 1) / 2, sum(found) / len(found))
            for start in range(0, len(losses), window)
            if (found := [loss for loss in losses[start : start + window] if loss is not None])
        ]
        for name, losses in series.items()
    }
    losses = [loss for line in points.values() for _, loss in line] or [0.0]
    parts, top = _legend(list(series))
    bottom, across, up = top + 260, _ticks(0, steps), _ticks(min(losses), max(losses))

    def x_of(step: float) -> float:
        return _MARGIN + step / across[-1] * (_WIDTH - 2 * _MARGIN)

    def y_of(loss: float) -> float:
        return bottom - (loss - up[0]) / (up[-1] - up[0]) * (bottom - top)

    for tick in up:
        parts += [
            _line(x_of(0), y_of(tick), x_of(across[-1]), y_of(tick)),
            _text(_MARGIN - 6, y_of(tick) + 4, f"{tick:g}", "end"),
        ]
    parts += [_text(x_of(tick), bottom + 16, f"{tick:g}", "middle") for tick in across]
    parts.append(_text(_WIDTH / 2, bottom + 34, "step", "middle"))
    for index, line in enumerate(points.values()):
        path = " ".join(f"{x_of(step):.1f},{y_of(loss):.1f}" for step, loss in line)
        # Runs that agree lie on top of each other, so later ones are dashed.
        dashes = f' stroke-dasharray="{3 + 2 * index} 5"' * bool(index)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{_colour(index)}" stroke-width="2"{dashes}/>')
    return _svg(title, bottom + 44, parts)


def _by_case(
    operator: str, rows: Sequence[Row], series: Callable[[Row], dict[str, float]]
) -> dict[str, dict[str, float]]:
    return {row["case"].removeprefix(f"{operator} "): found for row in rows if (found := series(row))}


def _speed_ups(row: Row) -> dict[str, float]:
    return {name: found for name, entry in figures.ours(row).items() if (found := figures.speed_up(row, entry))}


def _shares(row: Row) -> dict[str, float]:
    ratios = figures.over_floor(row, figures.ours(row).get(OURS, {}))
    return {name: 1 / ratio for name, ratio in zip(figures.PASSES, ratios, strict=False)}


def plots_of(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        if row["kind"] == "training" and (
            runs := {n: e["losses"] for n, e in row["contenders"].items() if e["status"] == "ok"}
        ):
            yield curves(f"{row['case']}: training loss", runs)
    for (operator, device), group in figures.grouped(rows).items():
        for what, series in (("speed-up over the fastest peer", _speed_ups), ("share of the floor's speed", _shares)):
            if values := _by_case(operator, group, series):
                yield bars(f"{operator} on {device}: {what}", values)
