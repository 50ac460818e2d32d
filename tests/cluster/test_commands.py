"""What the commands say and do when a supervisor is frozen, dead or absent. None needs Ray."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import psutil
import pytest

from cluster.host.hub_settings import apply_hub_settings
from cluster.host.processes import ProcessId, kill_trees
from cluster.ray_runtime.bootstrap import PrivateRay
from cluster.ray_runtime.health import until_ray_is_lost
from cluster.supervisor import control, launch
from cluster.supervisor.state import ClusterError, State, StateFolder
from cluster.supervisor.takeover import standby
from engine.models.spec.cache import CacheSizes
from tests.support.clusters import ROOT, eventually, full_disk, paused
from tests.support.virtual_time import now, run

AFTER_A_HANGUP = """
import os, signal, sys
from cluster.cli import display
from cluster.cli.terminal import outlive_terminal

outlive_terminal()
os.kill(os.getpid(), signal.SIGHUP)
display.say("nobody reads this")
display.warn(["nor this"])
"""


@pytest.fixture
def state(tmp_path):
    """A ready cluster, whose supervisor is a shell with one child that is in no record."""
    (folder := StateFolder(tmp_path / "c")).lock().close()
    shell = subprocess.Popen(
        ["sh", "-c", "sleep 99 & wait"], cwd=folder.path, start_new_session=True
    )
    with shell, tempfile.TemporaryDirectory(dir="/tmp") as ray_folder:
        supervisor = psutil.Process(shell.pid)
        [child] = eventually(supervisor.children)
        processes = [ProcessId.of(supervisor), ProcessId.of(child)]
        folder.write(state := State("c", processes[0], ray_folder, "http://c", phase="ready"))
        yield state
        kill_trees(processes)


@pytest.fixture
def launch_of(tmp_path, monkeypatch):
    """Returns a function that launches a module in place of a supervisor."""
    monkeypatch.setenv("KVBATON_HOME", str(tmp_path))
    monkeypatch.setattr(launch.signal, "signal", lambda *_: None)
    return lambda module: launch.Launch("c", module, control.GetState(), url="")


def test_the_version_is_printed_and_flags_show_no_type(command):
    status, shown = command("--version")
    assert (status, shown.startswith("kvbaton 0.")) == (0, True)
    for arguments in ((), ("up",)):
        status, shown = command(*arguments, "--help")
        assert (status, "--help" in shown, "bool" in shown.lower()) == (0, True, False)


def test_down_says_where_it_looked(command, tmp_path):
    status, shown = command("down")
    assert (status, f"no cluster is running under {tmp_path}" in shown) == (0, True)


def test_what_outlives_a_supervisor_is_shown_and_ended(command, state, tmp_path):
    [child] = state.supervisor.find().children()
    orphan = ProcessId.of(child)
    with subprocess.Popen(["sleep", "99"], cwd=tmp_path / "c") as bystander:
        os.kill(state.supervisor.pid, signal.SIGKILL)
        eventually(lambda: not state.supervisor.find())
        (tmp_path / "c/logs").rmdir()
        status, shown = command("status")
        down = command("down")
        has_survived = bystander.poll() is None
        bystander.kill()
    assert (status, f"remain: {child.pid}. End them with `cluster down c`" in shown) == (1, True)
    assert (down, orphan.find(), has_survived) == ((0, "c is down.\n"), None, True)


def test_a_stopped_supervisor_is_named_and_can_be_taken_down(command, state, tmp_path):
    with paused(state.supervisor.pid):
        eventually(state.supervisor.is_stopped)
        for arguments in (["status", "--json"], ["drain", "-w", "decode-0"]):
            status, shown = command(*arguments)
            assert (status, f"`kill -CONT {state.supervisor.pid}`" in shown) == (1, True)
        assert command("down") == (0, "c is down.\n")
    assert StateFolder(tmp_path / "c").processes(state) == []


@pytest.mark.parametrize("failover", [True, False])
def test_a_standby_replaces_a_frozen_supervisor_only_with_failover(
    state, tmp_path, monkeypatch, failover
):
    monkeypatch.setattr(standby, "FROZEN_PROBES", 1)
    monkeypatch.setattr(standby, "_ANSWER_S", 1)
    monkeypatch.setattr(standby.Standby, "keep", lambda *_: kept.append(True))
    waiting, kept = standby.Standby(standby.Inheritance(0, ends_frozen=failover, deaths=2)), []
    os.kill(state.supervisor.pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        taking = threads.submit(
            waiting.take_over, folder := StateFolder(tmp_path / "c"), state.supervisor
        )
        if not failover:
            assert wait([taking], timeout=1.5).not_done
            os.kill(state.supervisor.pid, signal.SIGKILL)
    new = folder.read()
    assert (new.supervisor.pid, new.first_supervisor) == (os.getpid(), state.supervisor)
    assert ("froze" if failover else "died") in new.supervision.detail
    assert (new.condition, waiting.inheritance.deaths, kept) == ("degraded", 3, [True])


def test_a_standby_leaves_a_supervisor_that_only_answers_late(state, monkeypatch):
    def answers_in_two_seconds(state, silence_s):
        probes.append(silence_s)
        if len(probes) == 2:
            os.kill(state.supervisor.pid, signal.SIGKILL)
        return silence_s > 2

    probes = []
    monkeypatch.setattr(standby, "FROZEN_PROBES", 1)
    monkeypatch.setattr(control, "is_listening", lambda state: True)
    monkeypatch.setattr(control, "answers", answers_in_two_seconds)
    assert standby._outlive(state.supervisor, state).endswith("died")


def test_a_silent_supervisor_is_given_up_and_gets_no_command(state, monkeypatch):
    monkeypatch.setattr(control, "SILENCE_S", 0.05)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{state.ray_folder}/control")
        listener.listen()
        with pytest.raises(ClusterError, match=r"has been silent for 0\.05 s"):
            control.ask(state, control.Drain("decode-0"))
        with listener.accept()[0] as connection:
            assert b"Drain" not in connection.recv(1000)


def test_a_command_may_take_longer_than_the_allowed_silence(state, monkeypatch):
    async def carry_out(command):
        await asyncio.sleep(1.2)
        return control.Reply(cache_sizes=CacheSizes(0, 0, 0, 7))

    async def scenario():
        async with await control.listen(state, carry_out):
            return await asyncio.to_thread(control.ask, state, control.Drain("decode-0"))

    monkeypatch.setattr(control, "SILENCE_S", 1)
    assert asyncio.run(scenario()).cache_sizes.state_bytes == 7


def test_a_start_on_a_full_disk_says_so_and_leaves_nothing(launch_of, tmp_path):
    (folder := tmp_path / "c").mkdir()
    with full_disk(folder), pytest.raises(ClusterError, match=r"No space left.*KVBATON_HOME"):
        launch_of("cluster.supervisor")
    eventually(lambda: all(p.info["cwd"] != str(folder) for p in psutil.process_iter(["cwd"])))


def test_a_start_ends_if_its_supervisor_is_stopped(launch_of, monkeypatch):
    monkeypatch.setattr(control, "SILENCE_S", 0.05)
    started = launch_of("cluster.supervisor")
    os.kill(started.state.supervisor.pid, signal.SIGSTOP)
    with pytest.raises(ClusterError, match="signal stopped"), launch.interruptible(started):
        started.send(control.Drain("a large plan" * 20_000))
        started.follow(lambda state: False, 0.01)
    assert not started.state.supervisor.find()


def test_a_foreground_command_outlives_its_terminal():
    closed, terminal = os.openpty()
    os.close(closed)
    with open(terminal, "wb") as output:
        script = [sys.executable, "-c", AFTER_A_HANGUP]
        assert subprocess.run(script, stdout=output, stderr=output, cwd=ROOT).returncode == 0


def test_only_a_private_ray_is_given_up_and_only_after_a_long_silence():
    async def refresh():
        await asyncio.sleep(pauses_s.pop(0))

    async def scenario(private):
        started = now()
        nodes = SimpleNamespace(refresh=refresh, local=SimpleNamespace(is_alive=True))
        return await asyncio.wait_for(until_ray_is_lost(nodes, private), 900), round(
            now() - started
        )

    pauses_s = [29.5, 29.5, 1000]
    silence = "Ray's head (its gcs_server) has not answered for 40 s"
    assert run(scenario(PrivateRay("", {}))) == (silence, 100)
    pauses_s = [1000]
    with pytest.raises(TimeoutError):
        run(scenario(None))


@pytest.mark.parametrize(
    ("own", "token"),
    [
        ({}, "heads"),
        ({"HF_ENDPOINT": "http://hub/"}, "heads"),
        ({"HF_TOKEN": "own"}, "own"),
        ({"HF_ENDPOINT": "http://another-hub"}, None),
    ],
)
def test_a_host_takes_the_heads_hub_token_only_for_the_heads_hub(monkeypatch, own, token):
    monkeypatch.setattr(os, "environ", environment := dict(own))
    apply_hub_settings({"HF_ENDPOINT": "http://hub", "HF_TOKEN": "heads"})
    assert environment.get("HF_TOKEN") == token
    assert environment["HF_ENDPOINT"] == own.get("HF_ENDPOINT", "http://hub")
