#!/bin/sh
# Tests the GPU kernels under compute-sanitizer. Usage: [TOOL=racecheck] memcheck.sh PYTHON [pytest's arguments]
set -eu
python=$1
shift

tool=${TOOL:-memcheck}
kernels=$(grep -rh -A1 '^@kernel' "$(dirname "$0")/../src" --include='*.py' | sed -n 's/^def \(\w*\).*/\1/p' | paste -sd'|')
# torch's own kernels would take most of the time. But racecheck crashes on Hopper if it is told to leave any out.
only="--kernel-name regex=^(hopper_gemm|$kernels)\$"
[ "$tool" != racecheck ] || only=
# In the allocator's large blocks an overrun would go unseen. CUDA graphs need them: set this to 0 for those tests.
export PYTORCH_NO_CUDA_MEMORY_CACHING="${PYTORCH_NO_CUDA_MEMORY_CACHING:-1}"
exec compute-sanitizer --tool "$tool" --target-processes all $only \
    --show-backtrace no --report-api-errors no --launch-timeout 0 --error-exitcode 1 "$python" -m pytest -q "$@"
