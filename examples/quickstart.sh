#!/usr/bin/env bash
# Installs disthelpers into .venv, then runs a four-process job on this machine.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ ! -x .venv/bin/disthelpers ]]; then
    python3 -m venv .venv
    .venv/bin/python -m pip install --quiet --disable-pip-version-check .
fi

source shell/dist_helpers.sh
dist_info
dist_run --nproc-per-node 4 -- .venv/bin/python examples/sum_ranks.py
