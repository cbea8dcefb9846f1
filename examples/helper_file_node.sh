#!/bin/bash
# What each node of helper_file.sbatch runs.
set -euo pipefail
source shell/dist_helpers.sh

load_fabric_env
run_with_retry "torchrun --nnodes=$SLURM_JOB_NUM_NODES --node-rank=$SLURM_NODEID
    --nproc-per-node=$SLURM_GPUS_ON_NODE --master-addr=$PRIMARY --master-port=$PRIMARY_PORT $1"
