#!/bin/bash
# One script for every cluster. It runs examples/allreduce.py, or the command in its arguments.
#
#   Slurm          sbatch --nodes=3 examples/anywhere.sh
#   PBS            qsub -l select=3 examples/anywhere.sh
#   LSF            bsub -n 3 -R 'span[ptile=1]' examples/anywhere.sh
#   Grid Engine    qsub -cwd -pe mpi 3 examples/anywhere.sh
#   Flux           flux batch -N3 examples/anywhere.sh
#   ssh            DISTHELPERS_HOSTS=node[1-3] examples/anywhere.sh
#   on each node   NNODES=3 NODE_RANK=0 MASTER_ADDR=node1 examples/anywhere.sh
set -e
cd "${PBS_O_WORKDIR:-.}" # PBS starts a job in the home directory.
source shell/dist_helpers.sh
(($#)) || set -- python examples/allreduce.py
dist_run -- "$@"
