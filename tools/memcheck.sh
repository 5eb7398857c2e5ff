#!/bin/sh
# Tests the Triton kernels under compute-sanitizer's memcheck. Usage: memcheck.sh PYTHON [pytest's arguments]
set -eu
python=$1
shift

# torch's own kernels are left out, which would take most of the time.
kernels='^(forward|backward|_fold|gemm|row_pass|recast|largest|multiply_pairs|softmax|rope)$'
# In the allocator's large blocks an overrun would go unseen. CUDA graphs need them: set this to 0 for those tests.
export PYTORCH_NO_CUDA_MEMORY_CACHING="${PYTORCH_NO_CUDA_MEMORY_CACHING:-1}"
exec compute-sanitizer --tool memcheck --target-processes all --kernel-name "regex=$kernels" \
    --show-backtrace device --report-api-errors no --launch-timeout 0 --error-exitcode 1 "$python" -m pytest -q "$@"
