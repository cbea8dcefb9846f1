#!/bin/bash
# TensorFlow in a container, one worker on each node, over EFA.
#   IMAGE=tensorflow.sqsh sbatch examples/tensorflow_efa.sbatch
#SBATCH --nodes=2 --gpus-per-node=4 --exclusive
set -euo pipefail
source shell/dist_helpers.sh

dist_run --for tensorflow --fabric efa \
    --container "${IMAGE:?name an image with TensorFlow}" --mount "${DATA:-.}" \
    -- "${PYTHON:-python}" "${PROGRAM:-examples/mirrored_training.py}"
