#!/bin/sh
# Runs the cuda backend's tests and benchmarks on this machine's GPU.
# Usage: tools/gpu.sh [FOLDER]. The results are saved in FOLDER, or else in a temporary one.
set -eu
results=${1:-$(mktemp -d)}
mkdir -p "$results"
results=$(cd "$results" && pwd)
cd "$(dirname "$0")/.."
export TRITON_INTERPRET=0

# Exits 2, with the reason, where the tests would only be skipped.
python -m softmaxkit_cli run samples/logits.npy --backend cuda

# A failed step doesn't stop the rest: time on a GPU is scarce.
status=0
step() {
    file=$results/$1
    shift
    "$@" >"$file" 2>&1 || status=1
    cat "$file"
}

# Compiling takes most of the time, so the tests run side by side.
step tests.txt python -m pytest -q -n auto --maxprocesses 8 -k "cuda and not test_cuda_compiles" \
    tests/library/test_conformance.py tests/library/test_cuda_*.py tests/commands/test_cuda_commands.py
for suite in bandwidth patterns; do
    step "$suite.md" python -m softmaxkit_cli bench --gpu-suite "$suite" --format markdown
done
echo "Saved in $results"
exit $status
