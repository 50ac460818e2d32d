"""Removing what a cluster has left, when no supervisor that is attached to its Ray can do it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Collection

from cluster.host.process_setup import environment_for_other_folder
from cluster.host.processes import ProcessId, kill_trees, reap_children, with_descendants
from cluster.supervisor.state import State, StateFolder

_REMOVAL_S = 60


def end_processes(folder: StateFolder, state: State, keep: Collection[ProcessId] = ()) -> None:
    """Ends the cluster's processes on this host, but not the one that calls."""
    processes = with_descendants(folder.processes(state))
    kill_trees(each for each in processes if each.pid != os.getpid() and each not in keep)
    reap_children()


def end_cluster(folder: StateFolder, state: State) -> None:
    """The state stays, since it says why the cluster has ended."""
    end_processes(folder, state)
    shutil.rmtree(state.ray_folder, ignore_errors=True)
    folder.forget_records()
    if warning := remove_from_shared_ray(folder, state):
        print(warning, file=sys.stderr)


def remove_from_shared_ray(folder: StateFolder, state: State) -> str | None:
    """Returns a warning if that failed. It takes a process, as Ray ends one that loses its head."""
    if not state.shared_ray:
        return None
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-m", "cluster.ray_runtime.detached"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=folder.path,
            env=environment_for_other_folder(),
            timeout=_REMOVAL_S,
        )
    except subprocess.TimeoutExpired:
        cause = f"it did not answer in {_REMOVAL_S} s"
    else:
        if result.returncode == 0:
            return None
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2].split(". ")[0]
    return (
        f"the Ray at {state.shared_ray.address} may still have actors of {state.name} ({cause})."
        f" If that Ray comes back, run `cluster down {state.name}` again"
    )
