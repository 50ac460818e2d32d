"""Turns the workers' latest reports into Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.protocol.messages import Counters
from router.config import WorkerEntry
from router.dispatch.link_health import LinkHealth
from router.monitor.kv_store import store_samples
from router.routing.registry import WorkerRegistry

_Sample = tuple[str, str, dict[str, str], float]


def bytes_by_source(registry: WorkerRegistry, decode: str) -> dict[str, int]:
    """Returns the KV bytes that a live decode worker has received from each prefill worker."""
    landed = registry.alive[decode].counters.transfer_bytes_from
    generation, entries = registry.workers[decode].generation, registry.entries.values()
    prefills = (e for e in entries if e.role == "prefill" and e.generation == generation)
    return {entry.engine_id: landed.get(str(entry.address), 0) for entry in prefills}


def _image_samples(counts: Counters) -> Iterator[_Sample]:
    yield "images_encoded_total", "Images through the vision tower.", {}, counts.encoded_images
    yield "image_tokens_encoded_total", "Those images' tokens.", {}, counts.encoded_image_tokens
    yield "image_encode_seconds_total", "Time spent on those images.", {}, counts.image_encode_s
    yield "image_cache_hits_total", "Images with cached features.", {}, counts.image_cache_hits


class WorkerCollector(Collector):
    def __init__(self, transport: str, registry: WorkerRegistry, links: LinkHealth) -> None:
        self._via = {"transport": transport}
        self._registry = registry
        self._links = links

    def collect(self) -> Iterator[Metric]:
        metrics: dict[str, Metric] = {}
        for worker in self._registry.entries.values():
            for short_name, text, extra, value in self._samples(worker):
                name = f"kvbaton_{short_name}"
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                labels = {"engine_id": worker.engine_id, "role": worker.role, **extra}
                metrics.setdefault(name, kind(name, text)).add_sample(name, labels, value)
        yield from metrics.values()

    def _samples(self, worker: WorkerEntry) -> Iterator[_Sample]:
        registry, name, via = self._registry, worker.engine_id, self._via
        yield "worker_up", "1 while the worker answers.", {}, int(name in registry.alive)
        yield "worker_restarts_total", "Restarts, after a death or a drain.", {}, worker.restarts
        if not (report := registry.alive.get(name)):
            return
        counts, local = report.counters, {"source": "local"}
        yield "worker_requests", "Choices that it holds.", {}, registry.workers[name].requests
        yield "step_seconds_total", "Time spent in steps.", {}, counts.step_s
        borrowed = "Time in steps on other workers' cores, summed over the cores."
        yield "borrowed_core_seconds_total", borrowed, {}, counts.borrowed_core_s
        yield "kv_blocks", "The block pool's size.", {}, report.capacity.blocks
        yield "kv_blocks_held", "Blocks held by live requests.", {}, report.blocks_held
        yield "kv_transfers_open", "Handoffs under way.", {}, report.transfers_open
        yield "kv_transfer_failures_total", "Failed handoffs.", via, counts.transfer_failures
        yield "prefill_tokens_total", "Prompt tokens computed.", {}, counts.prefill_tokens
        yield "prefix_hit_tokens_total", "Cache hits.", local, counts.prefix_hit_tokens
        yield "rejected_messages_total", "Malformed messages.", {}, counts.rejected_messages
        if registry.groups_beside(name):
            dummy = "Steps without a request, for other attention groups' experts."
            yield "dummy_steps_total", dummy, {}, counts.dummy_steps
        if counts.expert_load_imbalance is not None:
            imbalance = "The busiest rank's expert tokens over the mean, in the last window."
            yield "expert_load_imbalance", imbalance, {}, counts.expert_load_imbalance
            yield (
                "expert_rebalances_total",
                "New placements of experts.",
                {},
                counts.expert_rebalances,
            )
        if report.adapter_slots:
            held = len(registry.workers[name].held_adapters)
            yield "lora_adapters_held", "Adapters that its requests use.", {}, held
            yield "lora_loads_total", "Adapters read into a slot.", {}, counts.adapter_loads
        if report.encodes_images:
            yield from _image_samples(counts)
        if counts.kv_store:
            yield from store_samples(counts.kv_store)
        if worker.role != "decode":
            return
        steps = "Steps of decode rows alone."
        yield "decode_steps_total", steps, {"mode": "graph"}, counts.graph_steps
        yield "decode_steps_total", steps, {"mode": "eager"}, counts.eager_steps
        yield "decode_graphs", "Captured graphs. With 0, every step is eager.", {}, report.graphs
        yield "decode_rows_total", "Requests' rows in those steps.", {}, counts.decode_rows
        yield "decode_padding_rows_total", "Rows that filled a bucket.", {}, counts.padding_rows
        offloaded = "Prompt tokens computed for prefill workers that were behind."
        yield "offloaded_tokens_total", offloaded, {}, counts.offloaded_tokens
        yield (
            "gap_limit_seconds",
            "The longest step that it plans.",
            {},
            report.headroom.gap_limit_s,
        )
        yield "preemptions_total", "Requests returned for lack of blocks.", {}, counts.preemptions
        yield "spec_draft_tokens_total", "Draft tokens proposed.", {}, counts.spec_draft_tokens
        yield "spec_accepted_tokens_total", "Draft tokens kept.", {}, counts.spec_accepted_tokens
        for transport, size in ({via["transport"]: 0} | counts.transfer_bytes_over).items():
            yield "kv_transfer_bytes_total", "KV bytes landed.", {"transport": transport}, size
        for source, size in bytes_by_source(registry, name).items():
            is_up = source in registry.alive and (source, name) not in self._links.down_links
            yield "kv_link_bytes_total", "KV bytes landed, by sender.", {"prefill": source}, size
            yield "kv_link_up", "1 while handoffs take this link.", {"prefill": source}, int(is_up)
