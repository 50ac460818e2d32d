"""What becomes of vLLM's options in a cluster file, before the schema reads it.

One that we have under another name or in another place is moved there. One that changes no answer
is dropped with a note. Any other is an error that says what to write instead.
"""

import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from cluster.config.schema import ClusterConfig, RoleConfig, SpeculativeConfig
from cluster.config.vllm_drafting import adopt_drafting
from cluster.config.vllm_lora import adopt_lora_modules
from cluster.config.vllm_media import adopt_media_limits
from cluster.config.yaml_reader import Text, normal_key, parse
from engine.backends.registry import attention_names
from engine.errors import ConfigError, ConfigErrors

Section = dict[Text, Any]

_ROLES = ("prefill", "decode")
_ROUTERS = (
    "host", "port", "api_key", "allowed_origins", "sse_keep_alive_interval", "ssl_certfile",
    "ssl_keyfile", "allow_runtime_lora_updating", "allowed_media_domains",
)  # fmt: skip
# vLLM has no roles, so at the top level these apply to both.
WORKER_OPTIONS = frozenset(RoleConfig.__struct_fields__) - {
    "replicas",
    "kv_port",
    "env",
    "resources",
}
DECODE_OPTIONS = (
    "enforce_eager",
    "compilation_config",
    "cudagraph_capture_sizes",
    "speculative_config",
)
# With these, several of vLLM's servers form one replica.
PLACEMENT_OPTIONS = (
    "nnodes node_rank master_addr master_port headless data_parallel_size_local data_parallel_rank"
    " data_parallel_start_rank data_parallel_address data_parallel_rpc_port data_parallel_backend"
    " data_parallel_hybrid_lb data_parallel_external_lb"
)
_EPLB_TUNINGS = "log_balancedness|use_async$|policy$|communicator$"
# vLLM writes its attention backends in capitals, such as FLASH_ATTN, FLASHINFER and CUTLASS_MLA.
_VLLM_ATTENTION = r"[A-Z0-9_]*(ATTN|ATTENTION|FLASH|MLA|ROCM|XFORMERS|PALLAS|IPEX)[A-Z0-9_]*"
_ON, _OFF = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def _each(reason: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), reason)


_HARMLESS: Mapping[str, str] = MappingProxyType(
    _each(
        "a checkpoint's own code is never run",
        "trust_remote_code code_revision",
    )
    | _each("a request's own `seed` makes its answer repeatable", "seed")
    | _each(
        "that is always on",
        "enable_auto_tool_choice enable_prompt_tokens_details enable_request_id_headers"
        " exclude_tools_when_tool_choice_none",
    )
    | _each(
        "prefill is always chunked, by `max_num_batched_tokens`",
        "enable_chunked_prefill long_prefill_token_threshold",
    )
    | _each(
        "structured output is always on, with llguidance",
        "structured_outputs_config guided_decoding_backend",
    )
    | _each(
        "`lora_modules` or `router.allow_runtime_lora_updating` turns adapters on", "enable_lora"
    )
    | _each("an adapter is read from its files whenever it gets a slot", "max_cpu_loras")
    | _each("a trace always has every stage", "collect_detailed_traces")
    | _each("a renewed certificate is always picked up", "enable_ssl_refresh")
    | _each("clients' certificates are not checked", "ssl_ca_certs")
    | _each("only the built-in parsers are used", "tool_parser_plugin reasoning_parser_plugin")
    | _each("the model's config.json is read", "config_format")
    | _each("engine ids and ranks are assigned for you", "engine_id kv_rank")
    | _each("ranks are placed on the hosts for you", PLACEMENT_OPTIONS)
    | _each("set HF_HOME and HF_TOKEN in the environment instead", "download_dir hf_token")
    | _each(
        "a worker's first rank encodes its images, and keeps the features of the latest",
        "mm_processor_cache_gb mm_processor_cache_type disable_mm_preprocessor_cache"
        " mm_encoder_tp_mode mm_encoder_attn_backend skip_mm_profiling",
    )
    | _each(
        "see `cluster logs` and /metrics",
        "uvicorn_log_level log_level disable_log_requests enable_log_requests disable_log_stats"
        " disable_uvicorn_access_log max_log_len use_tqdm_on_load disable_fastapi_docs",
    )
    | _each(
        "it only tunes vLLM's own engine",
        "swap_space distributed_executor_backend disable_custom_all_reduce disable_cascade_attn"
        " max_seq_len_to_capture max_cudagraph_capture_size optimization_level performance_mode"
        " stream_interval prefix_caching_hash_algo disable_hybrid_kv_cache_manager"
        " additional_config all2all_backend enable_dbo fully_sharded_loras"
        " lora_extra_vocab_size specialize_active_lora"
        " safetensors_load_strategy max_parallel_loading_workers chat_template_content_format",
    )
)
_ROLE_ADVICE = (
    "A worker's role is the section that it is in: write `prefill: {replicas: 1}` for kv_producer"
    " and `decode: {replicas: 1}` for kv_consumer, or `prefill: {replicas: 0}` for kv_both"
)
_ALL_LAYERS = (
    "Every rank runs every layer, for whole sequences. A replica may span hosts, so raise"
    " `tensor_parallel_size`, or `data_parallel_size` with `enable_expert_parallel`"
)
# Each has the values that ask for nothing, and the advice for any other.
_UNSUPPORTED: Mapping[str, tuple[tuple[str, ...], str]] = MappingProxyType(
    {
        "pipeline_parallel_size": (("1",), _ALL_LAYERS),
        "decode_context_parallel_size": (("1",), _ALL_LAYERS),
        "calculate_kv_scales": (_OFF, "An FP8 cache has no scales. Remove it"),
        "cpu_offload_gb": (("0",), "The weights stay on their device. Remove it"),
        "lora_dtype": (("auto",), "Adapters are held in the model's `dtype`. Remove it"),
        "default_mm_loras": ((), "A request names its adapter in `model`. Remove it"),
        "allowed_local_media_path": (
            ("",),
            "No request can read a local file. Send each image as a data URL",
        ),
        "tokenizer_mode": (("auto", "hf"), "The model's tokenizer.json is used. Remove it"),
        "task": (("auto", "generate"), "For embeddings or scores, write `runner: pooling`"),
        "convert": (("auto", "none"), "For embeddings or scores, write `runner: pooling`"),
        "pooler_config": ((), "The pooling is read from the model's modules.json. Remove it"),
        "scheduling_policy": (
            ("fcfs", "priority"),
            "Requests run by `priority`, and then in their order. Remove it",
        ),
        "generation_config": (
            ("auto",),
            "The model's own file gives the sampling defaults. Remove it",
        ),
        "override_generation_config": ((), "Edit the model's generation_config.json instead"),
        "rope_scaling": ((), "Write it under `hf_overrides`"),
        "ssl_cert_reqs": (("0",), "For clients' certificates, put a proxy in front of the router"),
        "ssl_ciphers": ((), "Python's default ciphers are used. Remove it"),
        "kv_role": ((), _ROLE_ADVICE),
        "kv_transfer_config": ((), "`cluster import` turns vLLM's servers into a cluster file"),
        "kv_connector": ((), "Write `kv_transfer: {transport: mooncake}` (or zmq)"),
        "kv_ip": ((), "Write `kv_transfer: {host: ADDRESS}`"),
        "kv_parallel_size": ((), "Write `replicas` under `prefill:` and `decode:`"),
        "full_cuda_graph": (
            (),
            "Write `cudagraph_mode: FULL_DECODE_ONLY` (or NONE) under `decode:`",
        ),
    }
)


def adopt_vllm_options(root: Section, errors: ConfigErrors) -> list[str]:
    """Rewrites a parsed file in place, and returns a note on each option that it has changed."""
    adoption = _Adoption(root, errors)
    # A role's own options come first, so that they win over those at the top level.
    for role in _ROLES:
        if isinstance(section := value_of(root, role), dict):
            adoption.adopt(section, role)
    adoption.adopt(root, "")
    return adoption.notes


def value_of(section: Section, name: str) -> Any:
    return next((value for key, value in section.items() if normal_key(key) == name), None)


def as_mapping(value: Any, where: str) -> Any:
    """vLLM takes a mapping as JSON text too."""
    return parse(str(value), where) if isinstance(value, str) and "{" in value else value


def _adopt_attention(section: Section, key: Text, name: str) -> str | None:
    """Returns a note if the key is to go. A name that nobody knows is left for the plan's error."""
    if not name.isupper():
        return None
    if (ours := name.lower().removeprefix("torch_")) in ("auto", *attention_names()):
        section[key] = Text(ours, key.where)
    elif re.fullmatch(_VLLM_ATTENTION, name):
        return f"it is ignored: {name} is vLLM's kernel, and the backend's own takes its place"
    return None


class _Adoption:
    def __init__(self, root: Section, errors: ConfigErrors) -> None:
        self._root, self._errors = root, errors
        self.notes: list[str] = []

    def adopt(self, section: Section, role: str) -> None:
        for key, value in list(section.items()):
            name = normal_key(key)
            subject = f"{key.where}: {role}{'.' if role else ''}{name}"
            if name.startswith("no_") and isinstance(value, str) and value.lower() in _ON:
                name, value = (
                    name[3:],
                    Text("false", key.where),
                )  # As in --no-enable-prefix-caching.
                if name in (
                    *ClusterConfig.__struct_fields__,
                    *WORKER_OPTIONS,
                    *_HARMLESS,
                    *_UNSUPPORTED,
                    "enforce_eager",
                ):
                    del section[key]
                    section.setdefault(key := Text(name, key.where), value)
            note: str | None = ""
            with self._errors.catching():
                note = self._take(section, role, key, value, subject)
            if note is not None:
                section.pop(key, None)
            if note:
                self.notes.append(f"{subject}: {note}")

    def _take(self, section: Section, role: str, key: Text, value: Any, subject: str) -> str | None:
        """Returns None if the key stays. Otherwise it returns a note, which may be empty."""
        name, word = normal_key(key), value.lower() if isinstance(value, str) else None
        if reason := _HARMLESS.get(name):
            return f"it is ignored: {reason}"
        if name in ("tokenizer_mode", "load_format") and word in ("mistral", "deepseek_v32"):
            return "it is ignored: the checkpoint's Hugging Face files are read"
        if name in ("quantization", "kv_cache_dtype") and (role or word == "none"):
            if value is None or word in ("auto", "none"):
                return "it is ignored, since that is what happens anyway"
            self._errors.add(f"{subject}: both roles must have the same. Write it at the top level")
            return ""
        if name == "attention_backend" and word and not role:
            return _adopt_attention(section, key, value)
        if name in _UNSUPPORTED:
            idle, advice = _UNSUPPORTED[name]
            if value is None or word in idle:
                return "it is ignored, since that is what happens anyway"
            self._errors.add(f"{subject}: this vLLM setting is not supported. {advice}")
            return ""
        if name in DECODE_OPTIONS and role == "prefill" and name != "speculative_config":
            is_ours = name == "cudagraph_capture_sizes"  # Then the schema says where it belongs.
            return None if is_ours else "it is ignored: prefill runs eagerly"
        if name == "enforce_eager" and word in _ON + _OFF:
            mode = Text("NONE", key.where)
            return self._move(["decode"], "cudagraph_mode", key, mode) if word in _ON else ""
        if name == "compilation_config":
            return self._take_graphs(key, as_mapping(value, key.where))
        if name == "speculative_config":
            value = section[key] = self._drafting(as_mapping(value, key.where), role, subject)
            if value is None:
                return ""
        if name == "eplb_config":
            value = section[key] = self._balancing(as_mapping(value, key.where), subject)
        if role and name in ("limit_mm_per_prompt", "language_model_only"):
            return "it is ignored here. Write it at the top level, for both roles"
        if role:
            return None
        if name == "limit_mm_per_prompt":
            section[key] = adopt_media_limits(value, key.where, subject, self.notes)
        if name == "lora_modules":
            section[key] = adopt_lora_modules(value, key.where, subject)
        if name == "api_server_count":
            return self._move(["router"], "replicas", key, value)
        if name in _ROUTERS:
            return self._move(["router"], name, key, value)
        if name in WORKER_OPTIONS or name in ("cudagraph_capture_sizes", "speculative_config"):
            return self._move(_ROLES if name in WORKER_OPTIONS else ["decode"], name, key, value)
        return None

    def _take_graphs(self, key: Text, options: Any) -> str:
        options, notes = options if isinstance(options, dict) else {}, []
        if isinstance(mode := value_of(options, "cudagraph_mode"), str):
            is_graphed = re.fullmatch("(?i)piecewise|full|full_and_piecewise", mode)
            mode = Text("FULL_DECODE_ONLY", key.where) if is_graphed else mode
            notes.append(self._move(["decode"], "cudagraph_mode", key, mode))
        if sizes := value_of(options, "cudagraph_capture_sizes"):
            notes.append(self._move(["decode"], "cudagraph_capture_sizes", key, sizes))
        if len(options) > len(notes) or not notes:
            notes.append("its other options are ignored, since nothing is compiled")
        return "; ".join(notes)

    def _drafting(self, options: Any, role: str, subject: str) -> Any:
        """Returns None if the block is to be left out."""
        if not isinstance(options, dict):
            return options
        try:
            options, notes = adopt_drafting(options, subject)
        except ConfigError:
            if role != "prefill":
                raise
            options, notes = None, ["it is ignored, since decode's decides for both roles"]
        if role == "prefill" and options:  # So nothing in it is worth an error.
            known = SpeculativeConfig.__struct_fields__
            options = {key: value for key, value in options.items() if normal_key(key) in known}
        self.notes += [f"{subject}: {'; '.join(notes)}"] if notes else []
        return options

    def _balancing(self, options: Any, subject: str) -> Any:
        if not isinstance(options, dict):
            return options
        tunings = [key for key in options if re.match(_EPLB_TUNINGS, normal_key(key))]
        self.notes += [
            f"{subject}: `{key}` is ignored, since it only tunes vLLM" for key in tunings
        ]
        return {key: value for key, value in options.items() if key not in tunings}

    def _move(self, homes: Iterable[str], name: str, origin: Text, value: Any) -> str:
        places = []
        for home in homes:
            written = next((key for key in self._root if normal_key(key) == home), None)
            if self._root.get(written := written or Text(home, origin.where)) is None:
                self._root[written] = {}
            section = self._root[written]
            if isinstance(section, dict) and name not in map(normal_key, section):
                section[Text(name, origin.where)] = value
                places.append(f"`{home}.{name}`")
        return f"it is read as {' and '.join(places)}" if places else f"`{name}` is set already"
