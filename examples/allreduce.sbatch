#!/bin/bash
#SBATCH --nodes=4 --ntasks-per-node=1
source shell/dist_helpers.sh
init_dist_env
srun disthelpers exec -- python examples/allreduce.py
