"""Keeps Ray on its own nodes.

Ray finds its own address by aiming a socket at a public one, even with --node-ip-address. That
sends nothing, and is patched out here. Any request for a web address outside is logged and refused.
"""

import os
import socket
import sys
from importlib.machinery import PathFinder


class Patcher:
    @staticmethod
    def find_spec(name, path, _target=None):
        if name != "ray._common.network_utils" or not (spec := PathFinder.find_spec(name, path)):
            return None
        load = spec.loader.exec_module

        def load_and_patch(module):
            load(module)
            assert module.node_ip_address_from_perspective
            own = socket.gethostbyname(socket.gethostname())
            module.node_ip_address_from_perspective = lambda _address=None: own

        spec.loader.exec_module = load_and_patch
        return spec


def refuse_outside(event, arguments):
    if event == "socket.getaddrinfo" and isinstance(host := arguments[0], str):
        is_outside = host.startswith("169.254.") or (host[-1:].isalpha() and "." in host)
        if is_outside:
            with open(os.environ["OUTSIDE_LOG"], "a") as log:
                print(host, file=log)
            raise OSError(f"the tests may not contact {host}")


sys.meta_path.insert(0, Patcher)
sys.addaudithook(refuse_outside)
