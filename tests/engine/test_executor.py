"""How long a worker's first rank waits for a silent one."""

from unittest.mock import Mock

import msgspec
import pytest

from engine.protocol.address import Address
from engine.scheduling.events import Received
from engine.worker.executor import Executor
from engine.worker.rpc import RpcReply


@pytest.mark.parametrize(
    ("silence_timeout_s", "has_answered", "pings"),
    [(8, True, 8), (3, True, 3), (0.5, True, 2), (0.5, False, 8), (20, False, 20)],
)
def test_a_rank_is_frozen_after_so_many_unanswered_pings(silence_timeout_s, has_answered, pings):
    rank = Mock()
    rank.settings.rank_address, rank.settings.engine.shard.ranks = (
        Address("127.0.0.1", 1).shifted,
        2,
    )
    rank.settings.silence_timeout_s = silence_timeout_s
    executor = Executor(rank)
    if has_answered:
        executor.on_tick(0)
        pong = RpcReply(0, msgspec.Raw(msgspec.msgpack.encode(None)))
        assert executor.intercept(Received(Address("127.0.0.1", 2), pong))
    for _ in range(pings):
        executor.on_tick(1e9)  # The time does not count, since this rank may have been held up.
    with pytest.raises(TimeoutError, match=f"rank 1 froze: it was silent for {pings} s"):
        executor.on_tick(1e9)
