"""The `router` section of the cluster file, and what the supervisor tells and is told."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from engine.lora.targets import LoraTargets
from engine.models.hf_config import GenerationDefaults
from engine.models.spec.pooling import PoolingSpec
from engine.models.spec.vision import VisionSpec
from engine.models.tokenizer import TokenizerSpec
from engine.protocol.address import Address
from engine.protocol.messages import Adapter, Role

# A `format` names a spelling that cluster/config/values.py reads.
Seconds = Annotated[float, Meta(gt=0, lt=1e6, extra={"format": "seconds"})]
WorkerPhase = Literal["starting", "serving", "draining", "failed"]
# A hold says why the cluster has fewer workers than its load needs.
ScalingHold = Literal["max_workers", "shared_hardware", "no_room", "failed_start"]
ApiKeys = str | tuple[str, ...] | None  # Several keys are all valid, as during a rotation.


def listed_keys(keys: ApiKeys) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else keys or ()


class TenantConfig(msgspec.Struct, frozen=True):
    """The keys under one name in `router.tenants`. A limit of None is no limit."""

    api_key: ApiKeys = None
    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1.0
    max_concurrent_requests: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    tokens_per_minute: Annotated[int, Meta(ge=1, le=10**12, extra={"format": "tokens"})] | None = (
        None
    )


class RouterConfig(msgspec.Struct, frozen=True):
    """The keys under `router:` in the cluster file."""

    host: Annotated[str, Meta(extra={"format": "host"})] = "127.0.0.1"
    port: Annotated[int, Meta(ge=1, le=65535)] = 8000
    replicas: Annotated[int, Meta(ge=1, le=256)] = 1
    # Each router after the first goes to a host that offers these Ray resources.
    resources: dict[str, Annotated[float, Meta(extra={"format": "amount"})]] = {}
    dispatcher_port: Annotated[
        Annotated[int, Meta(ge=1024, le=65535)] | None, Meta(extra={"auto": True})
    ] = None
    api_key: ApiKeys = None
    tenants: dict[str, TenantConfig] = {}
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None  # Without it, the private key is in `ssl_certfile`.
    max_queued_requests: Annotated[int, Meta(ge=1, le=1_000_000)] = 1024
    max_connections: Annotated[int, Meta(ge=1, le=1_000_000)] = 8192
    request_memory: Annotated[int, Meta(ge=1 << 20, extra={"format": "size"})] = 256 << 20
    response_store_size: Annotated[int, Meta(ge=0, extra={"format": "size"})] = 128 << 20
    response_store_ttl_s: Seconds = 86_400.0
    mcp_servers: tuple[Annotated[str, Meta(extra={"format": "url"})], ...] = ()
    allowed_media_domains: tuple[Annotated[str, Meta(extra={"format": "domain"})], ...] = ()
    allow_runtime_lora_updating: bool = False
    keep_alive_s: Annotated[int, Meta(ge=1, le=86_400)] = 120
    sse_keep_alive_interval: Annotated[float, Meta(ge=0, le=86_400)] = 15.0  # In seconds; 0 is off.
    drain_timeout_s: Seconds = 30.0
    failover_timeout_s: Seconds = 300.0  # How long a request waits for a decode worker's restart.
    allowed_origins: tuple[Annotated[str, Meta(extra={"format": "origin"})], ...] = ()
    policy: Annotated[str, Meta(extra={"format": "policy"})] = "cache_aware"
    local_prefill_steps: Annotated[float, Meta(ge=0, lt=1e9)] = 1.0


class WorkerEntry(msgspec.Struct, frozen=True):
    engine_id: str
    role: Role
    address: Address
    state: WorkerPhase = "serving"
    starts: int = 0  # It counts every attempt, so that even a quick restart shows.
    restarts: int = 0  # It counts only the restarts that succeeded.
    # The attention groups of one replica have the same name here, since they die together.
    replica: str = ""
    generation: int = 0  # KV passes only between the workers of one generation.
    model_version: int = 0  # An answer moves only between the workers of one model version.

    @property
    def is_leaving(self) -> bool:
        return self.state == "draining"


class RouterEntry(msgspec.Struct, frozen=True):
    name: str
    is_ready: bool
    restarts: int = 0


class Changes(msgspec.Struct, frozen=True):
    """What `cluster apply` has done since the cluster started."""

    is_under_way: bool = False
    applied: int = 0
    rolled_back: int = 0


class RoleLimits(msgspec.Struct, frozen=True):
    """What the supervisor tells the dispatcher if workers may change their role."""

    planned_prefill: int  # The cluster file, or `cluster scale`, asked for this many.
    # The supervisor has found no room for more workers of a role than this.
    most_prefill: int | None = None
    most_decode: int | None = None
    # Some workers take turns on their cores, so a further decode worker would shorten no step.
    shares_cores: bool = False
    patience_s: float = 10.0  # Another split must have been better for this long.


class ScalingLimits(msgspec.Struct, frozen=True):
    """What the supervisor tells the dispatcher with `autoscale`. Workers are whole replicas."""

    min_workers: int
    max_workers: int
    start_s: float  # A new worker takes this long until it serves.
    # Further workers would only share cores or GPUs, so they add rows and blocks but no speed.
    most_for_speed: int | None = None
    scale_down_delay_s: float | None = None  # Without it, the delay follows from `start_s`.
    patience_s: float = 10.0  # The autoscaler's other times are multiples of this one.


class ScalingProgress(msgspec.Struct, frozen=True):
    """What the supervisor has made of the autoscaler's decisions."""

    ups: int = 0
    downs: int = 0
    obstacle: ScalingHold | None = None


class ScalingDecision(msgspec.Struct, frozen=True):
    """Each dict counts replicas by role."""

    current: dict[Role, int]  # The decision is void once the cluster has other numbers.
    target: dict[Role, int]  # The supervisor is to bring the cluster to these numbers now.
    wanted: dict[Role, int]  # The load needs these, whatever the limits are.
    hold: ScalingHold | None = None


class ClusterView(msgspec.Struct, frozen=True):
    """What the supervisor tells the dispatcher, twice a second."""

    workers: list[WorkerEntry]
    role_limits: RoleLimits | None = None
    role_switches: int = 0  # So many workers have changed their role so far.
    scaling_limits: ScalingLimits | None = None
    scaling_progress: ScalingProgress = ScalingProgress()
    closed: tuple[str, ...] = ()  # These workers finish their requests, and get no new ones.
    changes: Changes = Changes()
    routers: tuple[RouterEntry, ...] = ()
    dispatcher_restarts: int = 0
    supervisor_restarts: int = 0


class RouterStatus(msgspec.Struct, frozen=True):
    """A router's answer to the supervisor."""

    is_open: bool  # It listens, and has a session with a dispatcher that takes requests.
    # These model versions take new requests, or still have some that have not ended.
    model_versions: tuple[int, ...] = ()


class DispatcherView(msgspec.Struct, frozen=True):
    """The dispatcher's answer to the supervisor."""

    is_open: bool
    alive: list[str]
    checked: list[str]  # Each link of these workers has passed or failed a health check.
    silent: list[str]
    failures: list[str]  # Each says why a link is broken now.
    switching: tuple[str, ...] = ()  # These workers are to change their role.
    scaling: ScalingDecision | None = None
    busy: tuple[str, ...] = ()  # These workers hold requests.


class LinkTime(msgspec.Struct, frozen=True):
    prefill: str
    decode: str  # It is empty for a pooling model, whose workers are tried alone.
    tokens: int = 0
    elapsed_s: float = 0.0
    failure: str = ""


class RoutingSettings(msgspec.Struct, frozen=True):
    policy: str = "cache_aware"
    model_identity: str = ""  # Block hashes start from it.
    # A decode worker may finish a prefill that costs it this many of its steps.
    local_prefill_steps: float = 1.0
    offloads: bool = False  # Whether decode workers take prompts from busy prefill workers.
    ttft_s: float | None = None


class Collector(msgspec.Struct, frozen=True):
    """The OpenTelemetry collector that gets the traces."""

    url: str
    protocol: Literal["grpc", "http/protobuf"]


class ServedModel(msgspec.Struct, frozen=True):
    """What a router knows of one model. It has two while `cluster apply` changes the model."""

    names: tuple[str, ...]  # Replies and metrics carry the first name.
    vocab_size: int
    max_model_len: int
    defaults: GenerationDefaults
    tokenizer: TokenizerSpec
    chat_template: str | None = None
    identity: str = ""  # Block hashes start from it.
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    default_chat_template_kwargs: dict[str, Any] = {}
    kv_cache_dtype: str = "auto"
    lora: LoraTargets | None = None  # It is set if its workers have slots for adapters.
    adapters: tuple[Adapter, ...] = ()  # These are the cluster file's.
    version: int = 0  # Only workers with this `model_version` take its requests.
    pooling: PoolingSpec | None = None  # Such a model generates nothing.
    vision: VisionSpec | None = None
    max_images: int = 0  # One request may have so many.
    text_only_reason: str = "it has no vision tower"  # Without `vision`, a refusal gives this.


class RouterSettings(msgspec.Struct, frozen=True):
    """The routers and the dispatcher all get the same settings, and new ones with each change."""

    config: RouterConfig
    models: tuple[ServedModel, ...]  # These take new requests. The newest comes last.
    transport: str = "zmq"
    silence_timeout_s: float = 8.0  # A worker that answers no probe for this long counts as dead.
    secret: str = ""
    cluster_name: str = ""
    elastic: bool = True
    ttft_s: float | None = None
    collector: Collector | None = None

    @property
    def model(self) -> ServedModel:
        return self.models[-1]

    @property
    def address(self) -> Address:
        return Address(self.config.host, self.config.port)

    @property
    def routing(self) -> RoutingSettings:
        config = self.config
        return RoutingSettings(
            config.policy,
            self.model.identity,
            config.local_prefill_steps,
            self.elastic,
            self.ttft_s,
        )
