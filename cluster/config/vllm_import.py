"""Writes the cluster file for a vLLM server, or for its prefill and decode servers."""

import json
import re
from pathlib import Path
from typing import Any

from cluster.config.convert import read_section
from cluster.config.schema import ClusterConfig
from cluster.config.vllm_command import read_servers
from cluster.config.vllm_options import (
    DECODE_OPTIONS,
    PLACEMENT_OPTIONS,
    WORKER_OPTIONS,
    Section,
    adopt_vllm_options,
    as_mapping,
    value_of,
)
from cluster.config.yaml_reader import Text
from engine.errors import ConfigError, ConfigErrors

_ROLE_OPTIONS = {*WORKER_OPTIONS, *DECODE_OPTIONS}
# These differ among a role's servers.
_OWN_OPTIONS = {"host", "port", "kv_transfer_config", *PLACEMENT_OPTIONS.split()}
_SPREADING = ("master_addr", "data_parallel_address")
_RANK_OPTIONS = ("node_rank", "data_parallel_rank", "data_parallel_start_rank")


def import_cluster_file(path: Path, decode_path: Path | None) -> tuple[str, list[str]]:
    """Returns the file, and why each option that would have mattered is not in it."""
    servers, variables = read_servers(path)
    if decode_path:
        decodes, more = read_servers(decode_path)
        by_role, variables = {"prefill": servers, "decode": decodes}, variables + more
    else:
        prefills = [each for each in servers if _transfer(each, "kv_role") == "kv_producer"]
        by_role = {"prefill": prefills, "decode": [s for s in servers if s not in prefills]}
    by_role = {role: _first_of_replicas(each) for role, each in by_role.items()}
    if not by_role["decode"]:
        raise ConfigError(f"{path} has only a prefill server. Name the other with --decode FILE")
    errors, root = ConfigErrors(), Section()
    for role in ("decode", "prefill"):
        _add_role(root, role, by_role, errors)
    notes = [_without_place(note) for note in adopt_vllm_options(root, errors)]
    notes = [note for note in notes if "it is read as" not in note or "suffix" in note]
    router = value_of(root, "router") or {}
    had_key, had_tls = "api_key" in router, "ssl_certfile" in router
    _drop_variables(root, "", errors)
    if "model" not in read_section(ClusterConfig, root, errors):
        raise ConfigError(*errors.messages, f"{path} names no model")
    if had_key and "api_key" not in router and router.pop("host", None):
        errors.add("router.host: without the key, everyone could use the server")
    if had_tls and "ssl_certfile" not in router and router.pop("host", None):
        errors.add("router.host: without the certificate, requests would travel unencrypted")
    notes += [f"{name}: set it for `cluster up`, if it still applies" for name in set(variables)]
    if not by_role["prefill"]:
        notes.append(
            "Like the vLLM server, this is colocated. To disaggregate, raise prefill.replicas"
        )
    if any(key in server for each in by_role.values() for server in each for key in _SPREADING):
        notes.append("For its ranks to span hosts, as they did, set ray.host or ray.address")
    if "host" not in router:
        notes.append("The router listens on loopback. For other machines, set router.host")
    left_out = [f"left out {_without_place(message)}" for message in errors.messages]
    comments = (f"# {' '.join(line.split())}" for line in (*left_out, *notes))
    order = ClusterConfig.__struct_fields__
    lines = _lines(dict(sorted(root.items(), key=lambda item: order.index(item[0]))), "")
    return "\n".join([*comments, "version: 1", *lines, ""]), left_out


def _first_of_replicas(servers: list[Section]) -> list[Section]:
    """vLLM has a server for each host of a replica, or even for each of its attention groups."""

    def is_first(server: Section) -> bool:
        ranks = (str(value_of(server, name)) for name in _RANK_OPTIONS)
        is_later = any(rank.isdecimal() and rank.strip("0") for rank in ranks)
        return not (is_later or value_of(server, "headless"))

    return list(filter(is_first, servers)) or servers[:1]


def _add_role(
    root: Section, role: str, by_role: dict[str, list[Section]], errors: ConfigErrors
) -> None:
    servers, is_split = by_role[role], bool(by_role["prefill"])
    section = root[Text(role, "")] = {Text("replicas", ""): Text(str(len(servers)), "")}
    if not servers:
        return
    first = servers[0]
    for key in sorted({key for server in servers for key in server} - _OWN_OPTIONS):
        if any(other.get(key) != first.get(key) for other in servers):
            if key == "model":
                raise ConfigError("the servers have different models. Import each one on its own")
            errors.add(f"{role}.{key} of the later servers: a role's workers are all alike")
    for key, value in first.items():
        if key in _ROLE_OPTIONS:
            section[key] = value
        elif key in _OWN_OPTIONS and (is_split or key not in ("host", "port")):
            continue  # Clients knew the proxy's address, and ranks are placed anew.
        elif root.setdefault(key, value) != value:
            if key == "model":
                raise ConfigError("the prefill and the decode server have different models")
            errors.add(f"{key} of the prefill server: both roles take the decode server's")
    if not is_split:
        if connector := _transfer(first, "kv_connector"):
            errors.add(f"kv_connector {connector}: for a shared cache, see `kv_pool`")
        return
    if "mooncake" in str(_transfer(first, "kv_connector")).lower():
        root[Text("kv_transfer", "")] = {Text("transport", ""): Text("mooncake", "")}
    # vLLM's servers were on hosts of their own, so their ports may be too close for one plan.
    if isinstance(port := _transfer(first, "kv_port"), str) and port.isdecimal():
        decode, taken = root[Text("decode", "")], len(by_role["decode"])
        other = int(value_of(decode, "kv_port") or 0) if role == "prefill" else 0
        if other and other - 100 * len(servers) < int(port) < other + 100 * taken:
            errors.add(f"prefill.kv_port {port}: it is too close to the decode server's")
        else:
            section[Text("kv_port", "")] = port


def _transfer(server: Section, name: str) -> Any:
    options = as_mapping(value_of(server, "kv_transfer_config"), "kv_transfer_config")
    return value_of(options, name) if isinstance(options, dict) else None


def _drop_variables(section: Section, prefix: str, errors: ConfigErrors) -> None:
    for key, value in list(section.items()):
        if isinstance(value, dict):
            _drop_variables(value, f"{prefix}{key}.", errors)
        elif key != "chat_template" and (found := re.search(r"\$[({]?[\w@*]+", str(value))):
            errors.add(f"{prefix}{key}: the file does not say what {found[0]} is")
            del section[key]


def _without_place(message: str) -> str:
    """The place is a line of vLLM's file, which means nothing in ours."""
    return re.sub(r"^.*?: (?=[\w.]+: )", "", message, count=1)


def _lines(section: Section, indent: str) -> list[str]:
    lines = []
    for key, value in section.items():
        if isinstance(value, dict) and value and not indent:
            lines += [f"{_flow(key)}:", *_lines(value, "  ")]
        else:
            lines.append(f"{indent}{_flow(key)}: {_flow(value)}")
    return lines


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if value is None:
        return "null"
    is_plain = re.fullmatch(r"-?[\w./][\w./-]*", value, re.ASCII) and value.lower() != "null"
    is_text = value.is_quoted and re.fullmatch(r"(?i)[-\d.e]+|true|false", value)
    return str(value) if is_plain and not is_text else json.dumps(value, ensure_ascii=False)
