"""The table of the check's parts, the most important first. It imports no torch."""

from collections.abc import Collection
from dataclasses import dataclass

_DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Part:
    name: str
    # This is a "module:function". Its parameters are any of `shapes`, `gpu_bytes`, `dtype` and
    # `shard`. It returns what it found as JSON's types. To fail, it raises or returns
    # {"passed": False}. If the host lacks something that it needs, it returns {"skipped": why}.
    function: str
    limit_s: int  # Most of this is for Triton's compiling.
    summary: str
    dtypes: tuple[str, ...] = ()  # It runs once for each of these, all at the same time.
    shards: int = 1  # So many processes run at once, and each gets a `shard` to slice its cases by.
    # It times nothing and takes little GPU memory, so it runs at the same time as the part before.
    joins_previous: bool = False
    only_by_name: bool = False


MACHINE = Part("machine", "gpucheck.machine:describe_machine", 60, "finds the GPU, and always runs")
PARTS = (
    MACHINE,
    Part(
        "tokens",
        "gpucheck.tokens:check_tokens",
        300,
        "compares each family's tokens with transformers, on tiny random checkpoints",
        shards=4,
    ),
    Part(
        "kernels",
        "gpucheck.kernel_parts:check_kernels",
        240,
        "compares every kernel with the reference backend",
        dtypes=_DTYPES,
        joins_previous=True,
    ),
    Part(
        "frames",
        "gpucheck.frames:check_frames",
        120,
        "compares the launch that copies a frame with copies of single layers",
        joins_previous=True,
    ),
    Part(
        "graphs",
        "gpucheck.graphs:check_graphs",
        120,
        "compares Qwen3-8B's layers with the reference, and its graphs with eager steps",
    ),
    Part(
        "handoff",
        "gpucheck.handoff:check_handoff",
        120,
        "compares the tokens after a handoff over IPC with those without one",
    ),
    Part("handoff-speed", "gpucheck.handoff_speed:time_handoff", 120, "times the handoff alone"),
    Part("speed", "gpucheck.speed:measure_speed", 240, "times attention, experts and whole steps"),
    Part(
        "invariance",
        "gpucheck.invariance:check_invariance",
        300,
        "checks that `batch_invariant` gives a row the same bits in any step",
    ),
    Part(
        "families",
        "gpucheck.graphs:check_architectures",
        240,
        "does what `graphs` does for experts, latent attention and recurrent layers",
    ),
    Part(
        "quantized",
        "gpucheck.kernel_parts:check_quantized",
        240,
        "compares the kernels for quantised weights with exact products",
        dtypes=_DTYPES,
        joins_previous=True,
    ),
    Part(
        "sdpa",
        "gpucheck.sdpa:check_sdpa",
        240,
        "compares `attention_backend: sdpa` with the reference",
        dtypes=_DTYPES,
        joins_previous=True,
    ),
    Part(
        "images",
        "gpucheck.images:check_images",
        240,
        "does what `tokens` does for prompts with images",
        joins_previous=True,
    ),
    Part(
        "handoff-zmq",
        "gpucheck.handoff:check_zmq_handoff",
        120,
        "does what `handoff` does, over ZMQ",
    ),
    Part("sdpa-speed", "gpucheck.sdpa:time_sdpa", 90, "times SDPA beside our attention kernel"),
    Part(
        "tune",
        "gpucheck.tune:tune",
        1800,
        "finds the fastest tilings for this GPU, and saves them",
        only_by_name=True,
    ),
)


def stages(names: Collection[str]) -> list[list[Part]]:
    """Groups the named parts, or with no names the usual ones, into those that run at one time."""
    groups: list[list[Part]] = []
    for part in PARTS:
        if not part.joins_previous:
            groups.append([])
        if part is MACHINE or (part.name in names if names else not part.only_by_name):
            groups[-1].append(part)
    return [group for group in groups if group]
