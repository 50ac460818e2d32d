"""How a process's supervisor restarts it, on a virtual clock and without Ray."""

import asyncio
import os
from types import SimpleNamespace

import pytest

from cluster.host import node_agent
from cluster.ray_runtime.actors import ProcessDied
from cluster.ray_runtime.nodes import Unreachable
from cluster.supervisor.restarts import MAX_FAILED_STARTS, ProcessSupervisor, _first_failure
from cluster.supervisor.state import ClusterError, ProcessStatus
from tests.support.virtual_time import now, run


class Scripted(ProcessSupervisor):
    """Each start takes the script's next item: an error to raise, or the seconds until a crash."""

    def __init__(self, *script):
        super().__init__("d", ProcessStatus(), lambda: None)
        self.node = SimpleNamespace(is_alive=False)
        self.script, self.delays_s, self.ended_at = list(script), [], None

    async def _load(self):
        if self.ended_at is not None:
            self.delays_s.append(round(now() - self.ended_at, 6))
        self.lifetime_s, self.ended_at = self.script.pop(0) if self.script else 1e6, now()
        if isinstance(self.lifetime_s, Exception):
            raise self.lifetime_s

    async def _watch(self):
        await asyncio.sleep(self.lifetime_s)
        self.ended_at = now()
        return "d crashed"

    async def live(self, may_restart=True):
        await self.start()
        self.serve()
        self.task = asyncio.create_task(self.supervise(lambda: may_restart))
        await asyncio.sleep(1000)
        return self


def test_deaths_in_a_row_back_off_until_a_process_has_served_for_a_minute():
    process = run(Scripted(*[1] * 7, 61, 1).live())
    assert process.delays_s == [0, 0.25, 0.5, 1, 2, 4, 4, 0, 0.25]
    assert (process.status.restarts, process.status.detail) == (9, "d crashed")


def test_failed_starts_outlast_mooncakes_minute_and_then_wait_for_the_user():
    async def scenario():
        process = await Scripted(1, *[ClusterError("no port")] * MAX_FAILED_STARTS).live()
        assert process.delays_s == [0, 1, 2, 4, 8, 16, 30]
        assert process.status.state == "failed"
        assert process.status.detail == "d crashed. Its restart failed: no port"
        process.request_restart(None)
        await asyncio.sleep(1)
        assert process.is_serving

    run(scenario())


def test_a_node_that_is_away_uses_up_no_starts():
    process = run(Scripted(1, *[Unreachable("away")] * 20).live())
    assert process.delays_s == [0, 1, 2] + [4] * 18
    assert (process.is_serving, process.status.restarts) == (True, 1)


def test_a_process_that_may_not_restart_stays_down():
    process = run(Scripted(1).live(may_restart=False))
    assert (process.status.state, process.starts) == ("failed", 1)


def test_every_rank_is_ended_though_one_call_is_cancelled_and_one_fails():
    supervisor, ended = Scripted(), []

    async def call(method, name, timeout_s):
        ended.append(name)
        raise ClusterError("the host does not answer")

    async def end_twice():
        first = asyncio.create_task(supervisor.end())
        await asyncio.sleep(0)
        first.cancel()
        await supervisor.end()

    supervisor.node = SimpleNamespace(is_alive=True, call=call)
    supervisor.actors = {
        name: SimpleNamespace(kill=lambda: asyncio.sleep(0)) for name in ("d", "d.1")
    }
    run(end_twice())
    assert ended == ["d", "d.1"]


def test_a_ranks_death_is_the_cause_though_another_ranks_error_comes_first():
    def failing(error, after_s):
        async def call(method):
            await asyncio.sleep(after_s)
            raise error

        return SimpleNamespace(call=call)

    broken, death = ClusterError("its peer hung up"), ProcessDied("d.1")
    assert run(_first_failure([failing(broken, 0), failing(death, 0.5)])) is death
    assert run(_first_failure([failing(broken, 0), failing(death, 5)])) is broken
    assert run(_first_failure([failing(broken, 0)])) is broken


def test_no_process_starts_while_the_last_of_its_name_will_not_end(tmp_path, monkeypatch):
    monkeypatch.setattr(node_agent, "kill_trees", list)  # It returns those that survive.
    agent = node_agent.NodeAgent(tmp_path)
    agent.adopt("d", os.getpid())
    agent.end("d")
    with pytest.raises(TimeoutError, match=r"the last process of d .* has not ended"):
        agent.prepare("d")
    monkeypatch.setattr(node_agent, "kill_trees", lambda roots: [])
    assert agent.prepare("d") == str(tmp_path / "d.log")
