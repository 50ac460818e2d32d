"""`ray start` for a node that joins a head.

Usage: python -m cluster.ray_runtime.start_node HOST OPTION...

Ray lets a node join only with the setting that also has its processes look for their address by
routing to a public one. So the setting stays off for them, and here the address is given.
"""

import sys

from cluster.ray_runtime.fork_server import use_own_setup_script


def main() -> None:
    from ray._private import ray_constants, services
    from ray.scripts.scripts import cli

    host, *options = sys.argv[1:]
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = lambda address=None: host
    use_own_setup_script()
    cli(["start", "--block", f"--node-ip-address={host}", *options])


if __name__ == "__main__":
    main()
