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
init_dist_env
echo "The ranks meet at $MASTER_ADDR:$MASTER_PORT"

ranks=()
for rank in 0 1 2 3; do
    RANK=$rank WORLD_SIZE=4 .venv/bin/python examples/sum_ranks.py &
    ranks+=($!)
done
for pid in "${ranks[@]}"; do wait "$pid"; done
