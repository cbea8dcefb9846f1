#!/bin/sh
# Prints where this rank may run, and with how many threads.
cpus=$(awk '/Cpus_allowed_list/ { print $2 }' /proc/self/status)
echo "{\"rank\": $RANK, \"cpus\": \"$cpus\", \"threads\": \"${OMP_NUM_THREADS:-}\"}"
