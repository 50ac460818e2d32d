"""Which cluster a command is about, and what to say if there is none."""

from cluster.host.processes import wait_for_exit
from cluster.supervisor import control
from cluster.supervisor.state import ClusterError, State, StateFolder, state_root
from engine.errors import ConfigError


def choose_folder(name: str | None, candidates: list[StateFolder]) -> StateFolder | None:
    if name is not None:
        return StateFolder.named(name)
    if len(candidates) > 1:
        names = ", ".join(folder.name for folder in candidates)
        raise ConfigError(f"there are several clusters. Name one of: {names}")
    return next(iter(candidates), None)


def latest_folder() -> list[StateFolder]:
    """Returns the folder of the cluster that was started last, if there is one."""
    started = (folder for folder in StateFolder.all() if folder.logs.is_dir())
    return sorted(started, key=lambda folder: folder.logs.stat().st_mtime)[-1:]


def running_cluster(name: str | None, or_node: bool = False) -> State:
    """Returns the state as it was last recorded. It is enough for reaching the router."""
    states = [(folder, state) for folder in StateFolder.all() if (state := folder.running())]
    clusters = [folder for folder, state in states if not state.is_node]
    folder = choose_folder(name, clusters or [folder for folder, _ in states])
    if folder and (state := folder.running()):
        if state.is_node and not or_node:
            raise ClusterError(f"this host has only joined {state.url}. Run the command there")
        return state
    raise ClusterError(_why_not_running(name))


def current_state(name: str | None) -> State:
    """Returns the state as the supervisor sees it now."""
    recorded = running_cluster(name, or_node=True)
    try:
        state = control.current_state(recorded)
    except ClusterError:
        if wait_for_exit([recorded.supervisor], 1):
            raise
        state = running_cluster(recorded.name, or_node=True)
    if not state.supervisor.find():  # Its standby is about to say so.
        state.supervision.state = "restarting"
    return state


def leftovers(folders: list[StateFolder]) -> list[str]:
    """Describes each of these clusters whose processes have outlived their supervisor."""
    return [
        f"{folder.name}'s supervisor has ended, but these processes of it remain:"
        f" {', '.join(str(process.pid) for process in processes)}. End them with"
        f" `cluster down {folder.name}`, and see `cluster logs {folder.name}`"
        for folder in folders
        if (state := folder.read())
        and not state.is_supervised
        and (processes := folder.processes(state))
    ]


def not_running(name: str | None) -> str:
    subject = f"no cluster named {name}" if name else "no cluster"
    return f"{subject} is running under {state_root()} (KVBATON_HOME chooses that folder)"


def _why_not_running(name: str | None) -> str:
    if remaining := leftovers([StateFolder.named(name)] if name else StateFolder.all()):
        return ". ".join(remaining)
    message = f"{not_running(name)}. Start one with `cluster up FILE`."
    if (folder := choose_folder(name, latest_folder())) and (last := folder.read()):
        if last.error:
            return f"{message} {last.name} ended with this error: {last.error}"
        if last.phase == "ready":
            see = f"See `cluster logs {last.name}`"
            return f"{message} {last.name}'s supervisor ended without recording a cause. {see}"
    return message
