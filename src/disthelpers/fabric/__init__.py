"""Turns a node's hardware into variables for NCCL, RCCL, libfabric, UCX, Gloo and Open MPI."""
