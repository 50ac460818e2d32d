"""The all-reduce of `batch_invariant`, between gloo's ranks in threads of this process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from engine.backends.base import BackendOptions
from engine.backends.reference.backend import reference_backend
from engine.config import Replica, Shard
from engine.distributed.group import join_groups
from engine.models.layers.builder import ModelBuilder
from gpucheck.shapes import REHEARSAL


@pytest.mark.parametrize(("ranks", "batch_invariant"), [(2, True), (3, True), (3, False)])
def test_a_tokens_sum_depends_on_its_step_only_without_the_key(tmp_path, ranks, batch_invariant):
    terms = torch.randn(ranks, 7, 100, generator=torch.Generator().manual_seed(0))
    backend = reference_backend(BackendOptions(torch.float32, batch_invariant=batch_invariant))
    # The last part has fewer elements than there are ranks.
    parts = (slice(7), slice(3, 4), (0, slice(1)))

    def sums(rank):
        group, _ = join_groups(Shard(rank, ranks, str(tmp_path / "file")), Replica(), terms.device)
        collectives = ModelBuilder(REHEARSAL.model, backend, group, 8, 8).collectives
        own = [terms[rank][part].clone() for part in parts]
        for tensor in own:
            collectives.all_reduce(tensor)
        return own

    with ThreadPoolExecutor(ranks) as pool:
        by_rank = [*pool.map(sums, range(ranks))]
    for whole, *others in by_rank:
        torch.testing.assert_close(whole, terms.sum(0))
        assert whole.equal(by_rank[0][0])
        are_same = (own.equal(whole[part]) for own, part in zip(others, parts[1:], strict=True))
        assert all(are_same) == batch_invariant
