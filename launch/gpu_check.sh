#!/usr/bin/env bash
# Runs the device tests and the offload benchmarks on this machine's GPU, without a network, and writes one report.
# Usage: launch/gpu_check.sh [--out DIR] [--simulated] [PART...]; see --help and docs/gpu-check.md.
# $PYTHON chooses the interpreter, which must have torch and transformers. launch/gpu_wheels.sh gathers the rest.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}

if ! "$python" -B -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: $python is not Python 3.11 or later. Set PYTHON to the interpreter that has torch." >&2
    exit 2
fi
export PYTHONPATH=$root/benchmarks${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -B -u -m gpu_check "$@"
