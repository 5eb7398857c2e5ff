"""A patched model's `generate`, which keeps transformers' loop and decodes each token from a graph."""

import functools
import threading
from typing import Any

from torch import nn

from fusewire.patching.generation.rollout import Rollout
from fusewire.patching.state import Fusion
from fusewire.runtime import scopes


class _Current(threading.local):
    rollout: Rollout | None = None


current = _Current()


def is_decoding() -> bool:
    return current.rollout is not None and current.rollout.is_decoding


class GenerateFusion(Fusion):
    # What became of the last call.
    outcome: str | None = None

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        rollout, outer = Rollout(module), current.rollout

        def leave() -> None:
            current.rollout, self.outcome = outer, rollout.described()
            rollout.end()

        generate = functools.partial(type(module).generate, module, *args, **kwargs)  # type: ignore[attr-defined]
        return scopes.between(lambda: setattr(current, "rollout", rollout), generate, leave)
