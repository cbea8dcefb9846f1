"""A driver for `dist_run --for ray`. It runs one task on each node of the cluster."""

import socket

import ray

ray.init()


@ray.remote(num_cpus=1)
def host_name() -> str:
    return socket.gethostname()


resources = [{f"node:{node['NodeManagerAddress']}": 0.01} for node in ray.nodes()]
hosts = ray.get([host_name.options(resources=own).remote() for own in resources])
total = ray.cluster_resources()
print(f"{total['CPU']:.0f} CPUs and {total.get('GPU', 0):.0f} GPUs on {' '.join(sorted(hosts))}")
