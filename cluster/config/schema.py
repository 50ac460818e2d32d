"""The cluster file's keys, their defaults and how each is read. None means "work it out"."""

from typing import Annotated, Any, Literal

import msgspec

from cluster.config import values
from cluster.config.values import PortRange, choice, integer, or_auto
from engine.models.spec import Dtype
from engine.protocol.address import Address
from engine.protocol.messages import Role
from router.chat.reasoning import REASONING_FORMATS
from router.chat.tools.registry import TOOL_FORMATS
from router.routing.policy import POLICIES

FORMAT_VERSION = 1

_dtype = choice(
    "bfloat16", "float16", "float32",
    bf16="bfloat16", fp16="float16", half="float16", fp32="float32", float="float32",
)  # fmt: skip
_Text = Annotated[str | None, values.text]


class RouterConfig(msgspec.Struct, frozen=True):
    host: Annotated[str, values.host] = "127.0.0.1"
    port: Annotated[int, integer(1, 65535)] = 8000
    api_key: _Text = None
    max_queued_requests: Annotated[int, integer(1, 1_000_000)] = 1024
    keep_alive_s: Annotated[int, integer(1, 86_400)] = 120
    drain_timeout_s: Annotated[float, values.seconds] = 30.0
    failover_timeout_s: Annotated[float, values.seconds] = 300.0
    allowed_origins: Annotated[tuple[str, ...], values.origin] = ()
    policy: Annotated[str, choice(*POLICIES)] = "cache_aware"
    local_prefill_steps: Annotated[float, values.non_negative] = 1.0


class RayConfig(msgspec.Struct, frozen=True):
    address: Annotated[Address | None, values.address] = None
    host: Annotated[str | None, values.own_host] = None
    port: Annotated[int, integer(1024, 65535)] = values.RAY_PORT
    resources: Annotated[dict[str, float], values.amount] = {}
    min_hosts: Annotated[int, integer(1, 512)] = 1
    wait_s: Annotated[float | None, or_auto(values.seconds)] = None

    @property
    def patience_s(self) -> float:
        """Someone may have to log in to the other hosts and type `cluster join`."""
        return self.wait_s or (600 if self.host else 20 if self.address else 0)

    @property
    def spans_hosts(self) -> bool:
        """Whether it may: which hosts there are is known only once Ray runs."""
        return bool(self.address or self.host)


class TransferConfig(msgspec.Struct, frozen=True):
    transport: Annotated[str, choice("auto", "mooncake", "zmq")] = "auto"
    host: Annotated[str | None, or_auto(values.host)] = None
    advertise_host: Annotated[str | None, or_auto(values.own_host)] = None
    protocol: Annotated[Literal["tcp", "rdma"], choice("tcp", "rdma")] = "tcp"
    device: Annotated[str, values.text_or_empty] = ""
    reserved_ports: Annotated[tuple[PortRange, ...], values.port_range] = ()
    timeout_s: Annotated[float, values.seconds] = 15.0


class PoolConfig(msgspec.Struct, frozen=True):
    size: Annotated[int | None, values.size_bytes] = None  # None: there is no pool.
    port: Annotated[PortRange | int | None, or_auto(values.kv_port)] = None
    timeout_s: Annotated[float, values.seconds] = 1.0
    fetch: Annotated[str, choice("auto", "always")] = "auto"


class RoleConfig(msgspec.Struct, frozen=True):
    replicas: Annotated[int, integer(1, 512)] = 1
    kv_port: Annotated[PortRange | int | None, or_auto(values.kv_port)] = None
    max_num_seqs: Annotated[int | None, or_auto(integer(1, 4096))] = None
    max_num_batched_tokens: Annotated[int | None, or_auto(integer(1, 1 << 20))] = None
    block_size: Annotated[int, integer(1, 1024)] = 16
    kv_cache_memory_bytes: Annotated[int | None, or_auto(values.size_bytes)] = None
    tensor_parallel_size: Annotated[int, integer(1, 64)] = 1
    threads: Annotated[int | None, or_auto(integer(1, 1024))] = None
    gpus: Annotated[float | None, or_auto(values.share)] = None
    gpu_memory_utilization: Annotated[float | None, or_auto(values.share)] = None
    async_scheduling: Annotated[bool | None, or_auto(values.flag)] = None
    env: Annotated[dict[str, str], values.text_or_empty] = {}
    resources: Annotated[dict[str, float], values.amount] = {}
    step_timeout_s: Annotated[float, values.seconds] = 300.0
    log_steps: Annotated[bool, values.flag] = False


class PrefillConfig(RoleConfig, frozen=True):
    replicas: Annotated[int, integer(0, 512)] = 1


class SpeculativeConfig(msgspec.Struct, frozen=True):
    """Either key switches it on."""

    method: Annotated[str | None, choice("suffix")] = None
    num_speculative_tokens: Annotated[int | None, integer(1, 15)] = None


class DecodeConfig(RoleConfig, frozen=True):
    cudagraph_mode: Annotated[str, choice("FULL_DECODE_ONLY", "NONE")] = "FULL_DECODE_ONLY"
    cudagraph_capture_sizes: Annotated[tuple[int, ...] | None, integer(1, 4096)] = None
    speculative_config: SpeculativeConfig = SpeculativeConfig()


class ClusterConfig(msgspec.Struct, frozen=True):
    model: Annotated[str, values.text]
    version: Annotated[int, integer(1, 1_000_000)] = FORMAT_VERSION
    name: Annotated[str, values.name] = "default"
    served_model_name: Annotated[tuple[str, ...], values.text] = ()
    revision: _Text = None
    tokenizer: _Text = None
    chat_template: _Text = None
    tool_call_parser: Annotated[str | None, or_auto(choice(*TOOL_FORMATS))] = None
    reasoning_parser: Annotated[str | None, or_auto(choice("none", *REASONING_FORMATS))] = None
    hf_overrides: dict[str, Any] = {}
    load_format: Annotated[str, choice("auto", "safetensors", "dummy")] = "auto"
    dtype: Annotated[Dtype | None, or_auto(_dtype)] = None
    backend: Annotated[str | None, or_auto(values.text)] = None
    max_model_len: Annotated[int | None, or_auto(integer(2, 1 << 24))] = None
    enable_prefix_caching: Annotated[bool, values.flag] = True
    poison_free_blocks: Annotated[bool, values.flag] = False
    failover: Annotated[bool, values.flag] = True
    silence_timeout_s: Annotated[float, values.seconds] = 8.0
    ray: RayConfig = msgspec.field(default_factory=RayConfig)
    router: RouterConfig = RouterConfig()
    kv_transfer: TransferConfig = TransferConfig()
    kv_pool: PoolConfig = PoolConfig()
    prefill: PrefillConfig = msgspec.field(default_factory=PrefillConfig)
    decode: DecodeConfig = msgspec.field(default_factory=DecodeConfig)

    def section(self, role: Role) -> RoleConfig:
        return self.prefill if role == "prefill" else self.decode
