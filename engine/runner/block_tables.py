"""Each request's block table, kept on the device. A step sends only the entries that are new."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.backends.runtime import Runtime
from engine.config import EngineSettings
from engine.scheduling.output import BlockUpdate


class BlockTables:
    """Entries past a request's last block are stale, but always name a block that exists."""

    def __init__(self, settings: EngineSettings, runtime: Runtime) -> None:
        self._runtime = runtime
        self._step_rows = settings.max_samples
        width = settings.capacity.blocks_for(settings.max_model_len)
        shape = self._step_rows + 1 + settings.capacity.max_num_seqs, width
        # Both sets of tables share a tensor, so that one write brings an entry to both.
        self._tables = torch.zeros(shape, dtype=torch.int32, device=runtime.device)
        self.by_step_row = self._tables[: self._step_rows]  # Attention reads these.
        self._by_request_row = self._tables[self._step_rows :]
        self._last_rows: list[int] = []

    def update(
        self, request_rows: list[int], on_device: Tensor, updates: Sequence[BlockUpdate]
    ) -> None:
        """`request_rows` has the request row of each of a step's rows, and so has `on_device`."""
        if updates:
            self._write(request_rows, updates)
        if request_rows != self._last_rows:
            self._last_rows = request_rows
            source, count = self._by_request_row, len(request_rows)
            self._runtime.host_call(
                lambda: torch.index_select(
                    source, 0, on_device[:count], out=self.by_step_row[:count]
                )
            )

    def _write(self, request_rows: list[int], updates: Sequence[BlockUpdate]) -> None:
        width = self._tables.shape[1]
        places: list[int] = []
        blocks: list[int] = []
        for update in updates:
            for table in (update.row, self._step_rows + request_rows[update.row]):
                first = table * width + update.first
                places += range(first, first + len(update.blocks))
                blocks += update.blocks
        indices = self._runtime.upload(places, torch.int64)
        values = self._runtime.upload(blocks, torch.int32)
        self._runtime.host_call(lambda: self._tables.view(-1).index_copy_(0, indices, values))
