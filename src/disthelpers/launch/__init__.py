"""Starts processes on the job's nodes and watches them.

The caller is the coordinator. With srun it starts one helper on each node, and talks to the helpers
over srun's own stdin and stdout, so no port is opened and no file is shared.
"""
