#!/usr/bin/env bash
# Runs the core tests at one end of the supported versions: launch/test_versions.sh oldest|newest [pytest arguments]
#   oldest   Python 3.11, with torch and transformers at the lower bounds in setup.cfg
#   newest   Python 3.12, with the newest releases that setup.cfg allows
# The venv is build/venv-END in the checkout, or $DSTRAINER_VENV. $PYTHON chooses the interpreter of a new one.
set -euo pipefail
cd "$(dirname "$0")/.."

core_tests=(
    tests/zero/test_activations.py
    tests/zero/test_bus_traffic.py
    tests/tasks/test_causal_lm.py
    tests/checkpoint/test_checkpoint_format.py
    tests/zero/test_deepspeed_contract.py
    tests/integration/test_device.py
    tests/update/test_ema.py
    tests/export/test_export.py
    tests/optim/test_host_adamw.py
    tests/utils/test_hub_kernels.py
    tests/zero/test_lean_offload.py
    tests/integration/test_parity.py
    tests/plan/test_plan.py
    tests/training/test_resume.py
    tests/integration/test_simulated_device.py
    tests/tasks/test_video_runs.py
)

lower_bound() {
    sed -n "s/^ *$1>=\([0-9.]*\).*/\1/p" setup.cfg
}

end=${1:-}
case $end in
oldest)
    python=python3.11
    # Later releases of transformers require `kernels`. Without it the tests of hub kernels would skip.
    versions=("torch==$(lower_bound torch)" "transformers[kernels]==$(lower_bound transformers)")
    ;;
newest)
    python=python3.12
    versions=(--upgrade --upgrade-strategy eager)
    ;;
*)
    echo "usage: $0 oldest|newest [pytest arguments]" >&2
    exit 2
    ;;
esac
shift

venv=${DSTRAINER_VENV:-$PWD/build/venv-$end}
[[ -x $venv/bin/pip ]] || "${PYTHON:-$python}" -m venv "$venv"
export PATH="$venv/bin:$PATH"
# If the other scripts share this venv, they must install their pinned versions again.
rm -f "$venv"/.installed*
echo "Installing the $end versions into $venv"
pip install --quiet "${versions[@]}" --editable ".[dev]"

python --version
pip list --format freeze |
    grep -iE '^(accelerate|bitsandbytes|deepspeed|diffusers|huggingface.hub|kernels|numpy|peft|safetensors|torch|transformers)=='

exec python -m pytest "${core_tests[@]}" "$@"
