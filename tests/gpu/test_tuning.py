"""Tuning, and the file of tuned tilings. The interpreter runs the kernels, on a made-up clock."""

import json

import pytest
import torch
import triton
from msgspec.structs import replace

from engine.backends.base import BackendOptions
from engine.backends.triton.backend import triton_backend
from engine.backends.triton.runtime import GpuRuntime, Interpreter
from engine.backends.triton.tiling_table import (
    AttentionTiling,
    ProductTiling,
    TilingTable,
    load_table,
    save_table,
    table_path,
)
from engine.errors import ConfigError
from gpucheck import workloads
from gpucheck.shapes import REHEARSAL
from gpucheck.tune import Tuner, tune

GPU, NAME = "NVIDIA H100 80GB HBM3", "attention decode head=32 16-bit"
TILING = AttentionTiling(queries=16, keys=32, warps=4, stages=5, segment=256, programs=8)


class Card(Interpreter):
    """It reads its table as a GPU does. Fewer keys and more stages make it faster."""

    gpu_name, tuned_tilings = GPU, GpuRuntime.tuned_tilings

    def run_kernel(self, kernel, grid, *arguments, **options):
        if kernel.__name__ == "paged_attention":
            self.options = options
            if options["num_warps"] == 8:
                raise triton.OutOfResources(300_000, 232_448, "shared memory")
            if options["num_warps"] == 2:  # It writes nothing, which is the fastest of all.
                return
        super().run_kernel(kernel, grid, *arguments, **options)

    def time_s(self, run):
        run()
        return self.options["KEYS"] * self.options["num_warps"] / self.options["num_stages"]


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("KVBATON_TILINGS", str(tmp_path / "tilings"))
    return table_path(GPU)


def worker(batch_invariant=False):
    """Returns its backend, and a decode step's attention."""
    backend = triton_backend(BackendOptions(torch.float16, batch_invariant=batch_invariant), Card())
    return backend, workloads.attention(backend, workloads.attention_layer(REHEARSAL), [(9, 1)])


def keys_and_stages(backend, load):
    load.run()
    return backend.runtime.options["KEYS"], backend.runtime.options["num_stages"]


def test_tuning_keeps_what_is_faster_and_right_and_workers_then_use_it(path):
    backend, load = worker()
    assert keys_and_stages(backend, load) == (64, 3)
    tuner = Tuner(backend, backend.runtime.time_s)
    tuner.tune([load])
    assert tuner.table == TilingTable({NAME: AttentionTiling(16, 32, 4, 4, 128, 16)})
    wrong, too_large = tuner.reports[NAME]["rejected"].values()
    assert "its results are nan from" in wrong and too_large.startswith("OutOfResources")

    save_table(path, tuner.table, GPU, triton.__version__)
    assert path.name == "nvidia-h100-80gb-hbm3.json"
    assert keys_and_stages(*worker()) == (32, 4)


def test_batch_invariant_workers_keep_the_built_in_tilings(path):
    before = keys_and_stages(*worker(batch_invariant=True))
    save_table(path, TilingTable({NAME: replace(TILING, keys=16)}), GPU, triton.__version__)
    assert keys_and_stages(*worker(batch_invariant=True)) == before != keys_and_stages(*worker())


def test_a_rehearsal_tunes_but_saves_nothing_for_workers(path):
    assert [*json.loads(json.dumps(tune(REHEARSAL)))["tilings"]] == [NAME]
    assert not path.parent.exists()


def test_a_table_from_another_triton_is_ignored_with_a_warning(path, caplog):
    table = TilingTable({NAME: TILING}, {"experts rows=16 16-bit": ProductTiling(64, 64, 4, 3)})
    save_table(path, table, GPU, "3.6.0")
    assert load_table(path, GPU, "3.6.0") == table
    assert load_table(path, GPU, "3.7.1") == TilingTable()
    assert "tuned with Triton 3.6.0 and this is 3.7.1" in caplog.text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format has version 2"),
        (lambda text: text.replace('"keys": 32', '"keys": 48'), "keys of .* is 48, and must be"),
        (lambda text: text.replace('"keys"', '"key"'), "unknown field `key`"),
        (lambda text: text.replace("H100", "A100"), "they are for NVIDIA A100"),
    ],
)
def test_a_damaged_table_stops_a_worker_and_says_what_to_do(path, damage, message):
    save_table(path, TilingTable({NAME: TILING}), GPU, triton.__version__)
    path.write_text(damage(path.read_text()))
    with pytest.raises(ConfigError, match=f"{path} cannot be used: .*{message}.*Delete the file"):
        worker()
