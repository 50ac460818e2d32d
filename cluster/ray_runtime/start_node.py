"""`ray start` for a node that joins a head.

Usage: python -m cluster.ray_runtime.start_node HEAD HOST OPTION...

Ray lets a node join only with the setting that also has its processes look for their address by
routing to a public one. So the setting stays off for them, and here the address is given.
"""

import sys

from cluster.ray_runtime.fork_server import use_own_setup_script
from cluster.ray_runtime.presence import PORT_LABEL


def _print_presence_port(head: str) -> None:
    """Somebody else's Ray has none. The process behind `cluster join` reads this line."""
    from ray._private.utils import get_all_node_info_until_retrieved
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    for node in get_all_node_info_until_retrieved(GcsClient(address=head)):
        if port := node.labels.get(PORT_LABEL):
            print(f"{PORT_LABEL}={port}")


def main() -> None:
    from ray._private import ray_constants, services
    from ray.scripts.scripts import cli

    head, host, *options = sys.argv[1:]
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = lambda address=None: host
    use_own_setup_script()
    _print_presence_port(head)
    cli(["start", "--block", f"--address={head}", f"--node-ip-address={host}", *options])


if __name__ == "__main__":
    main()
