"""The cluster file's keys, with their types, bounds and defaults.

A new key is one field here. The keys under `router:` are the router's own RouterConfig.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from cluster.config import values
from cluster.config.values import PortRange, choice
from decode.speculation.drafter import DRAFTERS
from engine.config import EplbConfig, Slo
from engine.models.spec import Dtype
from engine.protocol.address import Address
from engine.protocol.messages import MAX_IMAGES, Role
from engine.quantization.layouts import LAYOUTS, ON_LOAD, names_of
from kvtransfer.transports.registry import TRANSPORTS
from router.chat.reasoning import REASONING_FORMATS
from router.chat.tools.registry import TOOL_FORMATS
from router.config import RouterConfig, Seconds
from router.routing.policy import POLICIES

FORMAT_VERSION = 1

_dtype = choice(
    "bfloat16", "float16", "float32",
    bf16="bfloat16", fp16="float16", half="float16", fp32="float32", float="float32",
)  # fmt: skip
# These only say what the checkpoint is, as vLLM's `--quantization` may.
_LAYOUT_NAMES = {name: name for method in LAYOUTS for name in names_of(method)}
# A field whose type does not say how it is spelled names one of these readers as its format.
FORMATS: Mapping[str, Callable[[str], Any]] = MappingProxyType(
    {
        "address": values.address,
        "amount": values.amount,
        "context_length": values.context_length,
        "domain": values.domain,
        "dtype": _dtype,
        "duration": values.duration,
        "host": values.host,
        "kv_cache_dtype": choice("fp8", fp8_e4m3="fp8"),
        "kv_port": values.kv_port,
        "model_impl": choice("auto", "native", "transformers", vllm="native"),
        "name": values.name,
        "origin": values.origin,
        "otlp_endpoint": values.otlp_endpoint,
        "own_host": values.own_host,
        "policy": choice(*POLICIES),
        "port_range": values.port_range,
        "quantization": choice(*ON_LOAD, **_LAYOUT_NAMES),
        "reasoning_parser": choice("none", *REASONING_FORMATS),
        "runner": choice("generate", "pooling"),
        "seconds": values.seconds,
        "share": values.share,
        "size": values.size_bytes,
        "speculative_method": choice(*DRAFTERS),
        "text_or_empty": values.text_or_empty,
        "tokens": values.tokens,
        "tool_call_parser": choice(
            *TOOL_FORMATS, qwen3_xml="qwen3_coder", qwen3_json="hermes", llama4_json="llama3_json"
        ),
        "transport": choice("auto", *TRANSPORTS),
        "url": values.url,
    }
)


def _format(name: str) -> Meta:
    return Meta(extra={"format": name})


_T = TypeVar("_T")
# The file may say `auto`, which becomes None. The planner then works the value out.
_OrAuto = Annotated[_T | None, Meta(extra={"auto": True})]
_OwnHost = Annotated[str, _format("own_host")]
_Ports = Annotated[PortRange | int, _format("kv_port")]
_Resources = dict[str, Annotated[float, _format("amount")]]
_Share = Annotated[float, _format("share")]
_Size = Annotated[int, _format("size")]
_TextOrEmpty = Annotated[str, _format("text_or_empty")]


class RayConfig(msgspec.Struct, frozen=True):
    address: Annotated[Address, _format("address")] | None = None
    host: _OwnHost | None = None
    port: Annotated[int, Meta(ge=1024, le=65535)] = values.RAY_PORT
    resources: _Resources = {}
    min_hosts: Annotated[int, Meta(ge=1, le=512)] = 1
    wait_s: _OrAuto[Seconds] = None

    @property
    def patience_s(self) -> float:
        """Someone may have to log in to the other hosts and type `cluster join`."""
        return self.wait_s or (600 if self.host else 20 if self.address else 0)

    @property
    def spans_hosts(self) -> bool:
        """Says whether the cluster may span hosts. Its hosts are known only once Ray runs."""
        return bool(self.address or self.host)


class TransferConfig(msgspec.Struct, frozen=True):
    transport: Annotated[str, _format("transport")] = "auto"
    host: _OrAuto[Annotated[str, _format("host")]] = None
    advertise_host: _OrAuto[_OwnHost] = None
    protocol: Literal["tcp", "rdma"] = "tcp"
    device: _TextOrEmpty = ""
    reserved_ports: tuple[Annotated[PortRange, _format("port_range")], ...] = ()
    timeout_s: Seconds = 15.0


class KVStoreConfig(msgspec.Struct, frozen=True):
    """These are the keys under `kv_pool:`."""

    size: _Size | None = None  # Without a size, there is no KV store.
    port: _OrAuto[_Ports] = None
    timeout_s: Seconds = 1.0
    fetch: Literal["auto", "always"] = "auto"


class AutoscaleConfig(msgspec.Struct, frozen=True):
    """The limits count the replicas of both roles together."""

    min_workers: _OrAuto[Annotated[int, Meta(ge=1, le=512)]] = None
    max_workers: Annotated[int, Meta(ge=1, le=512)] | None = None  # Without it, nothing scales.
    scale_down_delay_s: _OrAuto[Seconds] = None


class MediaLimits(msgspec.Struct, frozen=True):
    """These are the keys under `limit_mm_per_prompt:`. vLLM's for videos and audio are dropped."""

    image: _OrAuto[Annotated[int, Meta(ge=0, le=MAX_IMAGES)]] = None


class RoleConfig(msgspec.Struct, frozen=True):
    replicas: Annotated[int, Meta(ge=1, le=512)] = 1
    kv_port: _OrAuto[_Ports] = None
    max_num_seqs: _OrAuto[Annotated[int, Meta(ge=1, le=4096)]] = None
    max_num_batched_tokens: _OrAuto[Annotated[int, Meta(ge=1, le=1 << 20), _format("tokens")]] = (
        None
    )
    block_size: Annotated[int, Meta(ge=1, le=1024)] = 16
    kv_cache_memory_bytes: _OrAuto[_Size] = None
    max_state_checkpoints: _OrAuto[Annotated[int, Meta(ge=0, le=1 << 20)]] = None
    tensor_parallel_size: Annotated[int, Meta(ge=1, le=64)] = 1
    data_parallel_size: Annotated[int, Meta(ge=1, le=512)] = 1
    enable_expert_parallel: bool = False
    enable_eplb: bool = False
    eplb_config: EplbConfig = EplbConfig()
    threads: _OrAuto[Annotated[int, Meta(ge=1, le=1024)]] = None
    gpus: _OrAuto[_Share] = None
    gpu_memory_utilization: _OrAuto[_Share] = None
    async_scheduling: _OrAuto[bool] = None
    env: dict[str, _TextOrEmpty] = {}
    resources: _Resources = {}
    step_timeout_s: Seconds = 300.0
    log_steps: bool = False

    @property
    def replica_ranks(self) -> int:
        return self.data_parallel_size * self.tensor_parallel_size

    @property
    def divides_experts(self) -> bool:
        return self.enable_expert_parallel and self.replica_ranks > 1


class SpeculativeConfig(msgspec.Struct, frozen=True):
    """Any of the keys switches speculative decoding on."""

    method: Annotated[str, _format("speculative_method")] | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=15)] | None = None
    model: str | None = None  # The drafter's own checkpoint: a hub name or an absolute path.


class PrefillConfig(RoleConfig, frozen=True):
    replicas: Annotated[int, Meta(ge=0, le=512)] = 1
    # vLLM's prefill servers need the block too. Here decode's decides for both roles.
    speculative_config: SpeculativeConfig = SpeculativeConfig()


class DecodeConfig(RoleConfig, frozen=True):
    replicas: Annotated[int, Meta(ge=0, le=512)] = 1  # Only a pooling model has none.
    cudagraph_mode: Literal["FULL_DECODE_ONLY", "NONE"] = "FULL_DECODE_ONLY"
    cudagraph_capture_sizes: tuple[Annotated[int, Meta(ge=1, le=4096)], ...] | None = None
    speculative_config: SpeculativeConfig = SpeculativeConfig()


class ClusterConfig(msgspec.Struct, frozen=True):
    model: str
    version: Annotated[int, Meta(ge=1, le=1_000_000)] = FORMAT_VERSION
    name: Annotated[str, _format("name")] = "default"
    served_model_name: tuple[str, ...] = ()
    revision: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    tool_call_parser: _OrAuto[Annotated[str, _format("tool_call_parser")]] = None
    reasoning_parser: _OrAuto[Annotated[str, _format("reasoning_parser")]] = None
    default_chat_template_kwargs: dict[str, Any] = {}
    hf_overrides: dict[str, Any] = {}
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    model_impl: Annotated[Literal["auto", "native", "transformers"], _format("model_impl")] = "auto"
    runner: _OrAuto[Annotated[str, _format("runner")]] = None
    dtype: _OrAuto[Annotated[Dtype, _format("dtype")]] = None
    quantization: _OrAuto[Annotated[str, _format("quantization")]] = None
    kv_cache_dtype: _OrAuto[Annotated[str, _format("kv_cache_dtype")]] = None
    lora_modules: dict[str, str] = {}  # Each adapter's name has its folder or its hub name.
    max_loras: _OrAuto[Annotated[int, Meta(ge=1, le=1024)]] = None
    max_lora_rank: _OrAuto[Annotated[int, Meta(ge=1, le=512)]] = None
    limit_mm_per_prompt: MediaLimits = MediaLimits()
    language_model_only: bool = False
    mm_processor_kwargs: dict[str, Any] = {}
    backend: _OrAuto[str] = None
    attention_backend: _OrAuto[str] = None
    batch_invariant: bool = False
    max_model_len: _OrAuto[Annotated[int, _format("context_length")]] = None
    enable_prefix_caching: bool = True
    chunked_scan: bool = False
    expand_latents: bool = False
    poison_free_blocks: bool = False
    failover: bool = True
    silence_timeout_s: Seconds = 8.0
    elastic: bool = True
    slo: Slo = Slo()
    autoscale: AutoscaleConfig = AutoscaleConfig()
    otlp_traces_endpoint: Annotated[str, _format("otlp_endpoint")] | None = None
    ray: RayConfig = msgspec.field(default_factory=RayConfig)
    router: RouterConfig = RouterConfig()
    kv_transfer: TransferConfig = TransferConfig()
    kv_pool: KVStoreConfig = KVStoreConfig()
    prefill: PrefillConfig = msgspec.field(default_factory=PrefillConfig)
    decode: DecodeConfig = msgspec.field(default_factory=DecodeConfig)

    def section(self, role: Role) -> RoleConfig:
        return self.prefill if role == "prefill" else self.decode
