"""What a flood does to another tenant's first token, and how two busy tenants share the tokens.

It starts one prefill worker and one decode worker, and takes about two and a half minutes.
Usage: python -m benchmarks.tenants [KEY=VALUE]...

Each argument changes the cluster, as `--set` does. The status is 1 if a target is missed.
"""

import asyncio
import contextlib
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.resume import cluster

PORT, WEIGHTS = 8140, {"quiet": 1, "light": 1, "heavy": 3}
MOST_SLOWDOWN, MOST_SHARE_ERROR = 2, 0.1
SETTINGS = {
    "name": "tenants",
    "router.port": PORT,
    "prefill.replicas": 1,
    "prefill.kv_port": 28800,
    "decode.kv_port": 28900,
    "decode.max_num_seqs": 16,
    **{f"router.tenants.{name}.weight": weight for name, weight in WEIGHTS.items()},
    **{f"router.tenants.{name}.api_key": f"key-{name}" for name in WEIGHTS},
}
CLIENTS, CHATS, WARM_UP_S, SETTLING_S, SHARING_S = 48, 11, 4, 10, 50


class Shape(NamedTuple):
    prompt_tokens: int
    output_tokens: int


CHAT = Shape(256, 4)
FLOODS = {"long prompts": Shape(1024, 16), "long answers": Shape(16, 1024)}
# The shapes differ, so that equal shares of the requests or of the rows would miss the target.
BUSY = {"heavy": Shape(32, 32), "light": Shape(96, 16)}


async def first_token_s(http: aiohttp.ClientSession, tenant: str, shape: Shape) -> float:
    """Returns once the whole answer has been read."""
    prompt = random.choices(range(100, 20_000), k=shape.prompt_tokens)
    body = {"prompt": prompt, "max_tokens": shape.output_tokens, "ignore_eos": True, "stream": True}
    started, key = time.monotonic(), {"Authorization": f"Bearer key-{tenant}"}
    async with http.post("/v1/completions", json=body, headers=key) as response:
        times = [time.monotonic() async for line in response.content if b'"choices"' in line]
    return times[0] - started


@contextlib.asynccontextmanager
async def flooding(http: aiohttp.ClientSession, shapes: dict[str, Shape]) -> AsyncIterator[None]:
    async def keep_asking(tenant: str) -> None:
        while True:
            await first_token_s(http, tenant, shapes[tenant])

    async with asyncio.TaskGroup() as tasks:
        clients = [tasks.create_task(keep_asking(name)) for _ in range(CLIENTS) for name in shapes]
        await asyncio.sleep(WARM_UP_S)
        yield
        for client in clients:
            client.cancel()


async def median_first_token_s(http: aiohttp.ClientSession) -> float:
    waits_s = []
    for _ in range(CHATS):
        await asyncio.sleep(random.uniform(0.3, 0.9))  # A chat meets any moment of a step.
        waits_s.append(await first_token_s(http, "quiet", CHAT))
    return statistics.median(waits_s)


async def tokens_by_tenant(http: aiohttp.ClientSession) -> dict[str, float]:
    async with http.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    [tokens] = (family for family in families if family.name == "kvbaton_tenant_tokens")
    return {sample.labels["tenant"]: sample.value for sample in tokens.samples}


async def measure(http: aiohttp.ClientSession) -> bool:
    """Prints the figures, and returns whether they meet the targets."""
    await first_token_s(http, "quiet", CHAT)
    quiet_s, slowdowns = await median_first_token_s(http), []
    print(f"median first token of a {CHAT.prompt_tokens}-token prompt")
    print(f"  {'on a quiet cluster':32}{1000 * quiet_s:6.0f} ms", flush=True)
    for label, shape in FLOODS.items():
        async with flooding(http, {"light": shape}):
            beside_s = await median_first_token_s(http)
        slowdowns.append(beside_s / quiet_s)
        figures = f"{1000 * beside_s:6.0f} ms  {slowdowns[-1]:.2f} times"
        print(f"  {f'beside a flood of {label}':32}{figures}", flush=True)

    async with flooding(http, BUSY):
        await asyncio.sleep(SETTLING_S)  # The first requests got their rows before anyone waited.
        before = await tokens_by_tenant(http)
        await asyncio.sleep(SHARING_S)
        after = await tokens_by_tenant(http)
    print(f"tokens of two busy tenants in {SHARING_S} s")
    tokens = {name: after[name] - before[name] for name in BUSY}
    for name, count in tokens.items():
        print(f"  {f'weight {WEIGHTS[name]}':32}{count:6.0f}")
    ratio = tokens["heavy"] / tokens["light"]
    error = ratio / (WEIGHTS["heavy"] / WEIGHTS["light"]) - 1
    print(f"  their ratio is {ratio:.2f}, which is {error:+.1%} from that of the weights")
    return max(slowdowns) <= MOST_SLOWDOWN and abs(error) <= MOST_SHARE_ERROR


async def connect_and_measure() -> bool:
    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{PORT}", connector=aiohttp.TCPConnector(limit=0), raise_for_status=True
    ) as http:
        return await measure(http)


def main() -> None:
    file = str(Path(__file__).parents[1] / "deploy/2p1d.yaml")
    settings = [*(f"{key}={value}" for key, value in SETTINGS.items()), *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as os.environ["KVBATON_HOME"]:
        cluster("up", file, "--detach", *(f"--set={each}" for each in settings))
        try:
            is_met = asyncio.run(connect_and_measure())
        finally:
            cluster("down")
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
