"""One soak: 2P2D on a tiny model, with clients that check every token."""

import itertools
import os
import random
import signal
import time

import psutil

from tests.soak.load import Load, make_cases
from tests.soak.noise import HOST, NoisyRelays
from tests.support.clusters import ROOT, SHORT_SILENCE_S, Cluster, eventually, paused
from tests.support.staging import region_inodes

# These live through the soak, so that a leak in them would show.
SURVIVORS = ("router-0", "dispatcher", "prefill-0", "decode-0")
FAULTS = [
    (fault, name)
    for fault in ("kill", "freeze", "kill", "stall")
    for name in ("decode-1", "prefill-1")
]
SETTINGS = {
    "max_model_len": 512,
    "silence_timeout_s": SHORT_SILENCE_S,
    "poison_free_blocks": True,
    "kv_transfer.advertise_host": HOST,
    "kv_transfer.timeout_s": 4,
    "prefill.max_num_batched_tokens": 32,
    "decode.replicas": 2,
    "decode.block_size": 8,
    "decode.kv_cache_memory_bytes": 600 * 1536,  # So few tokens get requests preempted.
}


def inject(cluster, fault, name):
    pid = cluster.pid(name)
    if fault == "stall":  # A stall is too short to count as frozen.
        with paused(pid):
            time.sleep(SHORT_SILENCE_S / 4)
    else:
        os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        cluster.wait_for_restart(name, pid)


def footprint(cluster):
    """Returns what each survivor holds, once every link has been used again."""
    eventually(lambda: cluster.metric("kvbaton_worker_up") == 4)
    eventually(
        lambda: cluster.run("doctor", "2p1d", check=False).stdout.count("link         ok") == 4
    )
    cluster.wait_until_clean(timeout_s=15)
    processes = {name: psutil.Process(cluster.pid(name)) for name in SURVIVORS}
    processes["supervisor"] = psutil.Process(cluster.state()["supervisor"][0])
    # A prefill worker adds a region when a decode worker is back before its old credits expire.
    owned = region_inodes(cluster.pid("prefill-0")) | region_inodes(cluster.pid("prefill-1"))
    return {
        name: {
            "pid": process.pid,
            "mb": round(process.memory_info().rss / 1e6),
            "sockets": sum(c.laddr.port != cluster.base for c in process.net_connections()),
            "regions": len(region_inodes(process.pid)),
            "dead_regions": len(region_inodes(process.pid) - owned),
        }
        for name, process in processes.items()
    }


def soak(folder, home, transport, requests, faults, seed=0, bytes_per_flip=10e6):
    settings = SETTINGS | {"model": folder, "kv_transfer.transport": transport}
    cluster, started = Cluster(home, ROOT / "deploy/2p1d.yaml", settings), time.monotonic()
    cases = make_cases(folder, random.Random(seed))
    ports = [cluster.base + offset for offset in (10, 40, 70, 85)]
    with NoisyRelays(ports, seed) as relays, cluster.up():
        load = Load(cluster, cases, seed)
        with load.running():
            load.wait_for(requests // 5)
        relays.staging_pids = {ports[0]: cluster.pid("prefill-0")}
        before, relays.bytes_per_flip = footprint(cluster), bytes_per_flip
        with load.running():
            for fault in itertools.islice(itertools.cycle(FAULTS), faults):
                inject(cluster, *fault)
            load.wait_for(requests)
            relays.bytes_per_flip = None
        return {
            "outcomes": load.outcomes,
            "before": before,
            "after": footprint(cluster),
            "blocks_held": cluster.metric("kvbaton_kv_blocks_held"),
            "restarts": sum(worker["restarts"] for worker in cluster.status()["workers"]),
            "flipped_bits": relays.flips,
            "damaged_slots": relays.staged_flips,
            "survivors_failed_handoffs": cluster.metric("kvbaton_kv_transfer_failures_total"),
            "survivors_preemptions": cluster.metric("kvbaton_preemptions_total"),
            "elapsed_s": round(time.monotonic() - started),
        }


def complaints(result):
    """A clear error is within the promise, but more than one in a hundred is not."""
    outcomes = result["outcomes"]
    found = [name for name in outcomes if name.startswith(("wrong", "hang", "broken"))]
    if outcomes["right"] + outcomes["hung up"] < 0.99 * outcomes.total():
        found.append("too many errors")
    if result["blocks_held"]:
        found.append("blocks are held")
    for name, before in result["before"].items():
        after = result["after"][name]
        if after["pid"] != before["pid"]:
            found.append(f"{name} was restarted")
        if after["mb"] > before["mb"] + 25 or after["sockets"] > before["sockets"] + 6:
            found.append(f"{name} grew")
        if after["dead_regions"]:
            found.append(f"{name} still maps a dead worker's slots")
    return found
