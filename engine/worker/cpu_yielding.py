"""How a prefill worker's steps yield to the decode workers on their CPUs, and to nothing else.

A low priority cannot do that. It yields to every other program too, and only root can raise it
again. So the step thread looks at the decode workers' step threads between its kernels.
"""

import contextlib
import os
import time
from collections.abc import Collection

import msgspec

_CHECK_S = 0.002
_IDLE_AFTER_S = 0.05  # A busy decode worker's step thread also sleeps briefly between steps.
# With no CPU left, steps pause for this many times as long as they ran, so that they still end.
_PAUSE_FACTOR, _PAUSED_CHECK_S = 32, 0.01


class DecodeRank(msgspec.Struct, frozen=True):
    step_thread: int  # This is the system's id.
    cpus: tuple[int, ...]


class SharedCpus(msgspec.Struct, frozen=True):
    cpus: tuple[int, ...]  # The steps run on these while no decode worker is busy.
    decode_ranks: tuple[DecodeRank, ...] = ()
    # Where the roles have cores of their own, they lend them instead: see `Runtime.share_cores`.
    table_file: str = ""
    own_cores: tuple[tuple[int, ...], ...] = ()
    other_cores: tuple[tuple[int, ...], ...] = ()


class CpuYielding:
    def __init__(self, compute_threads: Collection[int]) -> None:
        self._compute_threads = compute_threads
        self._shared: SharedCpus | None = None
        self._busy_until: dict[DecodeRank, float] = {}
        self._check_at = self._cpu_time_s = 0.0

    @property
    def is_needed(self) -> bool:
        return self._shared is not None

    def share(self, shared: SharedCpus) -> None:
        """May be called from any thread."""
        near = tuple(rank for rank in shared.decode_ranks if set(rank.cpus) & set(shared.cpus))
        self._check_at = 0.0
        self._shared = SharedCpus(shared.cpus, near) if near else None

    def check(self) -> None:
        """Leaves the CPUs of busy decode workers, or pauses if those are all that there are.

        The step thread calls this often, so most calls only read the clock.
        """
        if not (shared := self._shared) or time.monotonic() < self._check_at:
            return
        ran_s = time.thread_time() - self._cpu_time_s
        # The first check follows no other, and so cannot tell how long this step has run.
        resume_at = time.monotonic() + (_PAUSE_FACTOR * ran_s if self._check_at else 0)
        while not (free := self._free_cpus(shared)) and time.monotonic() < resume_at:
            time.sleep(_PAUSED_CHECK_S)
        if free and free != os.sched_getaffinity(0):
            for thread_id in self._compute_threads:
                with contextlib.suppress(OSError):  # The thread has ended, or the CPUs are gone.
                    os.sched_setaffinity(thread_id, free)
        self._check_at, self._cpu_time_s = time.monotonic() + _CHECK_S, time.thread_time()

    def _free_cpus(self, shared: SharedCpus) -> set[int]:
        now = time.monotonic()
        self._busy_until = {
            rank: now + _IDLE_AFTER_S
            if _is_runnable(rank.step_thread)
            else self._busy_until.get(rank, now)
            for rank in shared.decode_ranks
        }
        taken = (rank.cpus for rank, until in self._busy_until.items() if until > now)
        return set(shared.cpus).difference(*taken)


def _is_runnable(thread_id: int) -> bool:
    """A thread that is frozen or has ended is not, so a stalled decode worker keeps no CPU."""
    try:
        with open(f"/proc/{thread_id}/task/{thread_id}/stat", "rb", buffering=0) as file:
            return file.read(128).rpartition(b") ")[2].startswith(b"R")
    except OSError:
        return False
