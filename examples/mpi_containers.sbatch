#!/bin/bash
# An MPI program whose MPI exists only in the image. With `bash` for `sbatch`, it runs on one machine.
#   IMAGE=registry.example.org/team/mpi:1 sbatch examples/mpi_containers.sbatch
#SBATCH --nodes=2 --ntasks-per-node=2
set -euo pipefail
source shell/dist_helpers.sh

dist_mpirun --container "${IMAGE:?name an image with MPI}" --pull-timeout 600 \
    --log-dir "${LOGS:-logs}" \
    -- python3 "${PROGRAM:-examples/mpi_allreduce.py}"
