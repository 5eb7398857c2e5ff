#!/usr/bin/env bash
# Tests the C++ kernels under AddressSanitizer and UBSan. Usage: sanitize.sh PYTHON [pytest's arguments]
set -euo pipefail
python=$1
shift
site=$PWD/build/sanitize/site
instruction_sets=$("$python" -c 'from fusewire.runtime import native; print(*native.allowed(), sep=";")')

"$python" -m pip install --quiet --no-deps --no-build-isolation --upgrade --target "$site" . \
    --config-settings build-dir=build/sanitize/cmake \
    --config-settings cmake.build-type=RelWithDebInfo \
    --config-settings "cmake.define.FUSEWIRE_INSTRUCTION_SETS=$instruction_sets" \
    --config-settings cmake.define.FUSEWIRE_SANITIZE=address,undefined

PYTHONPATH=$site:$("$python" -c 'import os, sys; print(os.pathsep.join(sys.path[1:]))')
# Python is not built with the sanitizer, whose runtime must come first and must find the C++ one to wrap `throw`.
LD_PRELOAD="$(${CXX:-g++} -print-file-name=libasan.so) $(${CXX:-g++} -print-file-name=libstdc++.so)"
export PYTHONPATH LD_PRELOAD ASAN_OPTIONS=detect_leaks=0
# -S keeps the editable install from taking over the import. A sanitizer's report must not be captured.
"$python" -S -m pytest -q --capture=sys \
    -k '(avx2 or avx512 or neon or kernels_are_built) and not (compile or opcheck or caps)' "$@"
