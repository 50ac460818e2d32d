"""Requests that schemathesis makes up from /openapi.json, valid ones and others."""

import os
import re
import subprocess
import sys
from pathlib import Path

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


def test_no_request_gets_500_or_kills_a_worker(cluster, tmp_path):
    finished = cluster.metric("vllm:request_success_total")
    # Any other name would get 404 before the rest of its request was read.
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def before_call(context, case, kwargs):\n"
        "    if isinstance(case.body, dict) and isinstance(case.body.get('model'), str):\n"
        "        case.body['model'] = 'tiny'\n"
    )
    examples = os.environ.get("FUZZ_EXAMPLES", "25")
    options = f"--checks {CHECKS} --phases examples,fuzzing --max-examples {examples} --seed 0"
    result = subprocess.run(
        [
            Path(sys.executable).with_name("st"),
            "run",
            f"{cluster.url}/openapi.json",
            *options.split(),
            "--suppress-health-check=all",
        ],
        env=os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "NO_PROXY": "127.0.0.1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) generated", result.stdout)[1]) > 4 * int(examples)
    assert cluster.metric("vllm:request_success_total") > finished + 3
    assert cluster.settled("kvbaton_worker_up") == 3
