#!/bin/sh
# Notes each signal, and after SIGTERM takes its time to save.
trap 'echo USR1 >>"got$RANK"' USR1
trap 'echo TERM >>"got$RANK"; sleep 3; echo saved >>"got$RANK"; exit 0' TERM
echo >"up$RANK"
while :; do
    sleep 600 &
    wait
done
