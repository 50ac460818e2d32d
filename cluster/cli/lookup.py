"""Which cluster a command is about."""

from cluster.supervisor.state import ClusterError, State, StateFolder
from engine.errors import ConfigError


def choose_folder(name: str | None, candidates: list[StateFolder]) -> StateFolder | None:
    if name is not None:
        return StateFolder.named(name)
    if len(candidates) > 1:
        names = ", ".join(folder.name for folder in candidates)
        raise ConfigError(f"there are several clusters. Name one of: {names}")
    return next(iter(candidates), None)


def running_cluster(name: str | None, or_node: bool = False) -> State:
    states = [(folder, state) for folder in StateFolder.all() if (state := folder.running())]
    clusters = [folder for folder, state in states if not state.is_node]
    folder = choose_folder(name, clusters or [folder for folder, _ in states])
    if folder and (state := folder.running()):
        if state.is_node and not or_node:
            raise ClusterError(f"this host has only joined {state.url}. Run the command there")
        return state
    last = folder and folder.read()
    cause = f" It ended because {last.error}" if last and last.error else ""
    raise ClusterError(f"{not_running(name)}. Start one with `cluster up FILE`.{cause}")


def not_running(name: str | None) -> str:
    return f"no cluster named {name} is running" if name else "no cluster is running"
