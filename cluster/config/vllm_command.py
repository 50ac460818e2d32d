"""Reads vLLM's servers from a `--config` file, a command line or a shell script. Nothing is run."""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cluster.config.files import read_text
from cluster.config.vllm_options import Section
from cluster.config.yaml_reader import Text, normal_key, parse, read_document
from engine.errors import ConfigError

_SERVER = re.compile(r"(?:^|/)vllm serve$|entrypoints\.openai\.api_server$|/vllm-openai(:\S*)?$")
_SHORT_NAMES = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dpl": "data_parallel_size_local",
    "dpn": "data_parallel_rank",
    "dpr": "data_parallel_start_rank",
    "dpa": "data_parallel_address",
    "dpp": "data_parallel_rpc_port",
    "dpb": "data_parallel_backend",
    "asc": "api_server_count",
    "ep": "enable_expert_parallel",
    "q": "quantization",
    "cc": "compilation_config",
    "sc": "speculative_config",
}
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")
# A comment begins with a word's first character, unless that is quoted or escaped.
_QUOTE_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*'|\\.)|(?<!\S)#[^\n]*""", re.S)
# These options take no value, or several. Any other takes one.
_SWITCH = re.compile(
    r"(enable|disable|no|enforce|trust|skip|async|exclude|fully|specialize)_|.*_(only|lb)$|headless$"
)
_LISTS = (
    "served_model_name",
    "api_key",
    "cudagraph_capture_sizes",
    "lora_modules",
    "allowed_media_domains",
)
_RUNTIME_LORA = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_MAX_WORD_CHARS = 1 << 16
_MAX_SERVERS = 512


def read_servers(path: Path) -> tuple[list[Section], list[str]]:
    """Returns each server's options, and the names of the variables that a script sets for them."""
    text = read_text(path)
    if not re.search(r"(?m)^[^#\n]*?(vllm\s+serve|api_server\b|/vllm-openai)", text):
        _gather_attention(options := _config_file(path), None, str(path))
        return [options], []
    servers: list[Section] = []
    variables: dict[str, str] = {}
    for words in _commands(text, path):
        pairs = (" ".join(words[max(at - 1, 0) : at + 1]) for at in range(len(words)))
        start = next((at + 1 for at, pair in enumerate(pairs) if _SERVER.search(pair)), None)
        for word in words[:start]:
            if assigned := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", word, re.S):
                variables[assigned[1]] = _expanded(assigned[2], variables, path)
        if start is not None and words[0] != "echo" and len(servers) < _MAX_SERVERS:
            servers.append(options := _options(_arguments(words[start:], variables, path), path))
            if key := variables.get("VLLM_API_KEY"):
                options.setdefault(Text("api_key", str(path)), Text(key, str(path)))
            if variables.get(_RUNTIME_LORA, "").lower() in ("1", "true"):
                options[Text("allow_runtime_lora_updating", str(path))] = Text("true", str(path))
            _gather_attention(options, variables.get("VLLM_ATTENTION_BACKEND"), str(path))
    if not servers:
        raise ConfigError(f"{path} has no `vllm serve` command")
    for adopted in ("VLLM_API_KEY", "VLLM_ATTENTION_BACKEND", _RUNTIME_LORA):
        variables.pop(adopted, None)
    return servers, [name for name in variables if re.match("VLLM_|CUDA_|NCCL_|MC_|HCCL_", name)]


def _gather_attention(options: Section, variable: str | None, where: str) -> None:
    """vLLM takes its attention backend in three ways. This leaves it under one key, in capitals."""
    key, nested_key = Text("attention_backend", where), Text("attention_config", where)
    name = options.get(key)
    if isinstance(nested := options.get(nested_key), dict):
        name = nested.pop("backend", name)
        if not nested:
            del options[nested_key]
    if isinstance(name := name or variable, str):
        options[key] = Text(name.upper(), where)


def _config_file(path: Path) -> Section:
    if not isinstance(options := read_document(path), dict):
        raise ConfigError(f"{path} is neither a `vllm serve` command nor a file for its --config")
    return {Text(normal_key(key), key.where): value for key, value in options.items()}


def _commands(text: str, path: Path) -> Iterator[list[str]]:
    text = re.sub(r"(?m)^[ \t]*```\w*$", "", text).replace("\xa0", " ")
    text = _QUOTE_OR_COMMENT.sub(r"\1", text)
    text = re.sub(r"\\[ \t]*\n| [12](?=>)", " ", text)  # The second is a redirection's number.
    lexer = shlex.shlex(text, posix=True, punctuation_chars=";&|<>\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    words: list[str] = []
    is_over = False  # What follows a redirection is no option.
    try:
        for word in lexer:
            if word and set(word) <= set(";&|\n"):
                yield words
                words, is_over = [], False
            elif word and set(word) <= set("<>&"):
                is_over = True
            elif not is_over:
                words.append(word)
    except ValueError as error:
        raise ConfigError(f"{path}: {str(error).lower()}. Check the quotes") from None
    yield words


def _arguments(words: list[str], variables: dict[str, str], path: Path) -> Iterator[str]:
    """A variable may hold several options."""
    for word in words:
        text = _expanded(word, variables, path)
        yield from (
            text.split() if _VARIABLE.fullmatch(word) and re.match(r"\s*-|$", text) else [text]
        )


def _expanded(word: str, variables: dict[str, str], path: Path) -> str:
    """A variable that the script does not set stays as it is."""
    size = 0

    def value(found: re.Match[str]) -> str:
        nonlocal size
        text = variables.get(found[1] or found[2], found[3] or found[0])
        if (size := size + len(text)) > _MAX_WORD_CHARS:
            raise ConfigError(f"{path}: a word has more than {_MAX_WORD_CHARS:,} characters")
        return text

    return _VARIABLE.sub(value, word)


def _values_by_name(words: Iterable[str]) -> dict[str, list[str]]:
    given: dict[str, list[str]] = {}
    name = ""
    for word in words:
        if flag := re.fullmatch(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", word, re.S):
            name, dot, inner = flag[1].partition(".")
            name = _SHORT_NAMES.get(name, normal_key(name)) + dot + inner
            given[name] = [] if flag[2] is None else [flag[2]]
        elif name in _LISTS or (name and not (given[name] or _SWITCH.match(name))):
            given[name].append(word)
        else:
            given.setdefault("other_arguments" if "model" in given else "model", []).append(word)
    return given


def _options(words: Iterable[str], path: Path) -> Section:
    where, given = str(path), _values_by_name(words)
    options: Section = {}
    if config := given.pop("config", None):
        beside = path.parent / config[0]
        options = _config_file(beside if beside.exists() else Path(config[0]))
    for dotted, values in given.items():
        *outer, last = (Text(name, where) for name in dotted.split(".", 8))
        section: Any = options
        for name in outer:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        parsed = [_value(dotted, text, where) for text in values or ["true"]]
        section[last] = parsed[0] if len(parsed) == 1 else parsed
    return options


def _value(name: str, text: str, where: str) -> Any:
    is_json = text.startswith(("{", "[")) and name not in ("chat_template", "host", "api_key")
    return parse(text, f"{where}: --{name}") if is_json else Text(text, where)
