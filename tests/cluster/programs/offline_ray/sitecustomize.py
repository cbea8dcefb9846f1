"""Keeps Ray from finding its own address by aiming a socket at a public one.

Ray does that in several places even with --node-ip-address, and no setting turns it off.
"""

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


sys.meta_path.insert(0, Patcher)
