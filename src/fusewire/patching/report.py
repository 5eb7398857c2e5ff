"""What `explain` returns."""

import re
from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Report:
    """Each field but `backends` maps module names to a fusion's label or a reason."""

    fused: dict[str, str]
    left: dict[str, str]
    stepped_aside: dict[str, str]
    backends: dict[str, str]

    def __repr__(self) -> str:
        if not self.fused and not self.left:
            return "Nothing is fused: fusewire.patch has not been applied to this model, or found nothing."
        lines = [f"On {device}: {backend}" for device, backend in self.backends.items()]
        sections = (
            ("Fused", self.fused),
            ("Left alone", self.left),
            ("Stepped aside in the last call", self.stepped_aside),
        )
        for title, entries in sections:
            if entries:
                lines += [f"{title} ({len(entries)}):", *_grouped(entries)]
        return "\n".join(lines)


def _grouped(entries: dict[str, str]) -> list[str]:
    """One line for the modules that differ only in their layer numbers."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, text in entries.items():
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text].append(name)
    rows = [
        (f"{pattern} ×{len(names)}" if len(names) > 1 else names[0] or "(the model)", text)
        for (pattern, text), names in groups.items()
    ]
    width = max(len(name) for name, _ in rows)
    return [f"  {name:<{width}}  {text}" for name, text in rows]
