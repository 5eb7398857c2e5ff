"""What `fusewire run` tells the processes of its command, through their environment."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

_VARIABLE = "FUSEWIRE_RUN"
_STARTUP = Path(__file__).with_name("startup")


class Request(NamedTuple):
    # The arguments of `patch` that were given.
    options: dict[str, Any]
    # The file that a process creates once it has a patched model.
    receipt: str

    def environment(self) -> dict[str, str]:
        """This process's own, and what makes each Python in it patch the models that it trains."""
        path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
        return {**os.environ, "PYTHONPATH": path, _VARIABLE: json.dumps(self._asdict())}


def received() -> Request | None:
    """None if a launcher has passed on the Python path, but not the rest of the environment."""
    return Request(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None
