"""`cluster apply` on one real cluster, while clients stream from it with the OpenAI SDK.

Each test applies its change on top of those before it, and can also run alone.
"""

import contextlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.clusters import ROOT, Cluster, eventually
from tests.support.models import Oracle, random_prompt, write_checkpoint

PROMPTS = [random_prompt(size, 0) for size in (9, 40, 70)]
TOKENS = 48


class ChangingCluster(Cluster):
    def __init__(self, home, model):
        super().__init__(home, home / "c.yaml", {"served_model_name": "m", "max_model_len": 256})
        self.keys = {"model": str(model), "router": {"api_key": "SECRET-1"}}
        self.key = "SECRET-1"
        self.write()

    def write(self, **changes):
        (self.home / "c.yaml").write_text(json.dumps(self.keys | changes))

    def apply(self, *flags, status=0, **changes):
        self.write(**changes)
        result = self.run("apply", *self.arguments, *flags, check=False)
        shown = result.stdout + result.stderr
        assert (result.returncode, "SECRET" in shown) == (status, False), shown
        if status == 0 and "--dry-run" not in flags:
            self.keys |= changes
        return shown

    def answer(self, prompt, key=None):
        options = {"ignore_eos": True, "return_token_ids": True}
        stream = self.client.with_options(api_key=key or self.key).completions.create(
            model="m",
            prompt=prompt,
            max_tokens=TOKENS,
            temperature=0,
            stream=True,
            extra_body=options,
        )
        return [token for chunk in stream for token in chunk.choices[0].token_ids]

    def pids(self):
        return {worker["pid"] for worker in self.state()["workers"]}


@pytest.fixture(scope="module")
def answers(tiny, tmp_path_factory):
    """Returns the answers to PROMPTS, by the model's folder."""
    other = write_checkpoint(tmp_path_factory.mktemp("other"), "qwen3")
    oracles = {str(folder): Oracle(folder) for folder in (tiny, other)}
    return {name: [o.greedy(prompt, TOKENS) for prompt in PROMPTS] for name, o in oracles.items()}


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    with ChangingCluster(tmp_path_factory.mktemp("home"), tiny).up() as cluster:
        yield cluster
    assert cluster.leftovers() == []
    assert not [log for log in cluster.home.glob("c/logs/*.log") if "SECRET" in log.read_text()]


@pytest.fixture
def load(cluster, answers):
    """Within it, every request must get the whole answer of the model before or after."""

    @contextlib.contextmanager
    def load():
        is_over, before = threading.Event(), cluster.keys["model"]

        def ask(index):
            got = [cluster.answer(PROMPTS[index])]
            while not is_over.wait(0.05):
                got.append(cluster.answer(PROMPTS[index]))
            return got

        with ThreadPoolExecutor(len(PROMPTS)) as threads:
            results = threads.map(ask, range(len(PROMPTS)))
            try:
                yield
            finally:
                is_over.set()
        old, new = answers[before], answers[cluster.keys["model"]]
        for index, got in enumerate(results):
            assert [each for each in got if each not in (old[index], new[index])] == []
        assert [cluster.answer(prompt) for prompt in PROMPTS] == new

    return load


def test_a_key_is_rotated_and_a_limit_set_with_no_restart(cluster, load):
    pids = cluster.pids(), cluster.pid("router")
    tenants = {"a": {"api_key": "SECRET-A", "tokens_per_minute": 1}}
    with load():
        cluster.apply(router={"api_key": ["SECRET-1", "SECRET-2"], "tenants": tenants})
    cluster.key = "SECRET-2"
    with load():
        assert "1 key removed" in cluster.apply(router={"api_key": "SECRET-2", "tenants": tenants})
    with pytest.raises(openai.AuthenticationError):
        cluster.answer(PROMPTS[0], "SECRET-1")
    with pytest.raises(openai.RateLimitError):
        for _ in range(2):
            cluster.answer(PROMPTS[0], "SECRET-A")
    cluster.run("chat", "--message", "Hello", "--max-tokens", "1")
    assert (cluster.pids(), cluster.pid("router")) == pids


def test_the_file_sets_the_number_of_workers(cluster, load):
    pids = cluster.pids()
    with load():
        cluster.run("scale", "--prefill", "0")
        assert "prefill.replicas  0 -> 1" in cluster.apply()
    assert (len(cluster.pids()), len(cluster.pids() & pids)) == (2, 1)


def test_a_worker_setting_replaces_every_worker_once(cluster, load):
    pids = cluster.pids()
    with load():
        cluster.apply(decode={"max_num_seqs": 8, "block_size": 8})
    assert (len(cluster.pids()), cluster.pids() & pids) == (2, set())
    assert "is already as the file says" in cluster.apply()


def test_a_change_that_does_not_start_is_rolled_back_whole(cluster, load):
    (cluster.home / "torch.py").write_text("raise ImportError('this torch is broken')")
    pids, env = cluster.pids(), {"PYTHONPATH": f"{cluster.home}{os.pathsep}{ROOT}"}
    with load():
        shown = cluster.apply(status=1, decode={"env": env}, router={"api_key": "SECRET-3"})
    assert "this torch is broken" in shown
    assert (cluster.pids(), cluster.status()["change"]["state"]) == (pids, "rolled_back")


def test_no_answer_mixes_two_models_and_the_next_supervisor_keeps_the_new(cluster, load, answers):
    with load():
        cluster.apply(model=list(answers)[1])
        cluster.replace_supervisor()
        assert "is already as the file says" in cluster.apply()


def test_the_command_outlives_the_supervisor(cluster, load):
    pids = cluster.pids()
    cluster.write(prefill={"max_num_seqs": 4})
    with load(), cluster.spawn("apply", *cluster.arguments) as applying:
        eventually(lambda: len(cluster.state()["workers"]) > 2, 120)
        cluster.replace_supervisor()
        shown, _ = applying.communicate()
    assert (applying.returncode, "rolled back" in shown, cluster.pids()) == (1, True, pids), shown
