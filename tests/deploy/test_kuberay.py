"""deploy/kuberay.yaml against itself, the Dockerfile and the product."""

import os
import re
import subprocess
import tomllib

import pytest
import yaml

from cluster.config.loader import load_config
from cluster.config.tenant_keys import API_KEY_VARIABLE
from cluster.host.machine import Machine
from cluster.planning.deployment import plan_resources
from tests.support.clusters import ROOT

MANIFEST = (ROOT / "deploy/kuberay.yaml").read_text()
DOCKERFILE = (ROOT / "Dockerfile").read_text()
OBJECTS = {document["kind"]: document for document in yaml.safe_load_all(MANIFEST)}
RAY = OBJECTS["RayCluster"]["spec"]
PODS = [group["template"] for group in (RAY["headGroupSpec"], *RAY["workerGroupSpecs"])]
[HEAD] = PODS[0]["spec"]["containers"]


@pytest.fixture
def config(tmp_path):
    (tmp_path / "cluster.yaml").write_text(OBJECTS["ConfigMap"]["data"]["cluster.yaml"])
    return load_config(str(tmp_path / "cluster.yaml"))


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def test_its_cluster_file_asks_for_what_its_groups_offer(config):
    assert plan_resources(config, Machine(((0,), (1,)), 1 << 34)).layout is None
    for group in RAY["workerGroupSpecs"]:
        section = getattr(config, group["groupName"])
        offered = yaml.safe_load(yaml.safe_load(group["rayStartParams"]["resources"]))
        assert (section.resources, section.replicas) == (offered, group["replicas"])


def test_its_secret_is_not_the_one_in_which_kuberay_keeps_rays_token():
    command = re.search(r"kubectl create secret generic (\S+) (.*)", MANIFEST)
    assert command[1] != OBJECTS["RayCluster"]["metadata"]["name"]
    for variable in (API_KEY_VARIABLE, "HF_TOKEN"):
        source = by_name(HEAD["env"])[variable]["valueFrom"]["secretKeyRef"]
        assert source["name"] == command[1]
        assert f"--from-literal={source['key']}=" in command[2]


def test_it_names_the_versions_that_the_image_has():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert {pod["spec"]["containers"][0]["image"] for pod in PODS} == {f"kvbaton:{version}"}
    assert f"docker build -t kvbaton:{version} " in DOCKERFILE
    assert f"\nray=={RAY['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


@pytest.mark.parametrize("pod", PODS)
def test_every_pod_has_the_hubs_token_and_can_write_to_the_model_cache(pod):
    [container] = pod["spec"]["containers"]
    variables = by_name(container["env"])
    assert variables["HF_TOKEN"]["valueFrom"]["secretKeyRef"]["optional"]
    mounted = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    volume = by_name(pod["spec"]["volumes"])[mounted[variables["HF_HOME"]["value"]]]
    claim = OBJECTS["PersistentVolumeClaim"]["metadata"]["name"]
    assert volume["persistentVolumeClaim"] == {"claimName": claim}
    assert f"--uid {pod['spec']['securityContext']['fsGroup']} " in DOCKERFILE


def test_the_probes_and_the_service_reach_the_router(config):
    port, service = config.router.port, OBJECTS["Service"]["spec"]
    for probe, path in (("startup", "/ready"), ("readiness", "/ready"), ("liveness", "/health")):
        assert HEAD[f"{probe}Probe"]["httpGet"] == {"path": path, "port": port}
    assert service["selector"] == PODS[0]["metadata"]["labels"]
    assert [each["port"] for each in service["ports"]] == [port]
    # The router is not ready before the workers have joined, through the head's own Service.
    assert RAY["headGroupSpec"]["headService"]["spec"]["publishNotReadyAddresses"]
    startup = HEAD["startupProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] > config.ray.wait_s
    assert PODS[0]["spec"]["terminationGracePeriodSeconds"] > config.router.drain_timeout_s


@pytest.mark.parametrize(("ray_status", "status", "commands"), [(0, 7, 2), (3, 3, 1)])
def test_the_head_starts_ray_and_then_ends_as_the_cluster_does(
    tmp_path, ray_status, status, commands
):
    assert PODS[0]["metadata"]["annotations"]["ray.io/overwrite-container-cmd"] == "true"
    for name, own_status in (("ray", ray_status), ("cluster", 7)):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\nexit {own_status}\n')
        (tmp_path / name).chmod(0o755)
    variables = {
        "PATH": f"{tmp_path}:{os.defpath}",
        "POD_IP": "127.0.0.1",
        "KUBERAY_GEN_RAY_START_CMD": "ray start --head  --block  --num-cpus=0 ",
    }
    ran = subprocess.run(
        [*HEAD["command"], *HEAD["args"]], env=variables, capture_output=True, text=True
    )
    expected = [
        "ray start --head --num-cpus=0",
        "cluster up /config/cluster.yaml --set ray.address=127.0.0.1:6379",
    ]
    assert (ran.returncode, ran.stdout.splitlines()) == (status, expected[:commands])
