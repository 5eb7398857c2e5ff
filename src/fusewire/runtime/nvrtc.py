"""Compiling CUDA C++ for Hopper at run time, with the NVRTC that comes with torch's CUDA wheels."""

import contextlib
import hashlib
import importlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++17", b"--device-as-default-execution-space"]
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fusewire")
    return Path(os.environ.get("FUSEWIRE_CACHE_DIR") or default)


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(importlib.import_module("cuda.bindings.nvrtc"), f"nvrtc{name}")(*arguments)
    if status:
        raise RuntimeError(f"nvrtc{name} failed with {status.name}")
    return results


def _text(program: Any, what: str) -> bytes:
    text = bytes(_call(f"Get{what}Size", program)[0])
    _call(f"Get{what}", program, text)
    return text


def compile_anew(source: str, headers: Mapping[str, str], *options: bytes, form: str = "CUBIN") -> tuple[bytes, str]:
    """The machine code or its "PTX", and what the compiler had to say."""
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    (program,) = _call("CreateProgram", source.encode(), b"kernel.cu", len(texts), texts, names)
    try:
        _call("CompileProgram", program, len(_OPTIONS) + len(options), [*_OPTIONS, *options])
        return _text(program, form), _text(program, "ProgramLog").decode()
    except RuntimeError as error:
        raise RuntimeError(f"{error}: {_text(program, 'ProgramLog').decode()}") from None
    finally:
        _call("DestroyProgram", program)


def build(source: str, headers: Mapping[str, str]) -> bytes:
    """The machine code, from the disk if it is there and whole.

    A file starts with the digest of the rest, and appears under its name only once it is written. So processes can
    share the folder, and a folder that cannot be used only costs the time to compile.
    """
    key = repr((_call("Version"), _OPTIONS, source, sorted(headers.items())))
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code, _ = compile_anew(source, headers)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (draft := Path(scratch, path.name)).write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
    return code
