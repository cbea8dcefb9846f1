#!/bin/bash
# DistributedDataParallel under torchrun, with one worker for each GPU.
#   sbatch examples/torchrun_ddp.sbatch
#SBATCH --nodes=4 --gpus-per-node=1 --cpus-per-gpu=4
set -euo pipefail
source shell/dist_helpers.sh

dist_run --retries 1 -- torchrun "${PROGRAM:-examples/resumable_training.py}"
