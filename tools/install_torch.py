"""Install torch for `make`: the default build where there is a GPU, and a CPU build, gigabytes smaller, elsewhere."""

import importlib.util
import shutil
import subprocess
import sys

VERSION = "2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def install(*arguments: str, quiet: bool = False) -> bool:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
    return subprocess.run(command, capture_output=quiet).returncode == 0


def has_nvidia_gpu() -> bool:
    return (
        bool(shutil.which("nvidia-smi")) and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    )


def main() -> bool:
    if importlib.util.find_spec("torch") is not None:
        return True
    print(f"Installing torch {VERSION}", flush=True)
    if sys.platform == "linux" and not has_nvidia_gpu():
        # pip's own sources come first, for machines behind a mirror.
        cpu_build = f"torch=={VERSION}+cpu"
        if install(cpu_build, quiet=True) or install(cpu_build, "--index-url", CPU_INDEX, quiet=True):
            return True
        print("No CPU build of torch is within reach, so the default build is installed", flush=True)
    return install(f"torch=={VERSION}")


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
