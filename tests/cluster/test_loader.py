import codecs

import pytest

from cluster.config.loader import load_config
from cluster.config.values import PortRange
from engine.errors import ConfigError
from tests.support.clusters import ROOT

SHIPPED = (ROOT / "deploy/2p1d.yaml").read_text()


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "my cluster.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(str(path), overrides)

    return load


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\r\r\n") + "\x1a",
        lambda text: f"# 日本語、\n{text}".encode("shift_jis"),
        lambda text: text.encode("utf-32"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: f"# café\n{text}".encode("cp1252"),
        lambda text: text.replace("\n  ", "\n\t").replace(": ", ":\t"),
        lambda text: text.replace(" ", "\xa0"),
        lambda text: text.replace("\n  host", "\n\thost"),
        lambda text: f"```yaml\n{text}```\n",
        lambda text: f"---\n{text}\n---\n",
        lambda text: text.replace("FULL_DECODE_ONLY", "full_decode_only"),
        lambda text: text.replace("max_model_len: 4096", 'max-model-len: "4096"'),
        lambda text: text.replace("replicas: 2", "Replicas: 2.0").replace("auto", "AUTO"),
        lambda text: text.replace("28000-28399", "28000 – 28399").replace("127.0.0.1", "localhost"),
        lambda text: text.replace("[1, 2, 4, 8, 16, 24, 32]", "1,2,4,8,16,24,32"),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(load, save):
    assert load(save(SHIPPED)) == load(SHIPPED)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("word", ["é", "Müller", "£5", "–", "²°±", "pä$$wörd§!"])
def test_a_short_file_keeps_its_accents(load, word, encoding):
    assert load(f"model: {word}".encode(encoding)).model == word
    assert load(f"model: a/b\nrouter:\n  api_key: {word}".encode(encoding)).router.api_key == word


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ('kv_port: "36000"', "kv_port", 36000),
        ("kv_port: 36000", "kv_port", 36000),
        ("kv_port: 28000:28010", "kv_port", PortRange(28000, 28010)),
        ("kv_port: 28000-28000", "kv_port", PortRange(28000, 28000)),
        ("kv_cache_memory_bytes: 512mb", "kv_cache_memory_bytes", 512_000_000),
        ("kv_cache_memory_bytes: 512MiB", "kv_cache_memory_bytes", 512 << 20),
        ("kv_cache_memory_bytes: 1.5 Gi", "kv_cache_memory_bytes", 3 << 29),
        ("kv_cache_memory_bytes: 1e9", "kv_cache_memory_bytes", 10**9),
        ("kv_cache_memory_bytes: 1_048_576", "kv_cache_memory_bytes", 1 << 20),
        ("cudagraph_mode: None", "cudagraph_mode", "NONE"),
        ("cudagraph_capture_sizes: []", "cudagraph_capture_sizes", ()),
        ("step_timeout_s: 2.5s", "step_timeout_s", 2.5),
        ("gpus: 50%", "gpus", 0.5),
        ("max_num_seqs: 010", "max_num_seqs", 10),
        ("threads: auto", "threads", None),
        ("async_scheduling: yes", "async_scheduling", True),
        ("env: {My-Var: 010, B: on, C: ''}", "env", {"My-Var": "010", "B": "on", "C": ""}),
    ],
)
def test_values_as_people_write_them(load, line, key, value):
    assert getattr(load(f"model: a/b\ndecode:\n  {line}").decode, key) == value


def test_only_the_model_is_required_and_the_file_names_the_cluster(load):
    config = load("model: a/b\nrouter:\nrevision: 0123456")
    assert (config.name, config.revision, config.served_model_name) == (
        "my-cluster",
        "0123456",
        ("a/b",),
    )
    assert (config.prefill.replicas, config.decode.replicas, config.router.host) == (
        1,
        1,
        "127.0.0.1",
    )
    assert load_config("org/Model-7B").name == "Model-7B"


def test_overrides_are_yaml_and_replace_any_spelling_of_their_key(load):
    config = load(
        "model: a/b\nmax-model-len: 10\nprefill: &role {replicas: 2}\ndecode: *role",
        "max_model_len=20",
        "decode.replicas=3",
        "decode.cudagraph_capture_sizes=[1, 2]",
        "router.host=::1",
        "router.api_key=a=b",
        "hf_overrides.rope_scaling={type: yarn, factor: 4.0, note: '1', eps: 1e-6, on: True}",
    )
    assert (config.max_model_len, config.prefill.replicas, config.decode.replicas) == (20, 2, 3)
    assert config.decode.cudagraph_capture_sizes == (1, 2)
    assert (config.router.host, config.router.api_key) == ("::1", "a=b")
    assert config.hf_overrides == {
        "rope_scaling": {"type": "yarn", "factor": 4.0, "note": "1", "eps": 1e-6, "on": True}
    }


def test_a_merged_anchor_may_be_overridden(load):
    config = load(
        "model: a/b\nprefill: &r {block-size: 32, threads: 1}\ndecode: {<<: *r, block_size: 8}"
    )
    assert (config.decode.block_size, config.decode.threads) == (8, 1)


@pytest.mark.parametrize(
    ("written", "template"),
    [("|\n  {{ a }}:\t# b\n  \tc", "{{ a }}:\t# b\n\tc\n"), ('"{{ a }}\t# b"', "{{ a }}\t# b")],
)
def test_tabs_in_a_template_stay_tabs_while_others_are_mended(load, written, template):
    config = load(f"model:\ta/b\nchat_template: {written}\ndecode:\n\treplicas: 2\n")
    assert (config.chat_template, config.decode.replicas) == (template, 2)


def test_a_template_file_must_be_utf_8(load, tmp_path):
    (tmp_path / "chat.jinja").write_bytes("{{ messages }} très".encode("cp1252"))
    with pytest.raises(ConfigError, match=r"chat\.jinja is not UTF-8 \(see byte 17\)"):
        load("model: a/b\nchat_template: chat.jinja")


def test_auto_is_an_ordinary_word_where_nothing_is_worked_out(load):
    config = load("model: a/b\nrevision: auto\nrouter: {api_key: auto}")
    assert (config.revision, config.router.api_key) == ("auto", "auto")


def test_paths_are_relative_to_the_file(load, tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "chat.jinja").write_bytes(codecs.BOM_UTF8 + b"{{ messages }}\r\n")
    config = load("model: ./weights\nchat_template: chat.jinja")
    assert (config.model, config.served_model_name) == (str(tmp_path / "weights"), ("./weights",))
    assert config.chat_template == "{{ messages }}\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("decode:\n  replica: 2", "line 3: decode.replica: unknown key. Did you mean `replicas`"),
        ("zzz: 1", "zzz: unknown key. The keys here are: model, version"),
        ("replicas: 2", "replicas: .* under `router:` or under `prefill:` or under `decode:`"),
        ("decode: {dtype: auto}", "decode.dtype: .* belongs at the top level"),
        ("prefill: {cudagraph_mode: NONE}", "belongs under `decode:`"),
        ("model: c/d", "line 2: model: duplicate key, also at .*line 1"),
        ("max_model_len: 5\nmax-model-len: 6", "line 3: max_model_len: duplicate key"),
        ("decode: {replicas: 1, replicas: 1}", "decode.replicas: duplicate key"),
        ("decode: {kv_role: kv_consumer}", "decode.kv_role: .*`prefill: {replicas: 1}`"),
        ("kv_transfer_config: {kv_role: kv_both}", "kv_transfer_config: .*`cluster import`"),
        ("decode: {full_cuda_graph: true}", "`cudagraph_mode: FULL_DECODE_ONLY`"),
        ("decode: {cudagraph_mode: PIECEWISE}", "one of: FULL_DECODE_ONLY, NONE, but found 'PIECE"),
        ("kv_pool: {size: lots}", "kv_pool.size: expected a size"),
        ("prefill: {replicas: two}", "prefill.replicas: expected a whole number from 0"),
        ("prefill: {replicas: true}", "prefill.replicas: expected a whole number"),
        ("decode: {replicas: -1}", "decode.replicas: expected a whole number from 0"),
        ("decode: {replicas: [1]}", "decode.replicas: expected a whole .* found a list"),
        ("decode: 2", "decode: expected keys below it"),
        ("decode: {kv_port: 28399-28000}", "decode.kv_port: expected .* rising range"),
        ("decode: {kv_port: 70000}", "decode.kv_port: expected"),
        ("decode: {kv_cache_memory_bytes: lots}", "expected auto, or a size"),
        ("decode: {env: [A=1]}", "decode.env: expected a mapping"),
        ("max_model_len: 4.096", "max_model_len: expected"),
        ("max_model_len: 8.000", "line 2: max_model_len: expected auto, or a whole number"),
        ("silence_timeout_s: 0", "silence_timeout_s: expected a number above 0"),
        ("router:\n  port: 0", "line 3: router.port: expected a whole number from 1 to 65535"),
        ("router: {policy: random}", "router.policy: expected one of: .*round_robin"),
        ("decode: {kv_port: [28000, 28399]}", "decode.kv_port: expected .* found a list"),
        ("decode:\n  env:\n    A: [1]", "line 4: decode.env.A: expected"),
        ("dtype: int8", "dtype: expected auto, or one of: bfloat16"),
        ("name: ../up", "name: expected up to 64 letters"),
        ("version: 2\nnew_key: 1", "reads version 1, not 2"),
        ("tokenizer: ./nowhere", "tokenizer: there is no folder"),
        ("chat_template: gone.jinja", "chat_template: there is no file"),
        ("hf_overrides: [1]", "hf_overrides: expected a mapping"),
        ("router: {port: 1", "line 2: not valid YAML"),
        ("a: &a [*a]", "an anchor contains itself"),
        ("---\nmodel: c/d", "several YAML documents"),
    ],
)
def test_a_mistake_gets_one_line_with_the_key_and_the_fix(load, content, message):
    with pytest.raises(ConfigError, match=message) as error:
        load(f"model: a/b\n{content}")
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ("", [], "model: this key is required"),
        ("- model", [], "holds `key: value` lines"),
        (b"\x89PNG\r\n\x1a\n\0\0", [], "not a text file"),
        ("model: a/b\nrouter:\n  api_key: #Xk29", [], "router.api_key: expected a key, in quotes"),
        *[
            ("model: a/b", [f"router.api_key={key}"], "router.api_key: expected")
            for key in ("", "''", "#a", "!a", "&a", '"\\ud800"')
        ],
        ("model: a/b", ["dtype"], "expected KEY=VALUE"),
        ("model: a/b", ["model.x=1"], "inside a plain value"),
        ("model: a/b", ["decode.replica=1"], "--set decode.replica: decode.replica: unknown"),
    ],
)
def test_what_is_not_a_cluster_file_or_an_override(load, content, overrides, message):
    with pytest.raises(ConfigError, match=message):
        load(content, *overrides)


def test_a_missing_file_is_not_taken_for_a_models_name(tmp_path):
    with pytest.raises(ConfigError, match=r"nope\.yaml: No such file"):
        load_config(str(tmp_path / "nope.yaml"))


def aliased(value, levels):
    """Each level names the one before it ten times."""
    lists = (f"  a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(levels))
    return f"hf_overrides:\n  a0: &a0 {value}\n{''.join(lists)}"


SIZES = "decode.cudagraph_capture_sizes"
TOO_LARGE = "the limit is 10,000 values"
OVERSIZED = {
    # The list is never closed, so reading on to its end would give another error.
    "a long list": (f"served_model_name: [{'a,' * 200_000}", [], TOO_LARGE),
    "many documents": ("---\n" * 100_000, [], TOO_LARGE),
    "aliases of lists": (aliased("x", 9), [], TOO_LARGE),
    "aliases of a long value": (aliased("x" * 20_000, 3), [], TOO_LARGE),
    "aliases of a long key": (aliased(f"{{? {'x' * 20_000}}}", 3), [], TOO_LARGE),
    "many wide tabs": ("decode:\n" + " " * 16 + "replicas: 1\n" + "\t" * 99_000, [], TOO_LARGE),
    "deep lists": ("hf_overrides:\n" + "- " * 2000, [], "nested too deeply"),
    "a list in one text": ("", [f"{SIZES}={'1,' * 20_000}1"], TOO_LARGE),
    "a deep override": ("", [f"hf_overrides{'.a' * 5000}=1"], "the limit is 16 levels"),
    "many overrides": ("", [f"key{n}=1" for n in range(1001)], "the limit is 1,000 overrides"),
    "many replicas": ("decode: {replicas: 1000000000}", [], "from 0 to 512"),
    "a huge graph": ("", [f"{SIZES}=1000000000"], "from 1 to 4096"),
}


@pytest.mark.parametrize(("content", "overrides", "message"), OVERSIZED.values(), ids=OVERSIZED)
def test_what_would_take_long_to_read_is_refused_with_its_limit(load, content, overrides, message):
    with pytest.raises(ConfigError, match=message):
        load(f"model: a/b\n{content}", *overrides)


def test_a_long_blank_line_and_every_capture_size_are_within_the_limits(load):
    sizes = list(range(1, 4097))
    config = load(f"model: a/b\n{' ' * 100_000}\ndecode: {{cudagraph_capture_sizes: {sizes}}}")
    assert list(config.decode.cudagraph_capture_sizes) == sizes
