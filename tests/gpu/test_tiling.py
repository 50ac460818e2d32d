"""Rows with drafts are tiled as decode's are."""

import pytest

from engine.backends.triton.tiling import tile_attention
from engine.models.spec import KVSpec

PROCESSORS = 132


@pytest.mark.parametrize("group", [1, 4, 8])
@pytest.mark.parametrize("rows", [1, 3, 8, 64])
def test_a_few_tokens_a_row_fill_the_gpu_with_decodes_kernel(group, rows):
    spec = KVSpec(8, 128, "bfloat16")
    tilings = [tile_attention(spec, 2, group, rows, rows * n, PROCESSORS) for n in range(1, 9)]
    assert len({(t.queries, t.keys, t.warps, t.stages, t.most_partials) for t in tilings}) == 1
    for width, tiling in enumerate(tilings, 1):
        working_tiles = rows * -(-width * group // tiling.queries)
        assert working_tiles * spec.heads * tiling.splits >= PROCESSORS
        partials = rows * width * group * spec.heads * tiling.splits
        assert tiling.splits == 1 or partials <= tiling.most_partials
