"""The `speculation` suite sends the same chats in turn to two workers, of which one drafts."""

import secrets
import statistics
from collections.abc import Callable

import msgspec
import uvloop
from msgspec.structs import replace

from cluster.bench.suites.bench import Bench
from cluster.bench.suites.edits import copy_and_edit, no_repeats
from cluster.bench.suites.trial import Probe, Reply, baseline_config, probing, trial_cluster
from cluster.config.schema import ClusterConfig
from cluster.host.machine import Machine
from cluster.planning.deployment import plan_resources
from cluster.supervisor.state import State

_TASKS = 6
_ROUNDS = 3
_ANSWER_TOKENS = 200
_GPU_UTILIZATION = 0.9


def speculation_configs(config: ClusterConfig) -> tuple[ClusterConfig, ClusterConfig]:
    """Each cluster has one decode worker like the file's, which prefills for itself."""
    base = baseline_config(config)
    resources, decode = plan_resources(base, Machine.probe()), replace(base.decode, replicas=1)
    if resources.on_gpu:  # Both clusters are on the same GPUs.
        half = (decode.gpu_memory_utilization or _GPU_UTILIZATION) / 2
        decode = replace(decode, gpus=None, gpu_memory_utilization=half)
    else:
        decode = replace(decode, threads=resources.assignments[-1].cpu.threads)
    base = replace(base, prefill=replace(base.prefill, replicas=0), decode=decode)
    asked = config.decode.speculative_config
    last = resources.assignments[-1].ports.share
    middle = (last.first + last.last) // 2
    halves = replace(last, last=middle), replace(last, first=middle + 1)
    speculating = replace(
        decode,
        kv_port=halves[1],
        speculative_config=replace(asked, method=asked.method or "suffix"),
    )
    return replace(base, decode=replace(decode, kv_port=halves[0])), replace(
        base,
        name=f"{base.name}-2",
        router=replace(base.router, port=base.router.port + 1),
        decode=speculating,
    )


def measure_speculation(bench: Bench) -> None:
    bench.progress.step("chatting with and without speculation")
    without, with_it = speculation_configs(bench.config)
    with trial_cluster(without) as first, trial_cluster(with_it) as second:
        uvloop.run(_measure(bench, first, second))


async def _measure(bench: Bench, first: State, second: State) -> None:
    settings = bench.result.settings
    async with probing(first, settings) as without, probing(second, settings) as with_it:
        for name, task, temperature, target in (
            ("copy and edit", copy_and_edit, 0, 1.8),
            ("no repeats", no_repeats, 0.8, 0.97),
        ):
            replies = await _take_turns((without, with_it), task, temperature)
            plain_rate, rate = (_tokens_per_s(each, with_prompt=False) for each in replies)
            plain_whole, whole = (_tokens_per_s(each, with_prompt=True) for each in replies)
            bench.note(f"{name}: without", plain_rate, "tokens/s")
            bench.note(f"{name}: with", rate, "tokens/s")
            bench.note(f"{name}: faster by", rate / plain_rate, "times", at_least=target)
            bench.note("  with the prompt's time too", whole / plain_whole, "times")


async def _take_turns(
    probes: tuple[Probe, Probe], task: Callable[[int], str], temperature: float
) -> list[list[list[Reply]]]:
    """Returns the replies, indexed by worker, task and round."""
    replies: list[list[list[Reply]]] = [[[] for _ in range(_TASKS)] for _ in probes]
    for turn in range(_ROUNDS):
        for index in range(_TASKS):
            fields = {
                "messages": [{"role": "user", "content": task(index)}],
                "max_tokens": _ANSWER_TOKENS,
                "temperature": temperature,
                "seed": index,
                "cache_salt": secrets.token_hex(8),
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            for side in (0, 1) if (turn + index) % 2 else (1, 0):
                body = msgspec.json.encode(fields | {"model": probes[side].client.info.model})
                replies[side][index].append(await probes[side].ask(body, "/v1/chat/completions"))
    return replies


def _tokens_per_s(tasks: list[list[Reply]], with_prompt: bool) -> float:
    def seconds(reply: Reply) -> float:
        decode_s = reply.times_s[-1] - reply.times_s[0]
        return decode_s + reply.first_token_s if with_prompt else decode_s

    untimed_tokens = 0 if with_prompt else 1  # The prompt's step makes the first token.
    tokens = sum(statistics.median(r.tokens - untimed_tokens for r in task) for task in tasks)
    return tokens / max(sum(statistics.median(map(seconds, task)) for task in tasks), 1e-9)
