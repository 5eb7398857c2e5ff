"""The fields of format 1 that reports read. Other fields are allowed, and ignored."""

from collections.abc import Callable, Mapping
from typing import Any

from fusewire.bench.errors import UsageError

TIMINGS = ("forward", "backward", "host_forward", "host_both", "varying_rows", "with_host")

Rule = Callable[[Any], bool]


def _text(value: Any) -> bool:
    return isinstance(value, str)


def _number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _positive(value: Any) -> bool:
    return _number(value) and value > 1e-30


def _optional(rule: Rule) -> Rule:
    return lambda value: value is None or rule(value)


def _list_of(rule: Rule) -> Rule:
    return lambda value: isinstance(value, list) and bool(value) and all(map(rule, value))


def _object(**rules: Rule) -> Rule:
    return lambda value: isinstance(value, dict) and all(rule(value.get(name)) for name, rule in rules.items())


_TIMING = _object(us=_positive, spread=_number)
_ROW: dict[str, Rule] = {
    "format": lambda value: value == 1,
    "kind": lambda value: value in ("operator", "training"),
    "case": _text,
    "backend": _text,
    "machine": _object(device=_text, versions=_object()),
    "contenders": _object(fusewire=_object()),
}
_BY_KIND: dict[str, dict[str, Rule]] = {
    "operator": {
        "operator": _text,
        "shape": _list_of(_positive),
        "forward_work": _optional(_object(unit=_text, amount=_positive)),
    },
    "training": {
        "steps": _positive,
        "fine_tuning": _optional(_object(real_share=_positive)),
        "data": _optional(
            _object(
                records=_positive,
                without_answer=_number,
                beyond_length=_number,
                ignored_fields=lambda names: isinstance(names, list) and all(map(_text, names)),
            )
        ),
        "unfinished": _optional(_list_of(_text)),
    },
}
_ENTRY: dict[str, Rule] = {"status": _text, "error": _optional(_number), "peak_bytes": _optional(_positive)}
_TRAINED: dict[str, Rule] = {
    **dict.fromkeys(("step_ms", "tokens_per_second", "first_step_seconds"), _positive),
    **dict.fromkeys(("first_pass_ms", "new_batches_ms", "reserved_bytes"), _optional(_positive)),
    **dict.fromkeys(("kernel_total_ms", "warm_up_seconds", "trained_parameters"), _optional(_positive)),
    "spread": _optional(_number),
    "losses": _list_of(_optional(_number)),
    "held_out_loss": _optional(_number),
    "verdict": _optional(_list_of(_text)),
    "kernel_ms": _optional(lambda value: isinstance(value, dict) and all(map(_number, value.values()))),
}


def _check(fields: Any, rules: Mapping[str, Rule], prefix: str = "") -> None:
    for name, rule in rules.items():
        if not isinstance(fields, dict) or not rule(fields.get(name)):
            raise UsageError(f"this is not a fusewire result: {prefix}{name} is missing or malformed")


def check(row: dict[str, Any]) -> None:
    _check(row, _ROW)
    _check(row, _BY_KIND[row["kind"]])
    for name, entry in row["contenders"].items():
        _check(entry, _ENTRY, f"{name[:40]}: ")
        trained = row["kind"] == "training" and entry["status"] == "ok"
        _check(entry, _TRAINED if trained else {key: _TIMING for key in TIMINGS if key in entry}, f"{name[:40]}: ")
