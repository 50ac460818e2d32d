"""Ray runs this script, in place of its own of the same name, for an actor with a runtime env.

It has the host's fork server start the actors that ask for that, and leaves the others to Ray's
script. It imports only the standard library, since every such start waits for it.
"""

import contextlib
import json
import os
import socket
import sys

SOCKET_VARIABLE = "KVBATON_FORK_SERVER"
# An actor asks for a fork with this variable. It lists further modules for the server to import.
FORK_VARIABLE = "KVBATON_FORK"
_RUNTIME_ENV_OPTION = "--serialized-runtime-env-context="
_OWN_OPTIONS = (_RUNTIME_ENV_OPTION, "--language=")
# The server may still be importing torch. Ray gives up on a start after a minute.
_ANSWER_S = 30


def _runtime_variables(options: list[str]) -> dict[str, str]:
    for option in options:
        if option.startswith(_RUNTIME_ENV_OPTION):
            return dict(json.loads(option.removeprefix(_RUNTIME_ENV_OPTION))["env_vars"])
    return {}


def _run_forked(command: list[str], modules: str) -> bool:
    """Returns when the worker has ended, or at once with False if no fork has taken it on."""
    request = json.dumps({"command": command, "environment": dict(os.environ)})
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.settimeout(_ANSWER_S)
            connection.connect(os.environ[SOCKET_VARIABLE])
            connection.sendall(modules.encode() + b"\n")
            # The command waits for the fork's greeting, so that a late fork never gets it.
            if not connection.recv(1):
                return False
            connection.sendall(request.encode() + b"\n")
        except OSError:
            return False
        # Ray remembers this pid, so it must not go to another process while the worker runs.
        connection.settimeout(None)
        with contextlib.suppress(OSError):
            connection.recv(1)
    return True


def main() -> None:
    """The arguments are Python's flags, the script of Ray's worker, and that script's options."""
    arguments = sys.argv[1:]
    script = next(each for each in arguments if not each.startswith("-"))
    options = arguments[arguments.index(script) + 1 :]
    command = [script, *(each for each in options if not each.startswith(_OWN_OPTIONS))]
    modules = _runtime_variables(options).get(FORK_VARIABLE)
    if modules is None or not _run_forked(command, modules):
        rays_own = os.path.join(os.path.dirname(script), "setup_worker.py")
        os.execv(sys.executable, [sys.executable, rays_own, *arguments])


if __name__ == "__main__":
    main()
