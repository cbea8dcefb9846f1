#!/bin/bash
# The pattern of pt_multinode_helper_funcs.sh: this script, and one that each node runs.
#   sbatch examples/helper_file.sbatch
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=2 --cpus-per-task=4
set -euo pipefail
source shell/dist_helpers.sh

init_node_info
echo "Primary $PRIMARY:$PRIMARY_PORT, secondaries: ${SECONDARIES//$'\n'/ }"
srun examples/helper_file_node.sh "${PROGRAM:-examples/allreduce.py}"
