"""vLLM's options in a cluster file, `cluster import`, and every error in one run."""

import json
import subprocess

import pytest

from cluster.config.loader import load_config, read_config
from cluster.config.vllm_import import import_cluster_file
from engine.errors import ConfigError, ConfigErrors
from tests.support.clusters import COMMAND, free_ports


@pytest.fixture
def write(tmp_path):
    def write(text, name="file.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("port: 81\napi-key: k", "router: {port: 81, api_key: k}"),
        (
            "max-num-seqs: 8\ndecode: {max_num_seqs: 9}",
            "prefill: {max_num_seqs: 8}\ndecode: {max_num_seqs: 9}",
        ),
        ("enforce-eager: true", "decode: {cudagraph_mode: NONE}"),
        ("prefill: {enforce_eager: true}", ""),
        (
            """compilation-config: '{"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [2]}'""",
            "decode: {cudagraph_capture_sizes: [2]}",
        ),
        (
            "speculative_config: {method: ngram, prompt_lookup_max: 4, num_speculative_tokens: 2}",
            "decode: {speculative_config: {method: suffix, num_speculative_tokens: 2}}",
        ),
        ("no-enable-prefix-caching: true\nseed: 1", "enable_prefix_caching: false"),
        ("kv-cache-dtype: auto\ndecode: {pipeline_parallel_size: 1, nnodes: 2}", ""),
        (
            "prefill: {speculative_config: {method: deepseek_mtp, enforce_eager: true}}",
            "prefill: {speculative_config: {method: mtp}}",
        ),
        ("prefill: {speculative_config: {method: medusa}}", ""),
        (
            "speculative_config: {model: org/EAGLE3-8B}",
            "decode: {speculative_config: {method: eagle3, model: org/EAGLE3-8B}}",
        ),
        (
            "speculative_config: {model: org/small}",
            "decode: {speculative_config: {method: draft_model, model: org/small}}",
        ),
        (
            """decode: {eplb-config: '{"window_size": 5, "log_balancedness": true}'}""",
            "decode: {eplb_config: {window_size: 5}}",
        ),
    ],
)
def test_vllms_spelling_means_the_same_as_ours_and_gets_a_note(write, written, meant):
    config, notes = read_config(str(write(f"model: a/b\n{written}")), (), errors := ConfigErrors())
    assert (errors.messages, config) == ([], load_config(str(write(f"model: a/b\n{meant}"))))
    assert notes and all(", line " in note for note in notes)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("max_model_len", "4K", 4096),
        ("max_model_len", "25.6k", 25_600),
        ("tool_call_parser", "qwen3_xml", "qwen3_coder"),
    ],
)
def test_vllms_values_are_read(key, written, value):
    assert getattr(load_config("a/b", [f"{key}={written}"]), key) == value


def test_check_reports_the_errors_of_keys_ports_and_the_model_in_one_run(write, tiny):
    port = free_ports()
    file = write(f"""
        model: {tiny}
        max_model_len: 5000
        dtyp: auto
        backend: none
        router: {{port: {port}, policy: any}}
        prefill: {{kv_port: {port}, pipeline_parallel_size: 2}}
        decode: {{block_size: 0, speculative_config: {{method: medusa}}}}
    """)
    ran = subprocess.run([COMMAND, "check", file], capture_output=True, text=True)
    keys = "pipeline_parallel_size speculative_config dtyp policy block_size kv_port backend"
    keys += " max_model_len"
    lines = ran.stderr.splitlines()
    assert (ran.returncode, len(lines), ran.stdout) == (2, 8, "")
    assert all(
        line.startswith("error: ") and f"{key}: " in line
        for key, line in zip(keys.split(), lines, strict=True)
    )


def test_a_drafters_folder_is_found_beside_the_file(write, tmp_path):
    (tmp_path / "small").mkdir()
    block = "{speculative_config: {method: draft_model, model: small}}"
    config = load_config(str(write(f"model: a/b\nprefill: {block}\ndecode: {block}")))
    assert config.decode.speculative_config.model == str(tmp_path / "small")
    assert config.prefill.speculative_config == config.decode.speculative_config
    with pytest.raises(ConfigError, match=r"speculative_config\.model: there is no folder"):
        load_config("a/b", ["decode.speculative_config.model=/absent"])


def imported(write, *texts):
    paths = [write(text, f"{index}.sh") for index, text in enumerate(texts)]
    text, left_out = import_cluster_file(paths[0], paths[1] if paths[1:] else None)
    return load_config(str(write(text))), left_out


def test_a_command_line_becomes_a_colocated_cluster(write):
    write("max-num-seqs: 4\ndtype: half\n", "base.yaml")
    config, left_out = imported(
        write,
        """#!/bin/sh
        # It's our server.
        MODEL=Qwen/Qwen3-8B; export CUDA_VISIBLE_DEVICES=0,1
        echo vllm serve
        nohup /opt/bin/vllm serve "$MODEL" --config base.yaml -tp 2 --max-num-seqs=8 \\
          --served-model-name "a: b" c --port ${PORT:-81} --api-key $KEY --max-model-len -1 \\
          --hf-overrides '{"rope_theta": 1e6, "model_type": "1"}' --no-enable-prefix-caching \\
          --chat-template '{{ messages }}' -cc.cudagraph_mode=NONE --trust-remote-code \\
          --kv-cache-dtype fp8 --api-server-count 4 --new-thing 3 >log 2>&1 &
        """,
    )
    decode = config.decode
    assert (config.model, config.served_model_name) == ("Qwen/Qwen3-8B", ("a: b", "c"))
    assert (config.prefill.replicas, decode.tensor_parallel_size, decode.max_num_seqs) == (0, 2, 8)
    assert (config.dtype, config.router.port, config.max_model_len) == ("float16", 81, -1)
    assert config.hf_overrides == {"rope_theta": 1e6, "model_type": "1"}
    assert config.router.replicas == 4
    assert (config.chat_template, config.enable_prefix_caching) == ("{{ messages }}", False)
    assert (decode.cudagraph_mode, config.kv_cache_dtype) == ("NONE", "fp8")
    assert [text.split()[2] for text in left_out] == [
        "router.api_key:",
        "new_thing:",
    ]


def server(role, port, options=""):
    transfer = {"kv_connector": "MooncakeConnector", "kv_role": f"kv_{role}", "kv_port": port}
    config = f"--kv-transfer-config '{json.dumps(transfer, indent=1)}'"
    return f"vllm serve a/b --port {port // 4} {options} {config} &\n"


@pytest.mark.parametrize("is_one_script", [False, True])
def test_prefill_and_decode_servers_become_the_two_roles(write, is_one_script):
    prefill = "--enforce-eager --max-num-seqs 2 --max-model-len 4K"
    texts = [
        server("producer", 36000, prefill) + server("producer", 36100, prefill),
        server("consumer", 36200, "--max-num-seqs 40 --max-model-len 8K"),
    ]
    config, left_out = imported(write, *["".join(texts)] if is_one_script else texts)
    roles = [(r.replicas, r.max_num_seqs, r.kv_port) for r in (config.prefill, config.decode)]
    assert roles == [(2, 2, 36000), (1, 40, 36200)]
    assert (config.kv_transfer.transport, config.decode.cudagraph_mode) == (
        "mooncake",
        "FULL_DECODE_ONLY",
    )
    assert (config.router.port, config.max_model_len, len(left_out)) == (8000, 8192, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Hello", "neither a `vllm serve` command nor"),
        ("vllm serve --port 1", "names no model"),
        ("vllm serve 'a/b", "no closing quotation"),
        (server("producer", 1), "only a prefill server"),
        ("A=aaaaaaaa\n" + "A=$A$A\n" * 99 + "vllm serve $A", "more than 65,536 characters"),
    ],
)
def test_what_cannot_be_imported_says_why(write, text, message):
    with pytest.raises(ConfigError, match=message):
        imported(write, text)


def test_a_key_is_imported_or_the_router_stays_on_loopback(write):
    command = "vllm serve org/m --host 0.0.0.0"
    router = imported(write, f"export VLLM_API_KEY=s3cret\n{command}")[0].router
    assert (router.host, router.api_key) == ("0.0.0.0", "s3cret")
    assert imported(write, f"{command} --api-key k1 k2")[0].router.api_key == ("k1", "k2")
    for script in (f"VLLM_API_KEY=$SECRET {command}", f"{command} --api-key k1 $SECRET"):
        config, left_out = imported(write, script)
        assert (config.router.host, len(left_out)) == ("127.0.0.1", 2)


def test_what_only_a_later_server_has_is_reported(write):
    first = "vllm serve org/a --port 8000 & # It's the first.\n"
    config, left_out = imported(write, f"{first}vllm serve org/a --dtype half -tp 2 # It's not.")
    assert config.decode.replicas == 2
    assert [text.split()[2] for text in left_out] == ["decode.dtype", "decode.tensor_parallel_size"]
    with pytest.raises(ConfigError, match="different models"):
        imported(write, f"{first}vllm serve org/b")


@pytest.mark.parametrize("unknown", ["$EXTRA", '"$@"'])
def test_a_variable_may_hold_options(write, unknown):
    config, [left_out] = imported(
        write,
        f"""ARGS="--max-model-len 4096 --served-model-name a#b"
        vllm serve --trust-remote-code org/m $ARGS --port 8001 {unknown}""",
    )
    assert (config.model, config.max_model_len, config.router.port) == ("org/m", 4096, 8001)
    assert config.served_model_name == ("a#b",)
    assert unknown.strip('"') in left_out


def test_servers_that_share_data_parallel_ranks_become_one_replica(write):
    mtp = """--speculative-config '{"method": "deepseek_mtp", "num_speculative_tokens": 1}'"""
    prefill = f"-dp 2 -tp 8 --enable-expert-parallel {mtp} --data-parallel-rank"
    decode = f"""-dp 16 -dpl 8 -ep --enable-eplb --eplb-config '{{"window_size": 9}}' {mtp}"""
    config, left_out = imported(
        write,
        "".join(server("producer", 36000, f"{prefill} {rank}") for rank in (0, 1, 0, 1)),
        server("consumer", 36200, f"{decode} --data-parallel-address 10.0.0.1")
        + server("consumer", 36200, f"--headless {decode} --data-parallel-start-rank 8"),
    )
    roles = config.prefill, config.decode
    sizes = [(r.replicas, r.data_parallel_size, r.tensor_parallel_size) for r in roles]
    assert (sizes, left_out) == ([(2, 2, 8), (1, 16, 1)], [])
    assert all(r.divides_experts and r.speculative_config.method == "mtp" for r in roles)
    assert (config.decode.enable_eplb, config.decode.eplb_config.window_size) == (True, 9)
