#!/usr/bin/env bash
# Runs the tests in a venv with the pinned versions. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=launch/setup_venv.sh
source launch/setup_venv.sh
setup_venv "[dev]"

# With PYTHONDONTWRITEBYTECODE set, each launch would compile them anew.
python -m compileall -q dstrainer tests/support

# A file's tests share its launches, so each file stays with one worker.
exec python -m pytest --numprocesses 2 --dist loadfile "$@"
