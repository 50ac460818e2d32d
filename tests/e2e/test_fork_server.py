"""A worker's start when the fork server is frozen. test_operations.py kills a real one."""

import json
import os
import socket
import sys

from cluster.ray_runtime import setup_worker


def test_a_silent_server_leaves_the_start_to_ray_and_never_gets_the_command(tmp_path, monkeypatch):
    runtime_env = json.dumps({"env_vars": {setup_worker.FORK_VARIABLE: "json"}})
    arguments = ["-s", "/ray/default_worker.py", f"--serialized-runtime-env-context={runtime_env}"]
    commands = []
    monkeypatch.chdir(tmp_path)  # A socket's path has to be short.
    monkeypatch.setenv(setup_worker.SOCKET_VARIABLE, "fork")
    monkeypatch.setattr(setup_worker, "_ANSWER_S", 0.05)
    monkeypatch.setattr(sys, "argv", [setup_worker.__file__, *arguments])
    monkeypatch.setattr(os, "execv", lambda _, command: commands.append(command))
    with socket.create_server("fork", family=socket.AF_UNIX) as listener:
        setup_worker.main()
        connection, _ = listener.accept()
    with connection, connection.makefile("rb") as received:
        assert received.read() == b"json\n"
    assert commands == [[sys.executable, "/ray/setup_worker.py", *arguments]]
