"""The releases of transformers whose blocks fusewire knows."""

import sys

from torch.torch_version import TorchVersion

# In older ones, some families keep all or part of their padding. pyproject.toml asks for the same.
_OLDEST_TRANSFORMERS = "5.4"


def why_too_old() -> str | None:
    version = getattr(sys.modules.get("transformers"), "__version__", None)
    if version is None or TorchVersion(version) >= _OLDEST_TRANSFORMERS:
        return None
    return f"transformers {version} is older than {_OLDEST_TRANSFORMERS}, the first that fusewire supports"
