#!/bin/bash
# MPI on AMD GPUs or Hygon DCUs, with one rank for each. Load your MPI's module first.
#   sbatch examples/mpi_rocm.sbatch
#SBATCH --nodes=2 --gres=dcu:4 --ntasks-per-node=4 --cpus-per-task=4
set -euo pipefail
source shell/dist_helpers.sh

dist_mpirun -- "${PYTHON:-python}" "${PROGRAM:-examples/mpi_allreduce.py}"
