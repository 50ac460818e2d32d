import asyncio
from types import SimpleNamespace

from cluster.ray_runtime.actors import ProcessDied
from cluster.supervisor.restarts import ProcessSupervisor, _first_failure
from cluster.supervisor.state import ClusterError, ProcessStatus


class Ranks(ProcessSupervisor):
    async def _load(self):
        raise NotImplementedError


def test_every_rank_is_ended_though_one_call_is_cancelled_and_one_fails():
    supervisor, ended = Ranks("d", ProcessStatus(), lambda: None), []

    async def call(method, name, timeout_s):
        ended.append(name)
        raise ClusterError("the host does not answer")

    async def end_twice():
        first = asyncio.create_task(supervisor.end())
        await asyncio.sleep(0)
        first.cancel()
        await supervisor.end()

    supervisor.site = SimpleNamespace(is_alive=True, call=call)
    supervisor.actors = {
        name: SimpleNamespace(kill=lambda: asyncio.sleep(0)) for name in ("d", "d.1")
    }
    asyncio.run(end_twice())
    assert ended == ["d", "d.1"]


def test_a_ranks_death_is_the_cause_though_another_ranks_error_comes_first():
    def failing(error, turns):
        async def call(name):
            for _ in range(turns):
                await asyncio.sleep(0)
            raise error

        return SimpleNamespace(call=call)

    broken, death = ClusterError("its peer hung up"), ProcessDied("d.1")
    assert asyncio.run(_first_failure([failing(broken, 0), failing(death, 9)])) is death
    assert asyncio.run(_first_failure([failing(broken, 0)])) is broken
