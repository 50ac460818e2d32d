"""Whatever a cluster file or an override holds, the loader gives a config or a ConfigError."""

import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cluster.config.loader import load_config
from cluster.config.schema import ClusterConfig
from cluster.config.yaml_reader import parse
from engine.errors import ConfigError

EXAMPLE = (Path(__file__).parents[2] / "deploy" / "2p1d.yaml").read_text()
fuzz = settings(derandomize=True, database=None, deadline=None, max_examples=120)


def keys_of(section, prefix=""):
    for name in section.__struct_fields__:
        yield prefix + name
        if isinstance(inner := getattr(section, name), msgspec.Struct):
            yield from keys_of(inner, f"{prefix}{name}.")


KEYS = st.sampled_from([*keys_of(ClusterConfig("model")), "hf_overrides.x", "decode.env.X"])
# What YAML, JSON, paths and Python's numbers each give a meaning to.
PIECES = st.sampled_from(
    [
        *"[]{}:,-?#&*!|>'\"%@`~/\\.= \t\n\r\0\xa0\ufeff\u2028²",
        *("<<: ", "&a ", "*a", "!!binary ", "!!null ", "!<%ff> ", "---\n", "%YAML 1.", "```\n"),
        *('"\\U7fffffff"', '"\\Uffffffff"', '"\\ud800"', '"\\0"', "9" * 5000, "[" * 30, "~nobody"),
        *("0", "1", "1e999", "nan", "auto", "true", "null", "GiB", "model", "::1"),
    ]
)
TEXTS = st.lists(PIECES | st.text(max_size=2), max_size=4).map("".join)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "cluster.yaml"


def assert_loaded_or_refused(path, data, overrides=()):
    path.write_bytes(data)
    try:
        assert isinstance(load_config(str(path), overrides), ClusterConfig)
    except ConfigError as error:
        assert str(error)


@fuzz
@given(st.binary(max_size=40) | TEXTS.map(str.encode))
def test_any_bytes(path, data):
    assert_loaded_or_refused(path, data)


@fuzz
@given(st.integers(0, len(EXAMPLE)), st.integers(0, 9), TEXTS, st.sampled_from(["utf-8", "utf-16"]))
def test_a_good_file_with_any_edit(path, at, cut, patch, encoding):
    assert_loaded_or_refused(path, (EXAMPLE[:at] + patch + EXAMPLE[at + cut :]).encode(encoding))


@settings(fuzz, max_examples=300)
@given(KEYS, TEXTS)
@example("model", '"\\U7fffffff"')
@example("model", '"\\Uffffffff"')
@example("model", f"%YAML 1.{'9' * 5000}")
def test_any_value_for_any_key(path, key, value):
    assert_loaded_or_refused(path, b"model: a/b", [f"{key}={value}"])


WORDS = st.text(st.characters(max_codepoint=0xD7FF), max_size=5).filter(lambda word: word != "<<")


@fuzz
@given(
    st.recursive(
        WORDS,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
        max_leaves=6,
    )
)
def test_a_tree_of_text_is_read_as_it_was_written(tree):
    assert parse(json.dumps(tree), "test") == tree
