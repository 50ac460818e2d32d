"""A supervisor's process, which runs in the cluster's state folder.

The argument of a cluster's first supervisor is the descriptor of its lock. Every later one begins
as a standby, whose argument is its Inheritance.
"""

import os
import sys
from pathlib import Path

import msgspec

from cluster.host.process_setup import raise_file_limit, start_logging
from cluster.supervisor.state import StateFolder
from cluster.supervisor.takeover.standby import Inheritance, Standby


def main() -> None:
    folder = StateFolder(Path.cwd())
    given = msgspec.json.decode(sys.argv[1], type=int | Inheritance)
    standby = Standby(Inheritance(given) if isinstance(given, int) else given)
    watched, state = standby.inheritance.supervisor, None
    if watched and not (state := standby.take_over(folder, watched)):
        return
    start_logging(folder.logs / "supervisor.log")
    raise_file_limit()
    from cluster.supervisor import lifecycle  # A standby that waits does without its imports.

    if state:
        status = lifecycle.continue_cluster(folder, state, standby)
    else:
        status = lifecycle.start_cluster(folder, standby)
    os._exit(status)  # Ray's exit handlers would end a Ray that must stay, or wait for a dead one.


if __name__ == "__main__":
    main()
