"""`cluster apply` and the supervisor's side of it, with a stand-in for the controller."""

import asyncio
import contextlib
import importlib.metadata
import json
import logging
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import psutil
import pytest
from msgspec.structs import replace

from cluster.cli import apply
from cluster.config.loader import load_config
from cluster.host.machine import Machine
from cluster.host.processes import ProcessId
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.supervisor import control
from cluster.supervisor.rollout.apply import Applier
from cluster.supervisor.state import ClusterError, State, StateFolder
from router.config import Changes
from tests.support.clusters import eventually

MACHINE = Machine(((0,), (1,)), 8 << 30)


class StandInController:
    def __init__(self, plan):
        self.plan, self.changes = plan, Changes()
        self.obstacle, self.failure = "", None
        self.may_end = threading.Event()
        self.may_end.set()

    @property
    def planned(self):
        return self.plan.resources.replicas

    def record(self):
        return SimpleNamespace(current=SimpleNamespace(weight_digests={}))

    async def preview(self, plan, surge):
        return SimpleNamespace(obstacle=self.obstacle if surge else "", lines=lambda: ["A step."])

    async def apply(self, plan, digests, report, surge):
        report("Starting.")
        while not self.may_end.is_set():
            await asyncio.sleep(0.01)
        if self.failure:
            raise ClusterError(self.failure)
        self.plan, self.digests = plan, digests
        self.changes = Changes(applied=self.changes.applied + 1)


class Running:
    """A cluster whose supervisor is a thread of this process."""

    def __init__(self, command, file, ray_folder):
        self._command, self.file, self.folder = command, file, StateFolder.named("c")
        plan = plan_deployment(plan_resources(load_config(str(file)), MACHINE))
        self.controller = StandInController(plan)
        self.state = State("c", ProcessId.of(psutil.Process()), ray_folder, "", phase="ready")
        self.folder.lock().close()
        self.folder.write(self.state)
        self.is_done = False

    def apply(self, *overrides, flags=()):
        settings = [word for override in overrides for word in ("--set", override)]
        return self._command("apply", str(self.file), *settings, *flags)

    async def supervise(self):
        async def hash_weights(plan):
            return {plan.checkpoint.name: {}}

        def publish(_):
            self.folder.write(self.state)

        host = control.Host(
            importlib.metadata.version("kvbaton"), MACHINE.cores, MACHINE.memory_bytes
        )
        async with asyncio.TaskGroup() as tasks:
            self.applier = Applier(self.controller, self.state, host, publish, hash_weights, tasks)
            async with await control.listen(self.state, self.applier.carry_out):
                while not self.is_done:
                    await asyncio.sleep(0.01)
            self.applier.abandon()

    @contextlib.contextmanager
    def held_change(self):
        """Within it a change is under way. Yields the future of the command's result."""
        self.controller.may_end.clear()
        with ThreadPoolExecutor() as threads:
            result = threads.submit(self.apply, "decode.max_num_seqs=4")
            try:
                eventually(lambda: self.state.change and "Starting." in self.state.change.progress)
                yield result
            finally:
                self.controller.may_end.set()


@pytest.fixture
def running(command, tiny, tmp_path):
    (file := tmp_path / "c.yaml").write_text(f"model: {tiny}\nrouter: {{api_key: SECRET1}}")
    with tempfile.TemporaryDirectory(dir="/tmp") as ray_folder, ThreadPoolExecutor() as threads:
        running = Running(command, file, ray_folder)
        supervising = threads.submit(asyncio.run, running.supervise())
        eventually(lambda: control.is_listening(running.state))
        yield running
        running.is_done = True
        supervising.result()


def test_a_change_is_shown_made_and_then_no_change(running, tiny, caplog):
    caplog.set_level(logging.INFO)
    overrides = "router.api_key=[SECRET1, SECRET2]", "decode.env.A=SECRET3", "decode.replicas=2"
    status, shown = running.apply(*overrides)
    assert (status, [" ".join(line.split()) for line in shown.splitlines()[:7]]) == (
        0,
        [
            "With no process restarted:",
            "router.api_key 1 key added, 1 key kept",
            "By adding or removing processes:",
            "decode.replicas 1 -> 2",
            "By replacing all workers:",
            "decode.env.A added",
            "A step.",
        ],
    )
    assert "s  Starting.\nc is now as the file says" in shown
    assert running.controller.digests == {str(tiny): {}}
    assert "decode.env.A" in caplog.text
    assert "SECRET" not in shown + caplog.text
    status, shown = running.apply(*overrides)
    assert (status, "c is already as the file says." in shown) == (0, True)
    assert running.controller.changes.applied == 1


def test_a_dry_run_changes_nothing_and_has_json(running):
    status, shown = running.apply("router.keep_alive_s=5", flags=["--dry-run", "--json"])
    printed, _ = json.JSONDecoder().raw_decode(shown)
    change = {"key": "router.keep_alive_s", "kind": "at_once", "description": "120 -> 5"}
    assert (status, printed["outcome"], printed["changes"]) == (0, "dry_run", [change])
    assert running.state.change is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("router.port=9", "router.port: a running cluster cannot change it (8000 -> 9)"),
        ("decode.replicas=many", "decode.replicas: expected a whole number"),
        ("max_model_len=1000000", "more than the model's"),
        ("decode.kv_cache_memory_bytes=64GiB", "memory"),
    ],
)
def test_a_bad_or_refused_file_changes_nothing(running, override, message):
    status, shown = running.apply(override, "router.keep_alive_s=5")
    assert (status, message in shown, running.state.change) == (2, True, None), shown


def test_memory_that_the_cluster_itself_holds_is_not_missed(running, monkeypatch):
    monkeypatch.setattr(Machine, "probe", lambda: Machine(((0,),), 1 << 20))
    assert running.apply("router.keep_alive_s=5")[0] == 0


def test_a_lack_of_room_is_said_first(running):
    running.controller.obstacle = "there is no room for a surge"
    status, shown = running.apply("decode.max_num_seqs=4")
    assert (status, "no room for a surge" in shown, running.state.change) == (2, True, None)
    assert running.apply("decode.max_num_seqs=4", flags=["--no-surge"])[0] == 0


def test_keys_go_only_on_purpose(running, tiny):
    running.file.write_text(f"model: {tiny}")
    for overrides in (["router.tenants.a.api_key=k"], []):
        status, shown = running.apply(*overrides)
        assert (status, "add --drop-api-key" in shown) == (2, True)
        assert running.apply(*overrides, flags=["--drop-api-key"])[0] == 0


def test_a_rollback_gives_its_cause_also_in_the_status(running, command):
    running.controller.failure = "decode-0 crashed"
    status, shown = running.apply("decode.max_num_seqs=4")
    assert (status, "error: decode-0 crashed" in shown, "c keeps the" in shown) == (1, True, True)
    assert "(decode.max_num_seqs) failed: decode-0 crashed" in command("status")[1]


def test_a_failure_that_could_not_be_rolled_back_is_not_called_a_rollback(running):
    with running.held_change() as result:
        running.controller.changes, running.controller.failure = Changes(applied=1), "it crashed"
    status, shown = result.result()
    assert (status, "it crashed" in shown, "c has the new settings" in shown) == (1, True, True)


def test_a_second_apply_is_refused_while_the_first_goes_on(running):
    with running.held_change() as first, pytest.raises(ClusterError, match="is still changing c"):
        control.ask(running.state, control.DescribeHost())
    assert first.result()[0] == 0


def test_a_change_is_not_made_if_another_came_after_its_preview(running):
    stale = control.Apply(msgspec.Raw(msgspec.json.encode(running.controller.plan)), True, 1)
    running.apply("router.keep_alive_s=5")
    with pytest.raises(ClusterError, match="has changed nothing"):
        control.ask(running.state, stale)


def test_after_ctrl_c_the_change_goes_on(running, command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    running.controller.may_end.clear()
    monkeypatch.setattr(apply.ChangeReport, "show_progress", interrupt)
    status, shown = running.apply("router.keep_alive_s=5")
    assert (status, "the change goes on" in shown) == (130, True)
    assert "A change is under way (router.keep_alive_s). Starting." in command("status")[1]
    running.controller.may_end.set()
    eventually(lambda: json.loads(command("status", "--json")[1])["change"]["state"] == "applied")


def test_the_command_says_if_the_cluster_is_taken_down(running):
    with running.held_change() as result:
        running.folder.stop_marker.touch()
        status, shown = result.result()
    assert (status, "c was taken down during the change" in shown) == (1, True)


@pytest.mark.parametrize(("applied", "status"), [(0, 1), (1, 0)])
def test_the_next_supervisor_gives_the_outcome(running, applied, status):
    with running.held_change() as result:
        running.state.supervision.detail = "the supervisor (pid 7) died"
        running.controller.changes = Changes(applied=applied)
        running.applier.settle()
        ended, shown = result.result()
    assert (ended, "(pid 7) died. The change was rolled back" in shown) == (status, not applied)


def test_a_file_for_another_cluster_names_those_that_run(running):
    status, shown = running.apply("name=other")
    assert (status, "`--set name=NAME` with one of: c" in shown) == (1, True)


def test_without_a_cluster_it_says_how_to_start_one(command, tiny):
    status, shown = command("apply", str(tiny))
    assert (status, "Start one with `cluster up FILE`" in shown) == (1, True)


def test_a_cluster_of_another_release_is_left_alone(running, monkeypatch):
    running.applier._host = replace(running.applier._host, release="9.9")
    status, shown = running.apply()
    assert (status, "c runs kvbaton 9.9" in shown) == (1, True)

    class Unknown(msgspec.Struct, tag=True):
        pass

    monkeypatch.setattr(control, "DescribeHost", Unknown)
    status, shown = running.apply()
    assert (status, "c was started by an older kvbaton" in shown) == (1, True)
