"""The process that becomes `mooncake_master`, which knows where each value is and evicts."""

import importlib.util
import math
import os
import sys
from pathlib import Path

import msgspec

from engine.child_process import join_parent
from engine.protocol.address import Address


class MasterSettings(msgspec.Struct, frozen=True):
    address: Address
    admin: Address  # The master's HTTP server cannot be switched off.
    lease_s: float = 1.0  # A read that takes longer fails.


def master_program() -> Path | None:
    package = importlib.util.find_spec("mooncake")
    folders = (package and package.submodule_search_locations) or ()
    return next(filter(Path.is_file, (Path(f) / "mooncake_master" for f in folders)), None)


def main() -> None:
    settings, connection = join_parent(MasterSettings)
    connection.close()
    flags = {
        "rpc_address": settings.address.host,
        "rpc_port": settings.address.port,
        "metrics_host": settings.admin.host,
        "metrics_port": settings.admin.port,
        "enable_metric_reporting": "false",
        "rpc_thread_num": 2,
        # What was read or found is kept for this long, at the cost of newer values.
        "default_kv_lease_ttl": math.ceil(1000 * settings.lease_s),
        # A worker that dies during a write leaves its keys taken, and then their memory.
        "put_start_discard_timeout_sec": 5,
        "put_start_release_timeout_sec": 30,
        "logtostderr": "true",
        "minloglevel": 1,  # Otherwise every eviction would be logged.
    }
    if not (program := master_program()):
        sys.exit("the Mooncake package has no mooncake_master")
    print(f"mooncake_master starts on {settings.address}", flush=True)
    os.execv(program, [str(program), *(f"--{name}={value}" for name, value in flags.items())])


if __name__ == "__main__":
    main()
