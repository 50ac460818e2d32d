"""Writes a cluster's state for the commands, and its record for the next supervisor."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from cluster.host.node_agent import NodeAgent
from cluster.host.processes import ProcessId, with_descendants
from cluster.supervisor.state import ClusterError, State, StateFolder
from cluster.supervisor.takeover.records import ClusterRecord

log = logging.getLogger("cluster.supervisor")

_LISTING_S = 1.0


class Publisher:
    def __init__(
        self,
        folder: StateFolder,
        state: State,
        agent: NodeAgent,
        record: ClusterRecord | None,
    ) -> None:
        self._folder, self._state, self._agent = folder, state, agent
        self.record = record
        # It is set only while a controller knows all processes. Otherwise the last record stays.
        self.make_record: Callable[[], ClusterRecord] | None = None
        self._is_written, self._is_held = True, False
        self._listed: list[ProcessId] = []  # The agent knew these when all processes were listed.
        self._listed_at, self._is_list_stale = -_LISTING_S, False

    def publish(self, progress: str | None = None) -> None:
        """A full disk ends a first start, but not a cluster that has served."""
        if progress:
            self._state.progress = progress
            log.info("%s", progress)
        if self._is_held:
            return
        try:
            self.write()
        except ClusterError as error:
            if not self.record:
                raise
            if self._is_written:
                log.error("%s", error)
            self._is_written = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Nothing is written within it, so that no reader sees a change half made."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False

    def repair(self) -> None:
        """Writes the files again if they are lost or stale."""
        if self._is_list_stale or not (self._is_written and self._folder.has_state):
            self.publish()

    def write(self) -> None:
        """The record comes first, so that the next supervisor knows all that a user has seen."""
        folder, state = self._folder, self._state
        self._list_processes()
        if self.make_record:
            self.record = self.make_record()
        if self.record:
            folder.save(folder.record_file, self.record)
        folder.write(state)
        self._is_written = True

    def _list_processes(self) -> None:
        """It is most of a write's cost, and a change of many workers makes many writes in a row."""
        state, known, now = self._state, self._agent.processes(), time.monotonic()
        self._is_list_stale = known == self._listed and now - self._listed_at < _LISTING_S
        if not self._is_list_stale:
            # On somebody else's Ray, the workers are not in this process's session.
            state.processes = with_descendants([*self._folder.processes(state), *known])
            self._listed, self._listed_at = known, time.monotonic()
